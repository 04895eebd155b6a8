"""Keeps the credentials in URLs out of messages and stored configs."""

import re

_ADDRESS_KEYS = ("path", "root")
_PROMPT_KEYS = ("system", "prompts")
_ONE_URL = re.compile(r"[A-Za-z][\w+.:-]*://\S*", re.ASCII)


def redact(text: str) -> str:
    """Drop `user:password@` and the query from every URL."""
    text = re.sub(r"(\w://)[^/\s:]+:(?!\d+/)[^@\s]*@|(https?://)[^/\s]+@", r"\1\2", text)
    return re.sub(r"(https?://[^\s?]*|\w://[^\s?]*(?=\?\S*=))\?\S+", r"\1?***", text)


def redact_setting(name: str, value: str) -> str:
    """Only an address is redacted. Text that mentions one, such as a prompt, is trained and must stay as it is."""
    is_address = name in _ADDRESS_KEYS or (name not in _PROMPT_KEYS and _ONE_URL.fullmatch(value.strip()))
    return redact(value) if is_address else value
