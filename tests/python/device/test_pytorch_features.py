"""The rest of PyTorch, each feature against eager on the CPU."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    ON_XLA,
    assert_same,
    bytes_in_use,
    executions,
    run_python,
    significant_strides,
    unlowered,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import tarry
from tarry._device.observers import Observer, everyone

X = torch.randn(6, 8)


def on_both(program, *modules, **tolerances):
    """`program` takes the device, and a copy of each module that is on it."""
    want, got = (program(d, *(copy.deepcopy(m).to(d) for m in modules)) for d in ("cpu", "xla"))
    assert_same(got, want, **({"rtol": 1e-4, "atol": 1e-5} | tolerances))
    return got, want


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))


def gradients(module):
    return [p.grad for p in module.parameters()]


def test_autocast_casts_as_the_cpu_does():
    def program(device, net, conv, norm):
        x = X.to(device)
        with torch.autocast(device, dtype=torch.bfloat16):
            logits, image = net(x), norm(conv(x.view(2, 1, 4, 6)))
            loss = (
                F.cross_entropy(logits, torch.arange(6, device=device) % 3) + image.square().mean()
            )
            others = (
                torch.cat([logits, x], 1),
                F.scaled_dot_product_attention(*[x[None, None]] * 3),
                logits.prod(),
            )
            with torch.autocast(device, enabled=False):
                exact = x @ x.t()
        loss.backward()
        return logits, image, loss, others, exact, gradients(net), gradients(norm)

    got, _ = on_both(program, mlp(), nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), rtol=0.03, atol=0.03)
    assert (got[0].dtype, got[2].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.patches("control_flow_under_autocast")
def test_control_flow_under_autocast():
    def square(x):
        return torch.cond(x.sum() > 0, lambda t: t @ t, lambda t: -t @ t, (x,))

    with torch.autocast("xla"):
        y = torch.compile(square, backend="tarry", fullgraph=True)(torch.eye(2).to("xla"))
    assert_same(y, torch.eye(2).bfloat16())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_same_dropout(reentrant):
    net, results = nn.Sequential(mlp(), nn.Dropout(0.5)).to("xla"), []
    for forward in (net, lambda x: checkpoint(net, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        net.zero_grad()
        forward(X.to("xla").requires_grad_()).sum().backward()
        results.append([grad.cpu() for grad in gradients(net)])
    assert_same(*results)


def test_accumulation_clipping_and_a_scaler():
    def program(device, net):
        optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        scaler = torch.amp.GradScaler(device, init_scale=8.0)
        for poison in (1.0, float("inf"), 1.0):
            for half in X.to(device).chunk(2):
                scaler.scale(net(half).square().mean() * poison).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            nn.utils.clip_grad_value_(net.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return list(net.parameters()), norm, scaler.get_scale()

    on_both(program, mlp())


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD])
def test_fused_optimizers_are_lowered(kind):
    def program(device, net):
        optimizer = kind(net.parameters(), 0.01, weight_decay=0.1, fused=True)
        for _ in range(3):
            net(X.to(device)).square().sum().backward()
            optimizer.step()
        return list(net.parameters())

    on_both(program, mlp())
    assert not unlowered()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    def program(device, net):
        packed = nn.utils.rnn.pack_padded_sequence(
            X.view(4, 3, 4).to(device), [2, 4, 1], enforce_sorted=False
        )
        out = (
            nn.utils.rnn.pad_packed_sequence(net(packed)[0])[0] + net(X.view(4, 3, 4).to(device))[0]
        )
        out.sum().backward()
        return out, gradients(net)

    on_both(program, kind(4, 5, num_layers=2, bidirectional=True))


def test_channels_last_is_kept():
    def program(device, net):
        net.to(memory_format=torch.channels_last)
        y = net(X.view(2, 2, 3, 4).to(device, memory_format=torch.channels_last))
        y.sum().backward()
        return y, *gradients(net)

    layers = (
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.Upsample(scale_factor=2),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2, 1),
    )
    got, want = on_both(program, nn.Sequential(*layers), atol=1e-3)
    assert [*map(significant_strides, got)] == [*map(significant_strides, want)]


def test_inference_mode():
    net = mlp().to("xla")
    with torch.inference_mode():
        y = net(X.to("xla")).relu_()
    assert y.is_inference() and not y.requires_grad
    assert_same(y, net.cpu()(X).relu().detach())
    with pytest.raises(RuntimeError, match="inference tensor"):
        y.add_(1)


def test_function_transforms():
    def program(device, net):
        x, weights = X.to(device), dict(net.named_parameters())

        def loss(weights, row):
            return torch.func.functional_call(net, weights, row).square().sum()

        return (
            torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x),
            torch.func.jacrev(net)(x[0]),
            torch.func.jvp(net, (x,), (x.cos(),)),
            torch.func.hessian(lambda row: loss(weights, row))(x[0]),
            torch.func.functionalize(lambda x: x.clone().view(-1).add_(1))(x),
        )

    on_both(program, mlp(), atol=1e-4)


def test_generators_and_their_state():
    own = torch.Generator("xla").manual_seed(5)
    states = own.get_state(), torch.xla.get_rng_state()

    def draw():
        weights = torch.ones(9, device="xla")
        return [
            torch.randn(9, generator=own, device="xla").cpu(),
            torch.multinomial(weights, 4, generator=own).cpu(),
            torch.randperm(9, device="xla").cpu(),
        ]

    first = draw()
    own.set_state(states[0])
    torch.xla.set_rng_state(states[1])
    with torch.random.fork_rng(device_type="xla"):
        torch.rand(3, device="xla")
    assert_same(draw(), first)
    assert sorted(first[2].tolist()) == list(range(9)) and not torch.equal(draw()[0], first[0])


def aliased():
    base = X.to("xla") + 1
    return {"base": base, "view": base[1:, ::2], "weight": nn.Parameter(base * 2)}


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=options.pop("zipped", True))
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.patches("copies_keep_aliasing", "write_from_host", "read_through_host")
@pytest.mark.parametrize(
    "duplicate,device",
    [
        (copy.deepcopy, "xla"),
        (reloaded, "xla"),
        (lambda value: pickle.loads(ForkingPickler.dumps(value)), "xla"),
        (lambda value: reloaded(value, zipped=False), "xla"),
        (lambda value: reloaded(value, map_location="cpu"), "cpu"),
        (
            lambda value: reloaded(
                reloaded(value, map_location={"xla:0": "cpu"}), map_location="xla"
            ),
            "xla",
        ),
    ],
)
def test_copies_and_checkpoints_keep_aliasing(duplicate, device):
    original = aliased()
    other = duplicate(original)
    other["base"] += 1
    assert {t.device.type for t in other.values()} == {device} and other["weight"].requires_grad
    assert_same((other["view"], original["view"]), (X[1:, ::2] + 2, X[1:, ::2] + 1))


def test_pickle():
    again = pickle.loads(pickle.dumps(aliased()))
    assert again["view"].device.type == "xla"
    assert_same(again["view"], X[1:, ::2] + 1)


def test_a_checkpoint_opens_without_tarry(tmp_path):
    torch.save(aliased(), tmp_path / "state.pt")
    script = "import sys, torch; state = torch.load(sys.argv[1], map_location='cpu'); "
    script += "print(state['view'].sum().item(), 'tarry' in sys.modules)"
    total, imported = run_python("-c", script, tmp_path / "state.pt").stdout.split()
    assert imported == "False" and float(total) == pytest.approx(
        (X[1:, ::2] + 1).sum().item(), abs=1e-4
    )


def test_safetensors(tmp_path):
    import safetensors.torch as files

    net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to("xla")
    net[1].weight = net[0].weight
    files.save_model(net, tmp_path / "net.safetensors")
    assert len(files.load_file(tmp_path / "net.safetensors")) == 3
    other = copy.deepcopy(net).apply(lambda m: [p.data.zero_() for p in m.parameters()])
    files.load_model(other, tmp_path / "net.safetensors", device="xla")
    assert_same(other(X.to("xla")), net(X.to("xla")).cpu())


@pytest.mark.patches("dlpack_copies", "to_dlpack_copies", "dlpack_names_host")
def test_dlpack_gives_a_copy_on_the_host():
    x = X.to("xla").t() * 2
    capsule = torch.utils.dlpack.to_dlpack(x)
    for other in (
        torch.from_dlpack(x),
        torch.from_numpy(np.from_dlpack(x).copy()),
        torch.from_dlpack(capsule),
        torch.from_dlpack(torch.to_dlpack(data=x)),
    ):
        assert_same(other, X.t() * 2)
    with pytest.raises(BufferError, match="only as a copy"):
        torch.from_dlpack(x, copy=False)


def test_printing():
    x = torch.arange(2000.0).view(2, -1)
    assert (
        "".join(repr(x.to("xla") * 1).split()) == "".join(repr(x)[:-1].split()) + ",device='xla:0')"
    )
    assert f"{x.to('xla').max():.1f}" == "1999.0" and executions() == 2


def test_memory_statistics():
    before = bytes_in_use()
    torch.accelerator.reset_peak_memory_stats()
    x = torch.ones(1000, 1000, device="xla")
    assert (
        torch.accelerator.memory_allocated() - before
        == 4_000_000
        <= torch.accelerator.memory_reserved()
    )
    del x
    assert (
        torch.accelerator.memory_allocated()
        == before
        <= torch.xla.max_memory_allocated() - 4_000_000
    )


def test_loader_workers_and_pinned_memory():
    total = X.to("xla").sum() * 0
    tarry.sync()
    for (rows,) in DataLoader(TensorDataset(X), batch_size=2, num_workers=2, pin_memory=True):
        assert rows.is_pinned()
        total += rows.to("xla", non_blocking=True).sum()
    assert_same(total, X.sum())


def test_complex_numbers():
    def program(device):
        x = X.to(device).requires_grad_()
        z = torch.complex(x, x.flip(0)).mul(1j).conj() @ torch.fft.fft(x).mT
        y = (
            torch.fft.irfft2(torch.fft.rfft2(x) * 2, x.shape).sum()
            + torch.view_as_real(z).abs().sum()
        )
        return z, torch.autograd.grad(y, x)

    on_both(program, atol=1e-4)


@pytest.mark.skipif(ON_XLA, reason="XLA merges the recomputation with the forward pass")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_saves_memory(reentrant):
    layers = [nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8)) for _ in range(12)]
    net, temporaries = nn.Sequential(*layers).to("xla"), []

    class Watcher(Observer):
        def ran(self, run):
            temporaries.append(run.memory()[3])

    def step(call):
        net.zero_grad()
        y = torch.ones(256, 8).to("xla").requires_grad_()
        for layer in net:
            y = call(layer, y)
        y.sum().backward()
        del y
        tarry.sync()
        return temporaries[-1]

    everyone.add(watcher := Watcher())
    try:
        plain = step(lambda layer, y: layer(y))
        assert step(lambda layer, y: checkpoint(layer, y, use_reentrant=reentrant)) < plain / 2
    finally:
        everyone.remove(watcher)


def test_histograms_take_integers_as_on_other_accelerators():
    values = torch.randint(0, 6, (50,), dtype=torch.int32)
    assert_same(values.to("xla").histc(4, 0, 3), values.float().histc(4, 0, 3).int())


@pytest.mark.patches("chunked_loss_sums_in_float32")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_chunked_loss_of_halves_is_as_accurate_as_on_the_cpu(dtype):
    def loss(x, weight, labels):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        return F.linear_cross_entropy(x, weight, labels, reduction="none", options=options)

    x, weight = torch.randn(24, 64).to(dtype), torch.randn(9, 64).to(dtype)
    labels = (x @ weight.T).topk(2).indices[:, 1]
    assert_same(loss(*(t.to("xla") for t in (x, weight, labels))), loss(x, weight, labels))
