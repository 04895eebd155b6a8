"""The two ways in which data goes wrong. Any other exception is a bug, and is never caught."""

import re

# Reasons for which a row is left out because it asks to be. Such rows are counted, and are no sign of broken data.
LEFT_OUT_ON_PURPOSE = ("marked_bad", "not_trained")


def redact(text: str) -> str:
    """Messages reach logs, so every URL in them loses its credentials and query."""
    text = re.sub(r"(\w://)[^/\s:]+:(?!\d+/)[^@\s]*@|(https?://)[^/\s]+@", r"\1\2", text)
    return re.sub(r"(https?://[^\s?]*|\w://[^\s?]*(?=\?\S*=))\?\S+", r"\1?***", text)


class DataError(ValueError):
    """A source or setting that cannot be used. It ends the run."""

    user_facing = True

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class BadSample(Exception):
    """One sample that cannot be used. It is skipped whole, and counted under `reason`."""

    user_facing = True

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, redact(detail))
        self.reason, self.detail = self.args

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"
