"""`triptych COMMAND ...`: runs a script, a tool or a fork's file as it would run in a clone."""

import runpy
import sys
from pathlib import Path

TREE = Path(__file__).parent
SCRIPTS = ("train_vlm", "train_tokenizer", "train_mlm")
TOOLS = ("prepare", "check", "plan", "evaluate", "generate", "predict", "export", "encode", "compare", "keys")


def main() -> None:
    word = sys.argv[1] if len(sys.argv) > 1 else ""
    name = word.removesuffix(".py")
    own_file = word.endswith(".py") and Path(word).is_file()
    if not own_file and name not in SCRIPTS + TOOLS and not (word.endswith(".py") and (TREE / word).is_file()):
        print(f"usage: triptych COMMAND ...\nscripts: {', '.join(SCRIPTS)}, or FILE.py\ntools: {', '.join(TOOLS)}")
        sys.exit(0 if name in ("-h", "--help") else 2)
    del sys.argv[1]
    sys.path.insert(0, str(TREE))  # ahead of any `data` or `models` in the working folder
    if name in SCRIPTS + TOOLS:
        runpy.run_module(name if name in SCRIPTS else f"tools.{name}", run_name="__main__", alter_sys=True)
    else:
        file = Path(word) if own_file else TREE / word
        sys.path.append(str(file.resolve().parent))
        runpy.run_path(str(file), run_name="__main__")


if __name__ == "__main__":
    main()
