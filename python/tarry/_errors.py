class GraphBreakError(RuntimeError):
    """Code compiled with ``full_graph=True`` needed the values of a tensor.

    Example:
        >>> read = tarry.compile(lambda x: x.sum().item(), full_graph=True)
        >>> read(torch.ones(2, device="xla"))
        Traceback (most recent call last):
        tarry.GraphBreakError: ...
    """


class GraphLimitError(RuntimeError):
    """A compiled function began more different graphs than it is allowed.

    Example:
        >>> double = tarry.compile(lambda x: x * 2, max_different_graphs=1)
        >>> doubled = [double(torch.ones(n).to("xla")) for n in (2, 3)]
        Traceback (most recent call last):
        tarry.GraphLimitError: ...
    """
