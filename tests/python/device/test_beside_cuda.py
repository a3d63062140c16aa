"""Where CUDA is usable, with a mock of it. tests/gpu/card has the same on a real card."""

import textwrap

import pytest
from support import run_python

# The mock also sees that the check could not have started CUDA.
START = """
import io, os, pytest, torch
import torch.distributed as dist
torch.cuda.is_available = lambda: os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"
import tarry
is_installed = lambda: torch._C._get_privateuse1_backend_name() == "xla"
"""


def passes(script, **environment):
    run = run_python(
        "-W", "error::UserWarning", "-c", START + textwrap.dedent(script), **environment
    )
    assert run.returncode == 0, run.stderr


def test_the_import_leaves_the_accelerator_alone():
    passes(
        """
        import accelerate
        model = torch.nn.Linear(2, 2)
        torch.compile(model, backend="tarry")(torch.ones(2)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        tarry.sync()
        tarry.metrics.clear()
        torch.device("cuda", 0), torch.Generator("cpu")
        assert accelerate.PartialState().device.type != "xla" and not is_installed()
        """
    )


USES = [
    'assert torch.nn.Linear(2, 2).to("xla").weight.device == torch.device("xla:0")',
    'assert tarry.capture(lambda x: x.to("xla") + 1)(torch.ones(1)).item() == 2',
    'dist.init_process_group("xla", store=dist.HashStore(), rank=0, world_size=1)',
]
RARER_USES = [
    'assert torch.arange(3, device="xla:0").tolist() == [0, 1, 2]',
    'assert torch.tensor([1.0], device="xla").device == torch.device("xla:0")',
    'd = torch.device(type="xla", index=0); assert torch.ones(1).to(d).device == d',
    'assert torch.rand(2, generator=(g := torch.Generator("xla")), device=g.device).sum() > 0',
    "assert torch.xla.device_count() == 1",
    "assert torch.ones(1, device=tarry.device()).item() == 1",
    'torch.save(torch.ones(1), f := io.BytesIO()); f.seek(0); torch.load(f, "xla").item()',
]


@pytest.mark.patches("process_group_is_a_use")
@pytest.mark.parametrize(
    "use", [*USES, *(pytest.param(use, marks=pytest.mark.sweep) for use in RARER_USES)]
)
def test_asking_for_the_device_installs_it(use):
    passes(
        f"""
        torch.manual_seed(5)
        {use}
        assert is_installed() and torch.accelerator.current_accelerator().type == "xla"
        assert torch.xla.initial_seed() == 5
        x = torch.ones(2, device="xla", requires_grad=True)
        (x * x).sum().backward()
        assert x.grad.tolist() == [2, 2]
        """,
        GLOO_SOCKET_IFNAME="lo",
    )


@pytest.mark.patches("backward_on_cuda_says_why")
def test_a_setting_installs_it_at_once_and_backward_on_cuda_says_why():
    passes(
        """
        assert is_installed()
        class OnCuda(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl
            is_cuda = True
        with pytest.raises(RuntimeError, match="PyTorch has one accelerator"):
            torch.ones((), requires_grad=True).as_subclass(OnCuda).backward()

        weight = torch.ones(2).to("xla").requires_grad_()
        step = tarry.capture(lambda x: torch.autograd.grad((weight * x).sum(), weight)[0])
        assert all(step(torch.full((2,), 1.0 * i).to("xla"))[0].item() == i for i in range(4))
        assert tarry.metrics.counter_value("CaptureReplay")
        """,
        PJRT_DEVICE="CPU",
    )
