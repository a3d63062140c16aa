"""Real architectures, at each precision and for each target."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from architectures import RECIPES, at_precision, bert, experts, llama, resnet, whisper
from compiled_models import Call, assert_agrees, compiled, exported, outputs_of
from support import on_x86, run_python
from torch import nn
from torch.export import Dim
from torchao import quantization as q

import tarry_runtime
from _tarry.native import C

RUNNABLE = [each.name for each in C.targets() if each.runs_here]


@torch.no_grad()
def check_accuracy(folder, architecture, precision, target="native"):
    """It must be about as near to float64 as eager is at that precision."""
    original, inputs, dynamic = architecture()
    module, exact = at_precision(original.eval(), precision), at_precision(original, "float32")
    model = compiled(folder, module, *inputs(2, 7), dynamic=dynamic, target=target)
    for size in (1, 1), (1, 13), (3, 1), (2, 7), (8, 48):
        given = inputs(*size)
        (ours,), eagers, want = outputs_of(model, *given), module(*given), exact(*given)
        assert (ours.dtype, ours.shape) == (eagers.dtype, eagers.shape)
        assert (ours - want).norm() <= 2 * (eagers - want).norm() + 1e-5 * want.norm()
    return model


@pytest.mark.parametrize(
    "architecture,precision",
    [
        *((each, "float32") for each in (bert, resnet, whisper, llama)),
        *((llama, each) for each in ("bfloat16", *RECIPES)),
        (resnet, "bfloat16"),
        (experts, "bfloat16"),
        (bert, "float16"),
    ],
)
def test_models_agree_with_eager(tmp_path, architecture, precision):
    check_accuracy(tmp_path, architecture, precision)


@pytest.mark.sweep
@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    "architecture,precision",
    [(resnet, "float32"), (bert, "float16"), (llama, "bfloat16"), (llama, "int8"), (llama, "int4")],
)
def test_each_target_agrees_with_eager(tmp_path, architecture, precision, target):
    assert check_accuracy(tmp_path, architecture, precision, target).target == target


@on_x86
def test_the_loader_picks_the_best_target_that_it_can_run(tmp_path):
    module = nn.Sequential(nn.Linear(40, 70), nn.GELU()).half()
    x = torch.randn(5, 40).half()
    model = compiled(tmp_path, module, x, target=[" X86-64-V2", "x86_64_v4 + AMX,x86-64-v3"])
    assert model.target == next(
        t for t in RUNNABLE if t in ("x86-64-v4+amx", "x86-64-v3", "x86-64-v2")
    )
    assert_agrees(model, module, x, atol=2e-3, rtol=2e-3)
    assert_agrees(
        compiled(tmp_path, module, x, target="x86-64-v2"), module, x, atol=2e-3, rtol=2e-3
    )


def test_another_processor_is_refused_by_name(tmp_path):
    others = [each.name for each in C.targets() if not each.runs_here]
    for other in others[0], others[-1]:
        advice = (
            f"for {other}, which this processor cannot run. Compile it with --target {RUNNABLE[0]}"
        )
        with pytest.raises(tarry_runtime.Error, match=re.escape(advice)):
            compiled(tmp_path, nn.Linear(3, 3), torch.ones(3), target=other)
    with pytest.raises(ValueError, match=r"no target 'pentium'. The targets are .*x86-64-v3"):
        compiled(tmp_path, nn.Linear(3, 3), torch.ones(3), target="pentium")


@on_x86
def test_a_lesser_processor_writes_the_same_file(tmp_path):
    layers = nn.Conv2d(16, 20, 3), nn.Flatten(2), nn.Linear(64, 48), nn.Linear(48, 9).bfloat16()
    module = Call(
        lambda m, x: m.last(m.first(x).bfloat16()), first=nn.Sequential(*layers[:3]), last=layers[3]
    )
    q.quantize_(module.first, RECIPES["int4"]())
    exported(module, torch.ones(1, 16, 10, 10)).save(tmp_path / "bundle")
    for name, level in ("here", ""), ("lesser", "x86-64-v2"):
        command = ["-m", "tarry", "compile", tmp_path / "bundle", "-o", tmp_path / name]
        run = run_python(
            *command, "--target", "x86-64-v4+amx", "x86-64-v3", "aarch64+i8mm", _TARRY_CPU=level
        )
        assert run.returncode == 0, run.stderr
    assert (tmp_path / "here").read_bytes() == (tmp_path / "lesser").read_bytes()


def test_weights_are_stored_once_and_are_mapped(tmp_path):
    module = Call(
        lambda m, x: m.b(m.a(m.a(x))) + m.zeros[0],
        a=nn.Linear(1024, 1024),
        b=nn.Linear(1024, 1024),
        zeros=torch.zeros(1 << 22),
    )
    model = compiled(tmp_path, module, torch.ones(2, 1024), dynamic=[{0: Dim("n", min=1)}])
    assert os.path.getsize(tmp_path / "model.tarry") < 2.1 * 4 * 1024**2
    for rows in 1, 2, 300:
        assert_agrees(model, module, torch.randn(rows, 1024))
    maps = Path("/proc/self/smaps").read_text()
    (resident,) = re.findall(
        rf"r--s .* {re.escape(str(tmp_path))}/model.tarry\n(?:.*\n)*?Rss: +(\d+)", maps
    )
    assert int(resident) >= 2 * 4 * 1024


def test_views_of_the_state_are_kept_and_their_gaps_are_not(tmp_path):
    table = torch.full((64, 64), 1234.5)
    table[:, 0], shared = torch.randn(64), torch.randn(10)
    module = Call(
        lambda m, x: m.head.add_(1).sum() + m.whole.sum() + x * m.column,
        column=table[:, 0],
        whole=shared,
        head=shared[:4],
    )
    model = compiled(tmp_path, module, torch.ones(64))
    for _ in range(2):
        assert_agrees(model, module, torch.randn(64))
    assert np.float32(1234.5).tobytes() not in (tmp_path / "model.tarry").read_bytes()


def test_inputs_and_outputs_are_row_major_whatever_the_example(tmp_path):
    module = Call(lambda m, x: {"image": m.conv(x), "same": [x, x.mT]}, conv=nn.Conv2d(4, 4, 3))
    x = torch.randn(2, 4, 6, 5).to(memory_format=torch.channels_last)
    model = compiled(tmp_path, module, x)
    assert [each.name for each in model.outputs] == ["image", "same.0", "same.1"]
    assert_agrees(model, module, x)


def test_threads_share_a_model(tmp_path):
    module, inputs, dynamic = bert()
    model = compiled(tmp_path, module.eval(), *inputs(2, 7), dynamic=dynamic)
    cases = [inputs(1 + i % 8, 1 + 7 * i % 48) for i in range(150)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda given: outputs_of(model.instance(), *given), cases))
    for given, result in zip(cases, results, strict=True):
        torch.testing.assert_close(result, outputs_of(model, *given), rtol=0, atol=0)


def test_python_runs_it_without_pytorch_and_after_a_fork(tmp_path):
    compiled(tmp_path, nn.Linear(512, 512), torch.ones(256, 512))
    script = """if True:
        import os, sys, numpy, tarry_runtime
        model, x = tarry_runtime.Model("model.tarry", threads=2), numpy.ones((256, 512), "f")
        first = model(input=x)[0]
        if os.fork() == 0:
            is_same = (model(x)[0] == first).all()
            del model
            os._exit(0 if is_same else 1)
        print(os.wait()[1], "torch" in sys.modules, "llvm" in open("/proc/self/maps").read())
    """
    run = run_python("-c", script, cwd=tmp_path, may_fork=False)
    assert run.stdout == "0 False False\n", run.stderr


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (
            x.sort(dim=1, stable=True),
            x.mT.half().topk(2)[0],
            x.double().sort(stable=True),
        ),
        lambda m, x: (
            x.int().sort(dim=2, descending=True, stable=True),
            x.flatten().repeat(30).sort()[0],
        ),
        lambda m, x: (x.mT.cumsum(1), x[..., :3].cumsum(2), x.bfloat16().cumsum(3)),
        lambda m, x: (F.max_pool2d(x, 7, 2, 3), F.max_pool2d(x, 2, 1, 1, 3, ceil_mode=True)),
        lambda m, x: (F.max_pool3d(x.half(), 3, 2, 1), F.max_pool2d(x[0].mT, 2)),
        lambda m, x: F.conv2d(
            x, x[0, :4, None, :3, :3].repeat(1, 3, 1, 1), x[0, :4, 0, 0], groups=2
        ),
        lambda m, x: F.conv_transpose2d(x, x[0, :, None, :2, :2], stride=2, groups=6),
        lambda m, x: torch.addmm(x[0, 0, :8].T, x[0, 1].T, x[0, 2, :, :8]),
        lambda m, x: (
            x.new_ones(()).expand(x.shape).cumsum(1),
            x.mT.flip(1).tril(),
            x[:, :0].sum(1),
        ),
    ],
)
def test_work_that_the_device_gives_to_aten_is_compiled(tmp_path, function):
    module = Call(function)
    model = compiled(
        tmp_path, module, torch.ones(2, 6, 9, 8), dynamic=[{0: Dim("n", min=1, max=5)}]
    )
    for batch in 1, 5:
        assert_agrees(model, module, torch.randint(-9, 9, (batch, 6, 9, 8)).float())
