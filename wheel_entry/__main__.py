"""`triptych COMMAND ...`: runs a script or tool of the installed tree as it would run in a clone."""

import runpy
import sys
from pathlib import Path

SCRIPTS = ("train_vlm", "train_tokenizer", "train_mlm")
TOOLS = ("prepare", "check", "evaluate", "generate", "export", "encode", "keys")


def main() -> None:
    name = sys.argv[1].removesuffix(".py") if len(sys.argv) > 1 else ""
    if name not in SCRIPTS + TOOLS:
        print(f"usage: triptych COMMAND ...\nscripts: {', '.join(SCRIPTS)}\ntools: {', '.join(TOOLS)}")
        sys.exit(0 if name in ("-h", "--help") else 2)
    del sys.argv[1]
    sys.path.insert(0, str(Path(__file__).parent))  # ahead of any `data` or `models` in the working folder
    runpy.run_module(name if name in SCRIPTS else f"tools.{name}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
