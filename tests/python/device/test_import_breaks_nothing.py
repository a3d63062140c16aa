"""What ran before `import tarry` runs after it, on the CPU and when it is moved to the device."""

import contextlib
import copy
import multiprocessing
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import assert_same, executions, run_python
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

from _tarry.torch_internals import accelerator

X = torch.randn(4, 3)
both_devices = pytest.mark.parametrize("device", ["cpu", "xla"])


def normed():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


@pytest.mark.patches("data_parallel_only_wraps")
@both_devices
@pytest.mark.parametrize("options", [{}, {"device_ids": [0]}])
def test_data_parallel_calls_the_model_where_it_is(device, options):
    net = normed()
    wrapped = nn.DataParallel(copy.deepcopy(net).to(device), **options)
    for each, x in ((net, X), (wrapped, X.to(device))):
        each(x).exp().sum().backward()
    assert {p.device.type for p in wrapped.parameters()} == {device}
    assert_same(wrapped.module[1].weight.grad, net[1].weight.grad)


@both_devices
def test_optimizers_need_no_hash_and_are_told_apart_when_equal(device):
    class AllEqual(torch.optim.SGD):
        def __eq__(self, other):
            return True

    weights = [torch.ones(2).to(device).requires_grad_() for _ in range(2)]
    optimizers = [AllEqual([weight], lr=1) for weight in weights]
    for weight, optimizer in zip(weights, optimizers, strict=True):
        weight.sum().backward()
        optimizer.step()
    assert_same(weights, [torch.zeros(2)] * 2)


def test_an_optimizer_of_host_tensors_is_left_as_it_is():
    optimizer = torch.optim.SGD([X.clone().requires_grad_()])
    optimizer.step()
    assert b"tarry" not in pickle.dumps(vars(optimizer))


@pytest.mark.patches("tensor_betas")
@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adamax", "NAdam", "RAdam"])
def test_optimizers_take_tensors_for_betas(name):
    def program(device):
        weight = X.clone().to(device).requires_grad_()
        betas = torch.tensor(0.8), torch.tensor(0.9)
        optimizer = getattr(torch.optim, name)([weight], 0.1, betas)
        weight.square().sum().backward()
        optimizer.step()
        return weight

    assert_same(program("xla"), program("cpu"))


@pytest.mark.patches("loader_pins_what_it_can")
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_loader_that_pins_takes_any_batch():
    quantized = torch.quantize_per_tensor(X, 0.1, 0, torch.qint8)
    batch = [X, X[:1].expand(4, 3), quantized, X.to("xla")]
    (got,) = torch.utils.data.DataLoader([batch], batch_size=None, pin_memory=True)
    assert got[0].is_pinned()
    assert all(torch.equal(a, b) for a, b in zip(got, batch, strict=True))


@pytest.mark.patches("averaging_as_on_cpu")
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.5)},
    ],
    ids=["swa", "ema", "ema_of_each"],
)
def test_weight_averaging(use_buffers, options):
    def program(net, device):
        average = swa_utils.AveragedModel(net, use_buffers=use_buffers, **options)
        for step in range(4):
            net(X.to(device) * step)
            net[0].weight.data += 1
            average.update_parameters(net)
        averaged = copy.deepcopy(average.state_dict())
        swa_utils.update_bn([X], average, device)
        return averaged, average.state_dict()

    net = normed()
    assert_same(
        program(copy.deepcopy(net).to("xla"), "xla"), program(net, "cpu"), atol=1e-5, rtol=1e-4
    )


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, **options).eval()


TOKENS = torch.randn(3, 4, 8)
PADDING = torch.arange(4) >= torch.tensor([[4], [1], [2]])


@pytest.mark.patches("encoder_keeps_padding")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "options,padding,grad",
    [
        ({}, PADDING, False),
        ({"norm": nn.Linear(8, 8)}, PADDING, False),
        ({"mask_check": False}, torch.zeros(3, 4).masked_fill(PADDING, -torch.inf), False),
        ({}, PADDING.flip(1), False),
        ({}, PADDING | torch.tensor([[False], [True], [False]]), False),
        ({"enable_nested_tensor": False}, PADDING, False),
        ({}, PADDING, True),
    ],
)
def test_an_encoder_in_inference_takes_a_padding_mask(options, padding, grad):
    net = encoder(**options)
    with torch.set_grad_enabled(grad):
        got = copy.deepcopy(net).to("xla")(TOKENS.to("xla"), None, padding.to("xla"))
        assert_same(got, net(TOKENS, src_key_padding_mask=padding), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:The PyTorch API of nested")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release has no TorchScript")
def test_a_patched_module_is_still_scripted_and_compiled():
    net = encoder()
    want = net(TOKENS, src_key_padding_mask=PADDING)
    for other in (torch.jit.script(net), torch.compile(net, backend="eager", fullgraph=True)):
        assert_same(other(TOKENS, src_key_padding_mask=PADDING), want)


