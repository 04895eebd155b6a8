"""The output of tools.predict: JSON lines in stored order, which a later launch can continue.

A hidden file beside it, `.NAME.request.json`, says what was asked, so that two requests never end up in one file.
"""

import fcntl
import hashlib
import json
import logging
from pathlib import Path
from typing import IO, Any

import torch

from training import RunError

FORMAT = 1
log = logging.getLogger("triptych")


def weights_fingerprint(model: torch.nn.Module) -> str:
    """A hash of about a thousand values from each weight, which any training changes."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        values = weight.detach().reshape(-1)[:: weight.numel() // 1000 + 1]
        digest.update(values.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


class PredictionsFile:
    def __init__(self, path: Path) -> None:
        self.path, self.request_path = path, path.with_name(f".{path.name}.request.json")
        self.count = self.cut_off = 0
        self._last_position = [-1, 0]  # a row's number in the source, and the example's in its row
        self._file: IO[bytes]

    def open(self, request: dict[str, Any], overwrite: bool) -> range:
        """Returns the rows that are done. The last one in the file is not among them: it may have more examples."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a+b")
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise RunError(f"another launch is writing {self.path}") from None
        except OSError as error:
            log.warning("%s cannot be locked (%s), so a second launch would go unnoticed", self.path, error)
        request = json.loads(json.dumps({"format": FORMAT, **request}))
        whole_bytes = 0 if overwrite else self._read_whole_lines()
        if self.count:
            self._require_same(request)
            log.info("continuing after the %d predictions in %s", self.count, self.path)
        self._file.truncate(whole_bytes)
        self.request_path.write_text(json.dumps(request, indent=1))
        return range(max(0, self._last_position[0]))

    def append(self, lines: list[dict[str, Any]]) -> None:
        for line in lines:
            if line["position"] > self._last_position:
                self._file.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
                self._note(line)
        self._file.flush()

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def _note(self, line: dict[str, Any]) -> None:
        self._last_position = line["position"]
        self.count += 1
        self.cut_off += line.get("cut_off", False)

    def _read_whole_lines(self) -> int:
        """Returns their length. What follows them is a line that a kill cut short."""
        self._file.seek(0)
        length = 0
        for number, raw in enumerate(self._file, 1):
            if not raw.endswith(b"\n") and self.request_path.exists():
                break
            try:
                line = json.loads(raw)
                if not line["position"] > self._last_position:
                    raise ValueError("it is out of order")
            except (ValueError, KeyError, TypeError):
                raise RunError(
                    f"line {number} of {self.path} is not as predict wrote it: choose another file, or pass --overwrite"
                ) from None
            self._note(line)
            length += len(raw)
        return length

    def _require_same(self, request: dict[str, Any]) -> None:
        if not self.request_path.exists():
            log.warning("%s is missing, so the earlier lines are taken to answer the same request", self.request_path)
            return
        earlier = json.loads(self.request_path.read_bytes())
        if differing := [key for key in request if earlier.get(key) != request[key]]:
            raise RunError(
                f"{self.path} holds predictions with another {', '.join(differing)}: "
                "choose another file, or pass --overwrite"
            )
