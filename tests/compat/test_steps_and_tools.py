"""Steps, regions, metrics and profiling, on one replica."""

import json
import time

import pytest
import torch
from support import bytes_in_use, count, executions, run_python

import tarry
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
import torch_xla.utils.utils as xu
from torch_xla import _XLAC
from torch_xla.test import test_utils


def ones(*shape):
    return torch.ones(shape).to("xla")


@pytest.mark.patches("is_xla")
def test_one_device_and_one_replica():
    device = torch_xla.device()
    assert device == xm.xla_device() == torch.device("xla:0") and torch_xla.devices() == [device]
    assert (torch_xla.real_devices(), xm.get_xla_supported_devices()) == (["CPU:0"], ["xla:0"])
    assert xm.xla_device_hw(device) == xr.device_type() == "CPU"
    assert (xr.world_size(), xr.global_ordinal(), xr.global_runtime_device_count()) == (1, 0, 1)
    assert ones(1).is_xla and xm.is_xla_tensor(ones(1)) and not torch.ones(1).is_xla
    with pytest.raises(RuntimeError, match="no device xla:1"):
        torch_xla.device(1)
    with pytest.raises(RuntimeError, match="Set PJRT_DEVICE=TPU before"):
        xr.set_device_type("TPU")


def test_several_devices_take_batches_in_turn():
    script = """
import torch, torch_xla, torch_xla.distributed.parallel_loader as pl
loader = pl.ParallelLoader(torch.arange(5), torch_xla.devices())
for device in torch_xla.devices():
    print([(x.item(), x.device.index) for x in loader.per_device_loader(device)])
torch_xla.device(1)
print(torch.ones(1, device="xla").device, torch_xla.real_devices())
"""
    run = run_python("-c", script, CPU_NUM_DEVICES="2")
    assert run.stdout == "[(0, 0), (2, 0)]\n[(1, 1), (3, 1)]\nxla:1 ['CPU:0', 'CPU:1']\n", (
        run.stderr
    )


def test_optimizer_step_syncs_only_with_a_barrier():
    weight = ones(3).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.25)
    weight.sum().backward()
    assert xm.optimizer_step(optimizer, optimizer_args={"closure": lambda: "loss"}) == "loss"
    assert executions() == 0
    xm.optimizer_step(optimizer, barrier=True)
    assert executions() == 1 and weight.tolist() == [0.5] * 3


def test_waiting_runs_nothing_and_unlazy_does():
    x = ones(2) + 1
    xm.wait_device_ops()
    assert executions() == 0 and "XLAData: None" in _XLAC._get_xla_tensor_debug_info(x)
    xm.unlazy([x])
    assert executions() == 1 and "Data Shape: f32[2]" in _XLAC._get_xla_tensor_debug_info(x)


@pytest.mark.parametrize("option", ["max_different_graphs", "num_different_graphs_allowed"])
def test_compile_takes_the_limit_under_both_names(option):
    double = torch_xla.compile(lambda x: x * 2, **{option: 1})
    assert double(ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="allowed per function exceeded: 1"):
        double(ones(3))


def test_a_step_is_one_program_in_eager_mode_too():
    with torch_xla.experimental.eager_mode_context(True):
        with torch_xla.step():
            assert not torch_xla.experimental.is_eager_mode()
            x = ones(2).exp().log()
        assert torch_xla.experimental.is_eager_mode()
        assert (x + 1).tolist() == [2, 2]
    assert not torch_xla.experimental.is_eager_mode()
    assert (executions(), met.metric_data("EagerOpExecuteTime")[0]) == (1, 1)


def test_execution_can_be_forbidden_without_causing_any():
    x = ones(2) + 1
    _XLAC._set_allow_execution(False)
    try:
        with pytest.raises(RuntimeError, match="Unexpected execution happens"):
            x.cpu()
    finally:
        _XLAC._set_allow_execution(True)
    assert executions() == 0 and x.tolist() == [2, 2]


def test_detector_sessions_raise_once_and_can_be_removed():
    def trace(function):
        _XLAC._dynamic_shape_detector_start_session("session")
        try:
            return function(ones(2))
        finally:
            _XLAC._dynamic_shape_detector_end_session()

    _XLAC._dynamic_shape_detector_set_max_different_graphs(1)
    kept = trace(torch.exp), trace(torch.exp)
    with pytest.raises(RuntimeError, match=r"Got: \[\] aten::sin") as raised:
        trace(torch.sin)
    assert raised.value.__context__ is None
    _XLAC._dynamic_shape_detector_remove_session("session")
    trace(torch.sin)
    assert executions() == 0 and torch.equal(*kept)


def test_the_short_report_always_has_the_fallbacks():
    (ones(2) * 2).sum().item()
    torch_xla.sync()
    assert met.executed_fallback_ops() == ["aten::_local_scalar_dense"]
    short, chosen = (
        met.short_metrics_report(),
        met.short_metrics_report(["xla::mul"], ["InboundData"]),
    )
    assert "MarkStep" in short and "ExecuteTime" in short and "xla::mul" not in short
    assert [line for line in chosen.splitlines() if line[0] != " "] == [
        "Counter: aten::_local_scalar_dense",
        "Counter: xla::mul",
    ]
    met.clear_counters()
    assert met.counter_names() == [] and "ExecuteTime" in met.metric_names()


