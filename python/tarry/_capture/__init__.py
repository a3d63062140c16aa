"""`tarry.capture`: a function's ops, launched again without running its Python."""

from tarry._capture.wrapper import capture

__all__ = ["capture"]
