"""Output that appears all at once, so that an interrupted tool leaves nothing that looks finished."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from training import RunError


@contextmanager
def staged(output: Path, overwrite: bool, products: Sequence[str]) -> Iterator[Path]:
    """A hidden folder whose files move into `output` on success.

    `products` are globs for what this tool writes there.
    """
    earlier = [path for pattern in products for path in output.glob(pattern)]
    if earlier and not overwrite:
        raise RunError(f"{earlier[0]} exists: choose another output folder, or pass --overwrite")
    try:
        output.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=output))
    except OSError as error:
        raise RunError(f"cannot write to {output}: {error.strerror}") from None
    try:
        yield scratch
        for path in earlier:
            path.unlink()
        for path in sorted(scratch.rglob("*")):
            if path.is_file() and not path.name.endswith((".lock", ".partial")):
                target = output / path.relative_to(scratch)
                target.parent.mkdir(exist_ok=True)
                path.rename(target)
    except OSError as error:
        raise RunError(f"could not finish {output}: {error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
