"""Reads our environment variables, less any spaces around them. An empty one counts as unset."""

import os
from collections.abc import Collection

_ON = {"1", "true", "yes", "y", "on"}
_SWITCHES = {
    word: word in _ON for word in ("1", "true", "0", "false", "yes", "no", "y", "n", "on", "off")
}


def text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def switch(value: str | None) -> bool | None:
    """Return whether `value` means on or off, or None if it means neither."""
    return _SWITCHES.get((value or "").strip().lower())


def choice(name: str, allowed: Collection[str], default: str, complaint: str = "") -> str:
    """`allowed` is in lower case, and so is the result."""
    value = text(name) or default
    if value.lower() not in allowed:
        lead = f"{complaint}: {value}. " if complaint else ""
        raise ValueError(f"{lead}{name} is {value!r}, but must be one of: {', '.join(allowed)}")
    return value.lower()


def flag(name: str) -> bool:
    return _SWITCHES[choice(name, _SWITCHES, "0")]


def count(name: str, default: int) -> int:
    value = text(name) or str(default)
    if not value.isdecimal():
        raise ValueError(f"{name} is {value!r}, but must be a whole number: 0, 1, 2, ...")
    return int(value)
