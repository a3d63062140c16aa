"""Reads our environment variables. An empty one counts as unset."""

import os
from collections.abc import Collection

_FLAGS = {"1": True, "true": True, "0": False, "false": False}


def text(name: str) -> str | None:
    return os.environ.get(name) or None


def choice(name: str, allowed: Collection[str], default: str, complaint: str = "") -> str:
    value = text(name) or default
    if value not in allowed:
        lead = f"{complaint}: {value}. " if complaint else ""
        raise ValueError(f"{lead}{name} is {value!r}, but must be one of: {', '.join(allowed)}")
    return value


def flag(name: str) -> bool:
    value = (text(name) or "0").lower()
    return _FLAGS[value if value in _FLAGS else choice(name, _FLAGS, "0")]


def count(name: str, default: int) -> int:
    value = text(name) or str(default)
    if not value.isdecimal():
        raise ValueError(f"{name} is {value!r}, but must be a whole number: 0, 1, 2, ...")
    return int(value)
