"""What test_stand_in.py runs on the stand-in, where launches and bytes are real and values are not.

counted.py NAME [ARGUMENT ...]
"""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import stand_in
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tarry

sys.path.append(str(Path(__file__).parents[3] / "examples"))
DRIVERS = ("launches", "uploaded_bytes", "downloaded_bytes", "nccl_calls", "cudnn_calls")
TARRYS = ("PjrtCompile", "PjrtExecute", "PjrtDonate", "PjrtCudnnRefusal")


@contextlib.contextmanager
def counts():
    def now():
        tarry.sync(wait=True)
        ours = {name: tarry.metrics.counter_value(name) or 0 for name in TARRYS}
        return ours | {name: stand_in.counter(name) for name in DRIVERS}

    before, during = now(), SimpleNamespace()
    yield during
    vars(during).update({name: value - before[name] for name, value in now().items()})


def on_device(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("xla", dtype)


def launches_of(function, *arguments):
    with counts() as counted:
        kept = function(*arguments)
    del kept
    return counted.launches


def kernels():
    def pointwise(x):
        return (((x + 1) * x - 2).sin() * x).relu() + x

    halves = torch.bfloat16, torch.float16
    assert [launches_of(pointwise, on_device(999, dtype=each)) for each in halves] == [1, 1]
    assert launches_of(torch.topk, on_device(128000, dtype=torch.float32), 50) <= 10

    causal, padding = {"is_causal": True}, {"attn_mask": torch.rand(2, 1, 1, 64).to("xla") > 0.5}
    for dtype, features, options, fused in [
        (torch.bfloat16, 64, causal, 2),
        (torch.float16, 64, padding, 2),
        (torch.bfloat16, 20, causal, 0),
    ]:
        q, k, v = (on_device(2, n, 64, features, dtype=dtype).requires_grad_() for n in (4, 2, 2))
        # Loading a program also calls each of its cuDNN kernels, so only the second run counts.
        for _ in range(2):
            q.grad = k.grad = v.grad = None
            with counts() as counted:
                F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options).sum().backward()
            assert counted.PjrtCudnnRefusal == 0
        assert (counted.cudnn_calls, counted.PjrtCompile) == (fused, 0), counted


def compiles():
    with counts() as counted:
        kept = on_device(3) + 1
    print(counted.PjrtCompile, kept.shape)


def train_one_rank(index, parallel):
    import train_gpus

    dist.init_process_group("xla")
    training = train_gpus.Training(parallel)
    for tokens in torch.randint(64, (4, 4, 32)):
        with counts() as counted:
            training.step(tokens)
    assert stand_in.counter("last_card") == index
    assert (counted.PjrtCompile, counted.PjrtExecute) == (0, 1), counted
    assert counted.PjrtDonate >= 3 * len([*training.model.parameters()]), counted
    assert counted.nccl_calls > 0, counted
    assert counted.uploaded_bytes + counted.downloaded_bytes < 10_000, counted


def train(parallel):
    tarry.launch(train_one_rank, (parallel,))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