@pytest.mark.patches("masks_stay_where_they_were")
@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="stock PyTorch then makes them on CUDA")
def test_attention_masks_are_made_on_the_cpu_unless_a_device_is_named():
    def causal(batch, head, query, key):
        return query >= key

    assert create_block_mask(causal, None, None, 4, 4).kv_indices.is_cpu
    assert create_mask(causal, None, None, 4, 4).is_cpu
    assert create_mask(causal, None, None, 4, 4, device="xla").device.type == "xla"


def test_tools_that_look_for_an_accelerator_run_on_the_cpu(tmp_path):
    import torch.distributed.checkpoint as distributed_checkpoint

    net, x = nn.Sequential(normed(), nn.Dropout()), X.clone().requires_grad_()
    gradients = []
    for forward in (net, lambda x: checkpoint(net, x, use_reentrant=False)):
        with torch.random.fork_rng(), torch.profiler.profile() as profile:
            gradients.append(torch.autograd.grad(forward(x).exp().sum(), x))
        assert "aten::addmm" in profile.key_averages().table()
    assert_same(*gradients)

    other = nn.Sequential(normed()).state_dict()
    with pytest.warns(UserWarning, match="single process"):
        distributed_checkpoint.save(net.state_dict(), checkpoint_id=tmp_path)
        distributed_checkpoint.load(other, checkpoint_id=tmp_path)
    assert_same(other, net.state_dict())
    assert executions() == 0


@pytest.mark.patches("checkpoints_always_save_the_generator")
@pytest.mark.parametrize("passed", ["by position", "by keyword", "by closure"])
def test_a_checkpoint_is_recomputed_with_the_same_mask(passed):
    ones = torch.ones(64, device="xla", requires_grad=True)
    args, kwargs = [ones] * (passed == "by position"), {"x": ones} if passed == "by keyword" else {}
    y = checkpoint(lambda x=ones: nn.functional.dropout(x), *args, use_reentrant=False, **kwargs)
    y.sum().backward()
    assert_same(ones.grad, y.cpu())


@pytest.mark.patches("checkpoints_default_to_the_device")
def test_asking_before_the_import_does_not_settle_the_device():
    script = """
import torch
from torch.utils.checkpoint import DefaultDeviceType
DefaultDeviceType.get_device_type(), torch.get_device_module()
import tarry
print(DefaultDeviceType.get_device_type(), torch.get_device_module() is torch.xla)
"""
    assert run_python("-c", script).stdout == "xla True\n"


@pytest.mark.patches("forking_includes_the_device")
def test_forking_the_generators_includes_the_devices():
    with torch.random.fork_rng():
        inside = torch.rand(8, device="xla")
    assert_same(torch.rand(8, device="xla"), inside.cpu())

    @contextlib.contextmanager
    def as_in_older_releases(devices=None, enabled=True, device_type="cuda"):
        yield device_type

    accelerator.forking_includes_the_device._change(as_in_older_releases)
    with as_in_older_releases() as device_type:
        assert device_type == "xla"


def test_a_model_is_pickled_for_a_worker_with_its_ties():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to("xla")
    net[1].weight = net[0].weight
    others = X.to("xla").bfloat16()[1:].t(), torch.empty(0, device="xla")
    again, others_again = pickle.loads(ForkingPickler.dumps((net, others)))
    assert again[1].weight is again[0].weight and again[0].weight.requires_grad
    assert_same(again(X.to("xla")), net(X.to("xla")).cpu())
    assert_same(others_again, [each.cpu() for each in others])
    assert others_again[0].stride() == others[0].stride()


def test_host_tensors_are_still_shared_with_workers():
    x = torch.zeros(3)
    pickle.loads(ForkingPickler.dumps(x)).add_(1)
    assert x.tolist() == [1, 1, 1]


def test_a_spawned_worker_needs_no_import_and_may_exit_first():
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    names = {"net": (net := nn.Linear(3, 2).to("xla")), "x": X.to("xla") * 2, "results": results}
    worker = context.Process(target=exec, args=("results.put(net(x).detach())", names))
    worker.start()
    worker.join(120)
    assert worker.exitcode == 0
    y = results.get()
    assert y.device.type == "xla"
    assert_same(y, net(names["x"]).cpu())


def total(x):
    return x.sum().item(), x.device.type


@pytest.mark.filterwarnings("ignore:A tensor from another process", "ignore:.*fork")
def test_a_forked_pool_which_cannot_use_the_device_gets_host_tensors():
    x = torch.ones(3, device="xla") * 2
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(total, [x]).get(60) == (6, "cpu")


@pytest.mark.patches("sharing_raises")
def test_sharing_memory_is_refused():
    layer = nn.Linear(3, 2).to("xla")
    for share in (layer.share_memory, layer.bias.share_memory_):
        with pytest.raises(RuntimeError, match="cannot be shared between processes"):
            share()
    with warnings.catch_warnings(action="error"):
        assert nn.Linear(3, 2).share_memory().weight.is_shared()
