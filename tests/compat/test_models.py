"""What computes or stores values. The oracle is eager PyTorch on the CPU."""

import copy
import json

import pytest
import torch
from support import assert_same, count, executions
from torch import fx, nn

import tarry
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.distributed.spmd as xs
from _tarry.native import C
from torch_xla import stablehlo
from torch_xla.amp import autocast, syncfree
from torch_xla.core.dynamo_bridge import extract_compiled_graph
from torch_xla.distributed.fsdp import checkpoint_module
from torch_xla.experimental.fori_loop import fori_loop, while_loop
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers
from torch_xla.utils import serialization
from torch_xla.utils.checkpoint import checkpoint


def twins():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4))
    return copy.deepcopy(model).to("xla"), model


def state_of(model):
    return [p.grad for p in model.parameters()], list(model.buffers())


@pytest.mark.patches("openxla")
@pytest.mark.parametrize("backend", ["openxla", "openxla_eval"])
def test_torch_compile(backend):
    torch._dynamo.reset()
    (ours, eager), x = twins(), torch.randn(5, 4)
    compiled, trains = torch.compile(ours, backend=backend, fullgraph=True), backend == "openxla"
    with torch.set_grad_enabled(trains):
        for _ in range(2):
            torch_xla.sync()
            before, lowered = executions(), count("xla::tanh")
            got, want = compiled(x.to("xla")), eager(x)
            torch_xla.sync()
            assert executions() == before + 1
            if trains:
                got.square().sum().backward(), want.square().sum().backward()
    assert count("xla::tanh") == lowered
    assert_same((got, state_of(ours)), (want, state_of(eager)))


def test_scopes_and_annotations_break_no_graph():
    mesh = xs.get_1d_mesh("data")

    def function(x):
        with xp.Trace("scope"):
            return xs.mark_sharding(x * 2, mesh, ("data",)) + xm.is_xla_tensor(x) + x.is_xla

    compiled = torch.compile(function, backend="openxla", fullgraph=True)
    assert compiled(torch.ones(2, device="xla")).tolist() == [4, 4]


def test_an_extracted_graph_keeps_writes_aliases_and_numbers():
    def function(a, b, scale):
        a.view(-1).mul_(scale)
        total = a + b
        return total, None, total, b

    x = torch.randn(2, 3)
    example = x.to("xla")
    extracted = extract_compiled_graph(fx.symbolic_trace(function), (example, example, 2))
    assert (executions(), count("DynamoExtractCompiledGraph")) == (0, 1)
    assert_same(example, x)
    for scale in (2, 2, 0.5):
        a, b = torch.randn(2, 2, 3)
        on_device = a.to("xla")
        assert_same(
            (extracted(on_device, b.to("xla"), scale), on_device), (function(a, b, scale), a)
        )
    assert count("DynamoExtractCompiledGraph") == 2


def test_an_extracted_module_sees_new_weights():
    (ours, eager), x = twins(), torch.randn(5, 4)
    extracted = extract_compiled_graph(fx.symbolic_trace(ours), [x.to("xla")])
    ours[0].weight.data *= 2
    eager[0].weight.data *= 2
    assert_same((extracted(x.to("xla")), state_of(ours)), (eager(x), state_of(eager)))


@pytest.mark.parametrize("on_library", [False, True])
@pytest.mark.patches("kernels_for_xla")
def test_a_kernel_for_the_xla_key_is_the_devices(on_library):
    name = f"pick{int(on_library)}"
    library = torch.library.Library("compat_tests", "FRAGMENT")
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x: x + 1, "CPU")
    keyed = torch.library.Library("compat_tests", "IMPL", "XLA") if on_library else library
    keyed.impl(name, lambda x: x + 2, "" if on_library else "XLA")
    op = getattr(torch.ops.compat_tests, name)
    assert (op(torch.zeros(())).item(), op(torch.zeros((), device="xla")).item()) == (1, 2)


