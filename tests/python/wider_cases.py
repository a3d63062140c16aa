"""Stress cases that reach beyond the device's ops: capture, export, threads, signals and processes.

Each takes a device string and must return what it returns for "cpu".
"""

import io
import math
import os
import pickle
import signal
import tempfile
import threading

import numpy as np
import torch
import torch.nn.functional as F
from stress_cases import _fill, _noise, _put, _raises, _ramp, _read
from torch import nn
from torch.utils.checkpoint import checkpoint as _checkpoint


def _compiled(fn, dev, **options):
    return torch.compile(fn, backend="tarry", **options) if dev == "xla" else fn


def _places(dev):
    """Where a compiled function's tensors live: the CPU, and then the device."""
    return "cpu", dev


def _exported(module, args, dev, **options):
    """The module after a trip through a saved bundle, or itself on the CPU."""
    if dev != "xla":
        return module
    import tarry

    with tempfile.TemporaryDirectory() as folder:
        tarry.export(torch.export.export(module, args, **options)).save(folder + "/bundle")
        return tarry.load(folder + "/bundle").module()


def masked_kernel_ignores_hidden_pixels(dev):
    """Where every product in a 3 x 3 window has a zero factor, the convolution is exactly zero."""
    weight = _noise(0, 32, 32, 3, 3)
    weight[:, :, 1, 1:] = weight[:, :, 2] = 0
    image = torch.zeros(1, 32, 16, 16)
    image[:, :, 9:] = _noise(1, 1, 32, 7, 16) * 100
    return F.conv2d(_put(image, dev), _put(weight, dev), padding=1)[:, :, :9]


def encoder_evaluates_with_a_padding_mask(dev):
    """nn.TransformerEncoder in eval mode, without gradients, takes a key padding mask."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    encoder = _fill(nn.TransformerEncoder(layer, 2), 0).to(dev).eval()
    padding = torch.arange(6) >= torch.tensor([[6], [4], [2]])
    with torch.no_grad():
        y = encoder(_put(_noise(1, 3, 6, 16), dev), src_key_padding_mask=_put(padding, dev))
    return _read(y)[~padding]


def flex_attention_with_a_block_mask(dev):
    """flex_attention with a score change and a block mask gives eager's result when compiled."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    out = []
    for place in _places(dev):
        q, k, v = (_put(_noise(seed, 1, 2, 32, 16), place) for seed in range(3))
        blocks = create_block_mask(lambda b, h, i, j: i - j >= 0, None, None, 32, 32, device=place)

        def attend(q, k, v, blocks=blocks):
            return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j) * 0.1, blocks) * 2

        out.append(_compiled(attend, dev)(q, k, v))
    return out


def compiled_checkpoint_replays_its_dropout(dev):
    """A checkpoint inside a compiled function uses one dropout mask for both passes."""

    def block(x):
        return _checkpoint(lambda t: F.dropout(t.exp(), 0.5), x, use_reentrant=False)

    out = []
    for place in _places(dev):
        x = _put(_noise(0, 256), place).requires_grad_()
        y = _compiled(block, dev)(x)
        y.sum().backward()
        out.append(torch.allclose(_read(y), _read(x.grad)))
    return out


def small_memory_budget_keeps_the_dropout_mask(dev):
    """With no budget for saved activations, the backward pass still has the forward's mask."""
    out = []
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        for place in _places(dev):
            x = torch.ones(64, device=place, requires_grad=True)
            y = _compiled(lambda t: F.dropout(t * t, 0.5), dev)(x)
            y.sum().backward()
            out.append(torch.equal(y * 2, x.grad))
    return out


def host_noise_follows_the_host_generator(dev):
    """Noise that a compiled function draws on the CPU repeats when the CPU's state is restored."""
    run = _compiled(lambda x: x + torch.randn(8).to(x.device), dev)
    x, state = torch.zeros(8, device=dev), torch.get_rng_state()
    first = _read(run(x))
    torch.set_rng_state(state)
    return torch.equal(first, _read(run(x)))


def quantization_range_search_takes_a_device_tensor(dev):
    """An op whose only kernel reads memory directly gets the tensor's values."""
    return torch.choose_qparams_optimized(_put(_noise(0, 32), dev) * 2, 32, 20, 0.16, 4)


def model_is_pickled_for_a_worker(dev):
    """A model can be pickled as multiprocessing does it for a spawned worker."""
    from multiprocessing.reduction import ForkingPickler

    model = pickle.loads(ForkingPickler.dumps(_fill(nn.Linear(3, 2), 0).to(dev)))
    return model(_put(_ramp(3), dev))


