class GraphBreakError(RuntimeError):
    """Code compiled with ``full_graph=True`` needed the values of a tensor."""


class GraphLimitError(RuntimeError):
    """A compiled function began more different graphs than it is allowed."""
