"""Counters and timings of the lazy device, under the names that PyTorch/XLA gives them."""

from collections.abc import Callable

from _tarry.native import C

__all__ = ["clear", "counter_names", "counter_value", "metric_data", "report"]

_PERCENTILES = (1, 5, 10, 20, 50, 80, 90, 95, 99)
_AMOUNTS = ("InputOutputAliasCount", "TensorsGraphSize")
_UNITS = (("d", 86400e9, 1), ("h", 3600e9, 2), ("m", 60e9, 2), ("s", 1e9, 2), ("ms", 1e6, 3))

_Samples = tuple[tuple[float, float], ...]


def counter_names() -> list[str]:
    """Return the names of the counters that are not zero.

    Example:
        >>> total = torch.ones(2, device="xla").sum().item()
        >>> "ExecuteComputation" in tarry.metrics.counter_names()
        True
    """
    return list(C.counters())


def counter_value(name: str) -> int | None:
    """Return a counter's value, or None if it has counted nothing.

    Args:
        name: The counter's name.

    Example:
        >>> tarry.metrics.clear()
        >>> total = torch.ones(2, device="xla").sum().item()
        >>> tarry.metrics.counter_value("ExecuteComputation")
        1
    """
    return C.counters().get(name)


def metric_data(name: str) -> tuple[int, float, _Samples] | None:
    """Return a metric's sample count, their sum, and the latest as ``(time, value)`` pairs.

    Durations are in nanoseconds. A metric without samples gives None.

    Args:
        name: The metric's name.

    Example:
        >>> total = torch.ones(2, device="xla").sum().item()
        >>> count, nanoseconds, samples = tarry.metrics.metric_data("ExecuteTime")
    """
    return C.metrics().get(name)


def clear() -> None:
    """Reset every counter and metric.

    Example:
        >>> tarry.metrics.clear()
        >>> tarry.metrics.counter_names()
        []
    """
    C.clear_counters()
    C.clear_metrics()


def report() -> str:
    """Return every metric and counter as text.

    Example:
        >>> total = torch.ones(2, device="xla").sum().item()
        >>> "Metric: ExecuteTime" in tarry.metrics.report()
        True
    """
    return _report(lambda name: True)


def _report(is_wanted: Callable[[str], bool]) -> str:
    lines = []
    for name, data in C.metrics().items():
        if is_wanted(name):
            lines += [f"Metric: {name}", *(f"  {line}" for line in _describe(name, *data))]
    for name, value in C.counters().items():
        if is_wanted(name):
            lines += [f"Counter: {name}", f"  Value: {value}"]
    return "".join(f"{line}\n" for line in lines)


def _describe(name: str, count: int, total: float, samples: _Samples) -> list[str]:
    show = _size if name.endswith("Data") else _amount if name in _AMOUNTS else _duration
    lines = [f"TotalSamples: {count}", f"Accumulator: {show(total)}"]
    values = sorted(value for _, value in samples)
    if (seconds := samples[-1][0] - samples[0][0]) > 0:
        lines.append(f"ValueRate: {show(sum(values) / seconds)} / second")
        lines.append(f"Rate: {len(values) / seconds:g} / second")
    points = (f"{p}%={show(values[len(values) * p // 100])}" for p in _PERCENTILES)
    return [*lines, f"Percentiles: {'; '.join(points)}"]


def _amount(value: float) -> str:
    return f"{value:.2f}"


def _size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.2f}{('B', 'KB', 'MB', 'GB', 'TB')[power]}"


def _duration(nanoseconds: float) -> str:
    text = ""
    for unit, size, digits in _UNITS:
        whole, nanoseconds = divmod(nanoseconds, size)
        if whole or text:
            text += f"{int(whole):0{digits}}{unit}"
    return f"{text}{nanoseconds / 1e3:07.3f}us"