def data_parallel_with_one_device(dev):
    """nn.DataParallel around a model, with no GPU, runs the model."""
    return nn.DataParallel(_fill(nn.Linear(3, 2), 0)).to(dev)(_put(_ramp(4, 3), dev))


def traced_residual_block_keeps_its_convolution(dev):
    """A residual block traced without gradients convolves each new input."""

    class Block(nn.Conv1d):
        def forward(self, x):
            return x + super().forward(x).relu()

    block = _fill(Block(2, 2, 3, padding=1), 0).to(dev)
    with torch.no_grad():
        return torch.jit.trace(block, _put(_noise(1, 1, 2, 6), dev))(_put(_noise(2, 1, 2, 6), dev))


def sparse_embedding_gradient_trains(dev):
    """An embedding with sparse=True takes an SGD step."""
    table = _fill(nn.EmbeddingBag(9, 4, sparse=True), 0).to(dev)
    table(_put(torch.tensor([[1, 3, 3], [8, 0, 1]]), dev)).square().sum().backward()
    torch.optim.SGD(table.parameters(), 0.1).step()
    return table.weight


def weight_average_includes_batch_norm_buffers(dev):
    """AveragedModel with use_buffers averages a batch norm, whose counter is an integer."""
    model = _fill(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), 0).to(dev)
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for i in range(4):
        model(_put(_noise(i, 4, 3), dev))
        average.update_parameters(model)
    return average.module[1].running_mean


def full_precision_island_keeps_its_gradient(dev):
    """A compiled region with autocast turned off has float32 gradients, as it does in eager."""

    def island(x, w):
        with torch.autocast(x.device.type, enabled=False):
            return x @ w

    out = []
    for place in _places(dev):
        x, w = _put(_noise(0, 6, 8), place), _put(_noise(1, 8, 5), place).requires_grad_()
        with torch.autocast(place, torch.bfloat16):
            y = _compiled(island, dev)(x, w)
        y.square().sum().backward()
        out.append((y, w.grad))
    return out


def cond_branch_makes_a_constant_on_the_cpu(dev):
    """A branch of a compiled cond may make a tensor from a list, with CPU tensors."""

    def weigh(x):
        return torch.cond(x.sum() > 0, lambda t: t * torch.tensor([1.0, 2, 4]), lambda t: -t, (x,))

    return [_compiled(weigh, dev)(_ramp(3) * sign) for sign in (1, -1)]


def repeated_region_makes_a_constant(dev):
    """A block marked as a repeated region may make a tensor from a list."""

    @torch.compiler.nested_compile_region
    def block(t):
        return (t + t.new_tensor([3.0, 4.0, 5.0])).sin()

    return _compiled(lambda x: block(block(x)), dev)(_put(_ramp(3), dev))


def signal_handler_saves_in_the_middle_of_training(dev):
    """A signal handler can read the weights at any moment, and training goes on unharmed."""
    model = _fill(nn.Sequential(nn.Linear(8, 8), nn.Softplus(), nn.Linear(8, 1)), 0).to(dev)
    step, busy = torch.optim.SGD(model.parameters(), 0.01), []

    def save(*_):
        if not busy:
            busy.append(True)
            torch.save(model.state_dict(), io.BytesIO())
            busy.clear()

    previous = signal.signal(signal.SIGALRM, save)
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.02)
    try:
        for i in range(40):
            model(_put(_noise(i, 6, 8), dev)).square().mean().backward()
            step.step(), step.zero_grad()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return model[0].weight


def forked_worker_trains_on_the_cpu(dev):
    """After a backward pass on CPU tensors, a forked child can do one too."""
    w = torch.ones(3, requires_grad=True)
    w.sum().backward()
    if not (child := os.fork()):
        os._exit(_raises(lambda: torch.autograd.grad((w * w).sum(), w)[0]))
    assert os.waitpid(child, 0)[1] == 0, "the child's backward pass raised"


def two_tensors_over_one_array(dev):
    """A compiled update is right when its two arguments wrap the same NumPy array."""
    values = np.arange(200, dtype=np.float32)
    mirror = _compiled(lambda into, other: into.add_(other.flip(0) * 2), dev)
    return mirror(torch.from_numpy(values), torch.from_numpy(values))


def exported_buffers_that_share_memory(dev):
    """Buffers that are views of one cache still see each other's writes after export."""

    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("both", torch.zeros(2, 3))
            self.register_buffer("keys", self.both[0])

        def forward(self, x):
            self.keys.add_(x)
            return self.both.sum(0)

    run = _exported(Cache(), (_ramp(3),), dev)
    return [_read(run(_ramp(3) * i)) for i in (1, 2, 3)]


