"""Where library code lies. A frame from one of these folders is not the user's."""

import importlib.util
import os
import sys
import sysconfig

import torch

_PACKAGES = os.path.dirname(os.path.dirname(__file__))

TARRY_FOLDERS = tuple(os.path.join(_PACKAGES, name, "") for name in ("tarry", "_tarry"))
LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, *TARRY_FOLDERS)


def compat_folders() -> list[str]:
    """Return where ``torch_xla`` is, if it is installed."""
    try:
        spec = importlib.util.find_spec("torch_xla")
    except ValueError:  # somebody's stand-in is in sys.modules
        return []
    return [folder + os.sep for folder in (spec and spec.submodule_search_locations) or []]


def library_folders() -> list[str]:
    # The frames of runpy, which `python -m tarry` uses, are no more the user's than ours are.
    return [*LIBRARY_FOLDERS, *compat_folders(), "<frozen runpy>"]


def package_folders() -> list[str]:
    """Return where other people's code is installed. A report names the line that called it."""
    installed = [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
    return [os.path.join(each, "") for each in (*installed, sysconfig.get_path("stdlib"))]
