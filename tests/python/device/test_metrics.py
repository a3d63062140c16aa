import re
import time

import torch

import tarry
from tarry import metrics


def test_empty_names_give_none():
    assert metrics.counter_value("Nothing") is None
    assert metrics.metric_data("ExecuteTime") is None
    assert metrics.counter_names() == []
    assert metrics.report() == ""


def test_each_run_is_one_sample(empty_caches):
    x = torch.ones(3).to("xla")
    for _ in range(3):
        x.add_(1)
        tarry.sync()
    total, nanoseconds, samples = metrics.metric_data("ExecuteTime")
    assert total == len(samples) == 3
    assert nanoseconds == sum(value for _, value in samples) > 0
    assert abs(samples[0][0] - time.time()) < 600
    assert metrics.metric_data("CompileTime")[0] == 1
    counts = {name: metrics.counter_value(name) for name in metrics.counter_names()}
    assert counts.pop("CreateXlaTensor") - counts.pop("DestroyXlaTensor", 0) == 1
    assert counts == {
        "CachedCompile": 2,
        "ExecuteComputation": 3,
        "UncachedCompile": 1,
        "KernelCompile": 1,
        "MarkStep": 3,
        "PersistentCacheMiss": 1,
        "xla::add_": 3,
    }


def test_the_report_has_pytorch_xlas_format():
    for _ in range(2):
        torch.ones(3).to("xla").cumprod(0)[0].item()
    duration = r"(\d+[a-z]+)*\d{3}\.\d{3}us"
    assert re.search(
        rf"Metric: ExecuteTime\n  TotalSamples: 2\n  Accumulator: {duration}\n"
        rf"  ValueRate: {duration} / second\n  Rate: \S+ / second\n"
        rf"  Percentiles: 1%={duration}; 5%=",
        metrics.report(),
    )
    assert "Counter: aten::cumprod\n  Value: 2\n" in metrics.report()
    assert "Counter: aten::_local_scalar_dense\n  Value: 2\n" in metrics.report()
    assert "Metric: OutboundData\n  TotalSamples: 2\n  Accumulator: 24.00B\n" in metrics.report()
    assert "Metric: TensorsGraphSize\n  TotalSamples: 2\n  Accumulator: 2.00\n" in metrics.report()
    assert metrics._size(14_837_350) == "14.15MB"
    assert metrics._duration(1_405_211_447) == "01s405ms211.447us"
