"""Run by test_package.py, in a process that has not imported `tarry`."""

import ctypes
import os
import sys
import threading
from pathlib import Path

import torch
from torch import nn
from torch._dynamo.variables.builder import VariableBuilder
from torch.optim import optimizer


def cpu_allocator():
    c10 = ctypes.CDLL(str(Path(torch.__path__[0], "lib", "libc10.so")))
    c10._ZN3c1015GetCPUAllocatorEv.restype = ctypes.c_void_p
    return c10._ZN3c1015GetCPUAllocatorEv()


def a_forked_child_runs_backward():
    """It cannot once autograd has started a thread for a device."""
    torch.ones(1, requires_grad=True).sum().backward()
    if not (child := os.fork()):
        try:
            torch.ones(1, requires_grad=True).sum().backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def state():
    aten = torch.ops.aten
    return {
        "accelerator": torch.accelerator.current_accelerator(),
        "name": torch._C._get_privateuse1_backend_name(),
        "module": hasattr(torch, "xla") or hasattr(torch, "privateuseone"),
        "hooks": [*optimizer._global_optimizer_pre_hooks, *optimizer._global_optimizer_post_hooks],
        "autograd's threads": torch.autograd.is_multithreading_enabled(),
        "allocator": cpu_allocator(),
        "backends": [*torch.distributed.Backend.backend_list],
        "finders": [each for each in sys.meta_path if "tarry" in type(each).__module__],
        "patches": (
            torch.to_dlpack,
            torch.Tensor.__deepcopy__.__code__,
            sys.modules["torch.optim.adam"]._multi_tensor_adam,
            nn.TransformerEncoder.forward,
            VariableBuilder.wrap_module,
            dict(aten.lstm.input.py_kernels),
            dict(aten.upsample_nearest1d.vec.py_kernels),
        ),
        "imported": "tarry" in sys.modules,
    }


@torch.library.custom_op("engine_alone::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


class Net(nn.Module):
    """With a recurrent layer, a factory, a custom op, a decomposition and ATen's own kernels."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x, wide):
        y = self.lstm(x)[0] + torch.arange(4) + doubled(x)
        return y.logaddexp(x).sum(), wide.sort().values.kthvalue(2).values, wide.sort().values


def check(compiled, net):
    inputs = torch.randn(3, 2, 4), torch.randn(2, 20_000)
    results = []
    for each in (compiled, net):
        outputs = each(*inputs)
        results.append((outputs, torch.autograd.grad(outputs[0], [*net.parameters()])))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    return results


def main():
    before = state()

    from _tarry import engine
    from _tarry.native import C

    starters = [threading.Thread(target=engine.start) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, starters)]
    net = Net()
    compiled = torch.compile(net, backend="tarry", fullgraph=True)
    # Results that are still alive must not keep our allocator in place.
    kept = [check(compiled, net) for _ in range(2)]
    assert C.counters()["KernelCompile"]
    after = state()
    assert after == before, [name for name in before if before[name] != after[name]]
    assert kept and a_forked_child_runs_backward()

    import tarry

    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, net)
    assert torch.accelerator.device_count() == 2
    assert (torch.ones(3, device=tarry.device(1)) * 2).sum().item() == 6
    print("done")


if __name__ == "__main__":
    main()
