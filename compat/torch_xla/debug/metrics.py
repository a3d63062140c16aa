"""`tarry.metrics`, under PyTorch/XLA's names."""

from collections.abc import Collection

from tarry import _compat, metrics
from tarry._compat import C

_SHORT_COUNTERS = ("CachedCompile", "MarkStep", "DynamoSyncInputExecuteTime")
_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")

counter_names = metrics.counter_names
counter_value = metrics.counter_value
metric_data = metrics.metric_data
metrics_report = metrics.report
clear_all = metrics.clear
clear_counters = C.clear_counters
clear_metrics = C.clear_metrics


def metric_names() -> list[str]:
    return list(C.metrics())


def executed_fallback_ops() -> list[str]:
    """Return the ops that have used PyTorch's CPU kernels."""
    return [
        name
        for name in counter_names()
        if "::" in name and not name.startswith(("xla::", "c10d::"))
    ]


def short_metrics_report(
    counter_names: Collection[str] | None = None, metric_names: Collection[str] | None = None
) -> str:
    counters, timings = counter_names or _SHORT_COUNTERS, metric_names or _SHORT_METRICS
    return _compat.metrics_report({*counters, *timings, *executed_fallback_ops()})