def saved_channels_last_model_runs(dev):
    """A channels-last model whose forward views its result runs after it is saved and loaded."""

    class Head(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).permute(0, 2, 3, 1).view(-1, 4)

    model, x = _fill(Head(3, 4, 3), 0).to(memory_format=torch.channels_last), _noise(1, 2, 3, 5, 5)
    return _exported(model, (x,), dev)(_put(x, dev))


def _right_or_refused(module, example, other, dev):
    run = _exported(module, (example,), dev, dynamic_shapes=({0: torch.export.Dim.AUTO},))
    try:
        return torch.equal(run(other), module(other))
    except (ValueError, RuntimeError, AssertionError):
        return True


def exported_branch_on_a_count_of_blocks(dev):
    """A size for which the model takes another branch is refused by its export, or is right."""

    class Net(nn.Module):
        def forward(self, x):
            return x.cumsum(0) if math.ceil(x.shape[0] / 4) > 1 else -x

    return _right_or_refused(Net(), _ramp(6), _ramp(3), dev)


def grouped_transposed_convolution_with_a_tall_kernel(dev):
    """A grouped transposed convolution is right with a channels-last kernel of width 1."""
    layer = _fill(nn.ConvTranspose2d(8, 48, (5, 1), groups=8), 0)
    layer.to(dev, memory_format=torch.channels_last)
    return layer(_put(_noise(1, 4, 8, 10, 19), dev))


def op_keeps_the_default_dtype_of_its_own_line(dev):
    """A change of the default dtype does not reach ops that were called before it."""
    third = _put(torch.tensor([100001, 257]), dev) / 3
    torch.set_default_dtype(torch.bfloat16)
    try:
        return _read(third)
    finally:
        torch.set_default_dtype(torch.float32)


def causal_attention_with_a_transposed_mask(dev):
    """A column-major mask is taken together with is_causal, as on the CPU."""
    q, mask = _put(_noise(0, 1, 2, 4, 8), dev), _put(_noise(1, 4, 4), dev).t()
    return F.scaled_dot_product_attention(q, q, q, mask, is_causal=True)


def narrow_bfloat16_products_in_every_layout(dev):
    """Two bfloat16 rows times a batch of one matrix work whatever the strides, on any backend."""
    w, x = (_noise(0, 5, 33) * 2).round().bfloat16(), (_noise(1, 1, 436, 33) * 2).round().bfloat16()
    return [
        _read(_put(a, dev)[:2] @ _put(b, dev).mT)
        for a in (w, w.t().contiguous().t())
        for b in (x, x.mT.contiguous().mT)
    ]


def failure_in_one_thread_spares_another(dev):
    """One thread's bad index neither drops another thread's update nor raises there."""
    table, recorded, go = _put(_ramp(3, 2), dev), threading.Event(), threading.Event()
    caught = []

    def bad_request():
        try:
            rows = F.embedding(_put(torch.tensor([9]), dev) * 11, table)
            recorded.set(), go.wait(10)
            rows.cpu()
        except IndexError:
            caught.append(True)
        recorded.set()

    other = threading.Thread(target=bad_request)
    other.start(), recorded.wait(10)
    image = _put(torch.full((3,), 255.0), dev)
    image /= 255
    go.set(), other.join()
    return image, caught


def result_of_a_failed_op_is_never_a_number(dev):
    """A sum that was to receive a failed lookup does not read as zeros after the error."""
    table, total = _put(_ramp(3, 2), dev), None
    try:
        rows = F.embedding(_put(torch.tensor([9]), dev) * 11, table)
        total = torch.zeros(1, 2, device=dev)
        total += rows
        rows.cpu()
    except IndexError:
        return total is None or _raises(lambda: total)


def bad_token_from_the_host_raises_at_its_own_line(dev):
    """Indices that are already data are checked when the op is called."""
    table, ids = _put(_ramp(4, 2), dev) * 2, _put(torch.tensor([1, 7]), dev)
    try:
        F.embedding(ids, table)
    except IndexError:
        return True
    return False


def default_process_group_takes_host_tensors(dev):
    """init_process_group() with no backend serves the CPU as well as the device."""
    import torch.distributed as dist

    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        values = [_ramp(3), _put(_ramp(3), dev)]
        for value in values:
            dist.all_reduce(value)
        return [_read(value) for value in values]
    finally:
        dist.destroy_process_group()


def patched_calls_keep_their_signatures(dev):
    """An unhashable optimizer steps, and to_dlpack takes its argument by name."""

    class Comparable(torch.optim.SGD):
        def __eq__(self, other):
            return self is other

    w = nn.Parameter(_put(_ramp(2), dev))
    w.sum().backward()
    Comparable([w], lr=1).step()
    return w, torch.from_dlpack(torch.utils.dlpack.to_dlpack(data=_ramp(2)))
