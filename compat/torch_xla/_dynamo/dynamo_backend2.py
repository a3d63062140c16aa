"""PyTorch/XLA's second Dynamo backend, which here is the same as the first."""

from tarry._compat import dynamo_backend

__all__ = ["dynamo_backend"]