def test_autocast_means_bfloat16():
    x = torch.ones(2, 2, device="xla")
    with autocast(x.device):
        assert (x @ x).dtype == torch.bfloat16
    with autocast(x.device, enabled=False):
        assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize(
    "name,options",
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1, "maximize": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
def test_a_syncfree_optimizer_skips_steps_without_reading(name, options):
    want = torch.randn(5, requires_grad=True)
    got = want.detach().to("xla").requires_grad_()
    ours = getattr(syncfree, name)([got], lr=0.1, **options)
    eager = getattr(torch.optim, name)([want], lr=0.1, **options)
    for found_inf in (1.0, 0.0, None, 1.0, 0.0):
        want.grad = torch.full((5,), torch.inf) if found_inf else torch.randn(5)
        got.grad = want.grad.to("xla")
        ours.step(found_inf=None if found_inf is None else torch.tensor(found_inf).to("xla"))
        if not found_inf:
            eager.step()
    assert count("aten::_local_scalar_dense") == 0
    assert_same(got, want)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_keeps_gradients_and_saves_memory(reentrant):
    layers = [
        nn.Sequential(nn.Linear(8, 512), nn.Dropout(), nn.Tanh(), nn.Linear(512, 8))
        for _ in range(8)
    ]
    model, x = nn.Sequential(*layers).to("xla"), torch.randn(256, 8).to("xla").requires_grad_()

    def step(call):
        torch_xla.manual_seed(0)
        model.zero_grad()
        with LastProgram() as last, torch_xla.step():
            y = x
            for layer in model:
                y = call(layer, y)
            y.sum().backward()
            del y
        return [p.grad.cpu() for p in model.parameters()], last.temporaries

    want, plain = step(lambda layer, y: layer(y))
    got, saving = step(lambda layer, y: checkpoint(layer, y, use_reentrant=reentrant))
    assert_same(got, want)
    assert saving < plain / 2


class LastProgram(tarry._device.observers.Observer):
    wants_times = True

    def __enter__(self):
        C.set_jit_mode(C.JitMode.always)
        tarry._device.observers.everyone.add(self)
        return self

    def ran(self, run):
        self.temporaries, self.kernels = run.memory()[3], [step[0] for step in run.steps()]

    def __exit__(self, *exception):
        tarry._device.observers.everyone.remove(self)
        C.set_jit_mode(C.JitMode.auto)


def test_a_checkpointed_module_runs_twice():
    eager, calls = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    ours, x = checkpoint_module(copy.deepcopy(eager).to("xla")), torch.randn(2, 4)
    ours[1].register_forward_hook(lambda *_: calls.append(1))
    ours(x.to("xla")).sum().backward(), eager(x).sum().backward()
    assert len(calls) == 2
    assert_same(state_of(ours), state_of(eager))


def test_a_barrier_keeps_values_and_aliases():
    values = [torch.tensor(x) for x in ([-0.0, torch.inf], True, [torch.inf + 0j])]
    tensors = [value.to("xla") for value in values]
    alias = tensors[0].expand(3, 2)
    xm.optimization_barrier_([*tensors, alias])
    assert_same(tensors, values, atol=0, rtol=0)
    tensors[0].neg_()
    assert alias.signbit().tolist() == [[False, True]] * 3


@pytest.mark.parametrize("barrier", [False, True])
def test_a_barrier_keeps_equal_products_apart(barrier):
    x = torch.randn(32, 32).to("xla")
    with LastProgram() as last, torch_xla.step():
        first = x @ x
        xm.optimization_barrier_([x] * barrier)
        second = x @ x
    assert sum("matmul" in name for name in last.kernels) == 1 + barrier, last.kernels
    assert torch.equal(first, second)


def test_scan_has_gradients_and_leaves_its_arguments_alone():
    def body(carry, x):
        carry += x["value"]
        return carry, {"sum": carry, "none": None}

    init, values = torch.zeros(2, device="xla"), torch.randn(4, 2, requires_grad=True)
    last, sums = scan(body, init, {"value": values.to("xla")})
    assert executions() == 0 and sums["none"] is None
    assert_same([init, last, sums["sum"]], [torch.zeros(2), values.sum(0), values.cumsum(0)])
    sums["sum"].sum().backward()
    assert values.grad[:, 0].tolist() == [4, 3, 2, 1]
    with pytest.raises(ValueError, match=r"one positive length, but have \[2, 4\]"):
        scan(body, init, [init, values])


def test_scan_layers_and_the_loops():
    (ours, eager), x = twins(), torch.randn(3, 4)
    assert_same(scan_layers(ours, x.to("xla")), eager(x))
    one, five = torch.tensor(1).to("xla"), torch.tensor(5).to("xla")
    assert [int(each) for each in fori_loop(one, five, lambda x: x * 2, one)] == [0, 16]
    result = while_loop(lambda i, x, n: i < n, lambda i, x, n: (i + 1, x * i), (one, one), (five,))
    assert [int(each) for each in result] == [5, 24]


def test_annotations_are_checked_and_change_no_result():
    mesh, (ours, eager), x = xs.get_1d_mesh("data"), twins(), torch.randn(4, 4)
    on_device = x.to("xla")
    marked = xs.mark_sharding(on_device, mesh, ("data", None))
    xs.mark_sharding(ours[0].weight, mesh, (None, 0))
    assert marked.global_tensor is on_device and marked.sharding_spec == "{replicated}"
    ours(marked).square().sum().backward(), eager(x).square().sum().backward()
    assert_same(state_of(ours), state_of(eager))
    assert xs.clear_sharding(marked) is on_device and marked.sharding_spec == ""
    for spec in [("data",), ("model", None), ("data", 0), (1, None)]:
        with pytest.raises(ValueError, match=r"entry for each|not an axis"):
            xs.mark_sharding(on_device, mesh, spec)
    with pytest.raises(ValueError, match=r"global number of devices \(1\)"):
        xs.Mesh([0, 1], (2,))


def test_saving_moves_tensors_to_the_host_and_keeps_ties(tmp_path):
    weight = torch.ones(2, device="xla") * 2
    data = {"a": weight, "tied": weight.detach(), "rest": (3, [weight[1:], torch.zeros(1)])}
    want = {
        "a": weight.cpu(),
        "tied": weight.cpu(),
        "rest": (3, [weight[1:].cpu(), torch.zeros(1)]),
    }
    xm.save(data, tmp_path / "whole")
    loaded = torch.load(tmp_path / "whole")
    torch.testing.assert_close(loaded, want)
    assert loaded["a"].data_ptr() == loaded["tied"].data_ptr() and data["a"] is weight
    assert xm.send_cpu_data_to_device(loaded, "xla")["rest"][1][1].device.type == "xla"

    serialization.save([weight] + [weight + i for i in range(5)], tmp_path / "parts")
    serialization.save(data, tmp_path / "parts")
    files = sorted(file.name for file in (tmp_path / "parts.tensors").iterdir())
    assert files == [f"tensor_{i}.pt" for i in range(3)]
    torch.testing.assert_close(serialization.load(tmp_path / "parts"), want)


def test_a_bundle_is_saved_as_asked_and_loads(tmp_path):
    model, x = twins()[1].eval(), torch.randn(2, 4)
    program = stablehlo.exported_program_to_stablehlo(torch.export.export(model, (x,)))
    assert "stablehlo.tanh" in program.get_stablehlo_text("forward")
    assert program(x).device.type == "xla"
    program.save(tmp_path, stablehlo.StableHLOExportOptions(include_human_readable_text=False))
    assert {file.suffix for file in (tmp_path / "functions").iterdir()} == {".bytecode", ".meta"}
    assert_same(stablehlo.StableHLOGraphModule.load(tmp_path).evaluate("forward", (x,)), model(x))

    options = stablehlo.StableHLOExportOptions(
        override_tracing_arguments=(torch.randn(7, 4),), save_weights=False
    )
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch_xla.save_as_stablehlo(exported, tmp_path, options)
    meta = json.loads((tmp_path / "functions" / "forward.meta").read_text())
    assert meta["output_signature"][0]["shape"] == [7, 4] and not any((tmp_path / "data").iterdir())