def test_pending_graphs_print():
    x, y = ones(2).sin(), ones(3).cos()
    assert "aten::sin" in _XLAC._get_xla_tensors_text([x])
    assert "HloModule" in _XLAC._get_xla_tensors_hlo([x])
    assert "stablehlo.sine" not in xm.get_stablehlo([y])
    assert "stablehlo.sine" in xm.get_stablehlo() and "stablehlo.cosine" in xm.get_stablehlo()
    assert xm.get_stablehlo_bytecode([x]).startswith(b"ML\xefR")
    assert executions() == 0


def test_the_loader_ends_steps_unless_a_step_trace_has():
    batches = xu.SampleGenerator({"x": torch.ones(2)}, 4)
    loader = pl.MpDeviceLoader(batches, "xla", batches_per_execution=2)
    results = [batch["x"] * 2 for batch in loader]
    assert (len(iter(loader)), len(results), executions(), count("MarkStep")) == (4, 4, 2, 3)
    met.clear_all()
    for batch in pl.MpDeviceLoader(batches, "xla"):
        with xp.StepTrace("step", step_num=0):
            results.append(batch["x"] * 2)
    assert (executions(), count("MarkStep")) == (4, 5)


def test_a_closed_parallel_loader_ends():
    loader = pl.ParallelLoader(iter(lambda: torch.ones(1), None), ["xla"])
    batches = loader.per_device_loader("xla:0")
    assert batches.next().device.type == "xla"
    loader.close()
    assert list(batches) == []


def test_a_trace_has_the_scopes_and_the_programs(tmp_path):
    xp.start_trace(tmp_path)
    with xp.StepTrace("step"), xp.Trace("outer"):
        x = xp.trace_me("inner")(torch.exp)(ones(2))
    xp.stop_trace()
    (file,) = tmp_path.iterdir()
    names = {event["name"] for event in json.loads(file.read_text())["traceEvents"]}
    assert {"step", "outer", "inner", "tarry::program"} <= names and x.shape == (2,)
    with pytest.raises(RuntimeError, match="No trace"):
        xp.stop_trace()
    with pytest.warns(UserWarning, match="nothing listens on port 9012"):
        xp.start_server(9012)


def test_the_generators_state_is_an_integer_that_reading_leaves_alone():
    def draw():
        return torch.rand(4, device="xla").tolist()

    torch_xla.manual_seed(7)
    assert xm.get_rng_state() == 7
    want = draw(), draw()
    xm.set_rng_state(7)
    first, state = draw(), xm.get_rng_state()
    with xm.fork_rng():
        assert draw() == want[1]
    assert (first, draw()) == want
    xm.set_rng_state(state)
    assert draw() == want[1] != want[0]


def test_rates(monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter([0, 2, 3, 4]).__next__)
    tracker = xm.RateTracker(0.25)
    tracker.add(8)
    first = tracker.rate()
    tracker.add(12)
    rates = first, tracker.rate(), tracker.global_rate()
    monkeypatch.undo()
    assert rates == (4, 10, 5)


def test_training_updates_print(capsys):
    test_utils.print_training_update("xla:0", 3, 0.5, 10, 20, epoch=1)
    assert capsys.readouterr().out.startswith(
        "| Training Device=xla:0/0 Epoch=1 Step=3 Loss=0.50000 Rate=10.00 GlobalRate=20.00 Time="
    )


def test_memory_in_use():
    before = bytes_in_use()
    assert xm.get_memory_info()["bytes_used"] == before
    x = ones(1000)
    after = xm.get_memory_info(x.device)
    assert after["bytes_used"] - before == 4000
    assert after["bytes_used"] <= after["peak_bytes_used"] < after["bytes_limit"]


def test_spawn_takes_one_process_or_all():
    seen = []
    xmp.spawn(lambda index, word: seen.append((index, word)), ("a",), nprocs=1)
    torch_xla.launch(seen.append, debug_single_process=True)
    assert seen == [(0, "a"), 0]
    with pytest.raises(ValueError, match="nprocs is 8"):
        xmp.spawn(print, nprocs=8)


def test_a_second_process_compiles_nothing(tmp_path):
    script = """
import sys, torch, torch_xla, torch_xla.runtime as xr
if sys.argv[1:]:
    xr.initialize_cache(sys.argv[1])
(torch.ones(3, device="xla") * 2).cpu()
print(torch_xla.debug.metrics.counter_value("KernelCompile"), xr.get_num_cached_compilation_graph())
xr.initialize_cache("elsewhere")
"""
    folder = str(tmp_path / "cache")
    first = run_python("-c", script, folder, TARRY_JIT="always")
    second = run_python("-c", script, TARRY_JIT="always", XLA_PERSISTENT_CACHE_PATH=folder)
    assert (first.stdout, second.stdout) == ("1 1\n", "None 1\n")
    assert "AssertionError: Computation cache has already been initialized" in second.stderr


def test_reports_name_the_users_line_and_not_ours():
    with tarry.explain() as report:
        xm.mesh_reduce("tag", ones(2) * 2, sum)
        xm._maybe_convert_to_cpu(ones(2) * 3)
    assert "test_steps_and_tools.py" in str(report) and "_transfers.py" not in str(report)


@pytest.mark.parametrize(
    "text,is_on", [(" On ", True), ("YES", True), ("1", True), ("off ", False)]
)
def test_switches_are_read_as_people_type_them(monkeypatch, text, is_on):
    monkeypatch.setenv("XLA_USE_SPMD", text)
    assert xr.is_spmd() is xu.getenv_as("XLA_USE_SPMD", bool) is is_on
