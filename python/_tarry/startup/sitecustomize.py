"""`python -m tarry run` puts this folder on PYTHONPATH, so that each child process runs this first.

A child gets the device once it has imported PyTorch, and so one that never does pays nothing.
"""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != here]
    # The child may be of another installation of Python.
    if importlib.util.find_spec("tarry") is not None:
        from _tarry.imports import when_imported

        when_imported("torch", lambda _: importlib.import_module("tarry"))
    # This module hides any other of its name.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is not None:
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


_start()
