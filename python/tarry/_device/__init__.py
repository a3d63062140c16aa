"""The ``"xla"`` device as programs use it: its module, its backends, and where steps end."""
