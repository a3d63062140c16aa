"""Where library code lies. A frame from one of these folders is not the user's."""

import os

import torch

_PACKAGES = os.path.dirname(os.path.dirname(__file__))

TARRY_FOLDERS = tuple(os.path.join(_PACKAGES, name, "") for name in ("tarry", "_tarry"))
LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, *TARRY_FOLDERS)
