"""Programs that change or use Python's state around `tarry.capture`.

Each takes a device string and must return what it returns for "cpu". Two need PEFT.
"""

import random
import types

import torch
import torch.nn.functional as F
from stress_cases import _fill, _noise, _read
from torch import nn

import tarry


def _captured(fn, dev):
    return fn if dev == "cpu" else tarry.capture(fn)


def _mlp(dev, seed=0):
    return _fill(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), seed).to(dev)


def _batch(dev, i):
    return _noise(100 + i, 6, 4).to(dev), _noise(200 + i, 6, 2).to(dev)


def _weights(model):
    return [_read(p) for p in model.parameters()]


def _trainer(model, optimizer, dev):
    def step(x, y):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return _captured(step, dev)


_TABLE = None


class _UsesGlobal(nn.Module):
    def forward(self, x):
        return x * _TABLE


def _lora_mlp(dev):
    import peft

    lora = peft.LoraConfig(r=2, target_modules=["0", "2"])
    model = peft.get_peft_model(_mlp("cpu"), lora)
    model.add_adapter("other", lora)
    return _fill(model, 0).requires_grad_(False).eval().to(dev)


def _warmed(model, dev):
    """A call of the captured model that has been made often enough to be replayed."""
    forward, x = _captured(model, dev), _batch(dev, 0)[0]
    call = torch.no_grad()(lambda: _read(forward(x)))
    for _ in range(4):
        call()
    return call


def capture_gradient_penalty(dev):
    """A gradient penalty through a captured critic reaches its weights, or is refused."""

    def gradients(forward, model):
        for i in range(6):
            model.zero_grad()
            x = _batch(dev, i)[0].requires_grad_()
            out = forward(x)
            (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
            (out.mean() + 10 * slope.square().sum()).backward()
        return [_read(p.grad) for p in model.parameters()]

    model = _mlp(dev)
    try:
        return gradients(_captured(model, dev), model)
    except RuntimeError:
        return gradients(model, model)


def capture_warmup_set_inside_the_step(dev):
    """A learning rate that the step sets anew at every call, before optimizer.step(), is used."""
    model, count = _mlp(dev), [0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        count[0] += 1
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * count[0]
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    step = _captured(step, dev)
    for i in range(20):
        step(*_batch(dev, i))
    return optimizer.param_groups[0]["lr"], _weights(model)


def capture_peft_merge_adapter(dev):
    """After merge_adapter, a captured PEFT model applies the adapter once, not twice."""
    model = _lora_mlp(dev)
    call = _warmed(model, dev)
    model.merge_adapter()
    return call()


def capture_peft_disable_adapter(dev):
    """A frozen, captured PEFT model gives the base model's results under disable_adapter."""
    model = _lora_mlp(dev)
    call = _warmed(model, dev)
    with model.disable_adapter():
        return call()


def capture_accumulation_counter(dev):
    """A captured step that updates the weights at every fourth call goes on doing so."""
    model, count = _mlp(dev), [0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        F.mse_loss(model(x), y).backward()
        count[0] += 1
        if count[0] % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()

    step = _captured(step, dev)
    for i in range(16):
        step(*_batch(dev, i))
    return _weights(model)


def capture_loss_weight_annealed_by_epoch(dev):
    """A loss weight that is raised at each epoch takes effect in a captured step."""
    model, settings = _mlp(dev), types.SimpleNamespace(beta=0.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        out = model(x)
        loss = F.mse_loss(out, y) + settings.beta * out.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step = _captured(step, dev)
    for epoch in range(3):
        settings.beta = float(epoch)
        for i in range(5):
            loss = step(*_batch(dev, i))
    return _read(loss), _weights(model)


def capture_metric_counts(dev):
    """A captured evaluation step that adds to a running total and count gives the right mean."""
    model = _mlp(dev)
    meter = types.SimpleNamespace(total=torch.zeros((), device=dev), count=0)

    @torch.no_grad()
    def evaluate(x, y):
        meter.total += F.mse_loss(model(x), y, reduction="sum")
        meter.count += len(x)

    evaluate = _captured(evaluate, dev)
    for i in range(20):
        evaluate(*_batch(dev, i))
    return _read(meter.total / meter.count)


def capture_hook_records_activations(dev):
    """A forward hook that keeps an activation sees every call, with gradients on."""
    model, seen = _mlp(dev), {}
    model[1].register_forward_hook(lambda _, __, out: seen.update(hidden=out.detach()))
    forward = _captured(model, dev)
    for i in range(6):
        forward(_batch(dev, i)[0])
    return _read(seen["hidden"])


def capture_hook_on_an_intermediate(dev):
    """A hook that a forward pass puts on an activation, as Grad-CAM does, gets its gradient."""
    model, seen = _mlp(dev), {}

    def forward(x):
        hidden = model[1](model[0](x))
        hidden.register_hook(lambda grad: seen.update(grad=grad))
        return model[2](hidden).square()

    forward = _captured(forward, dev)
    for i in range(6):
        forward(_batch(dev, i)[0]).sum().backward()
    return _read(seen["grad"])


def capture_hook_records_inputs_no_grad(dev):
    """A pre-hook that collects a layer's inputs for calibration gets every batch."""
    model, seen = _mlp(dev), []
    model[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    forward = _captured(model, dev)
    with torch.no_grad():
        for i in range(6):
            forward(_batch(dev, i)[0])
    return len(seen)


def capture_aux_loss_backward(dev):
    """A loss term that a forward pass leaves on its module can be differentiated at every step."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = _mlp(dev)

        def forward(self, x):
            out = self.body(x)
            self.kl = out.square().mean()
            return out

    net = Net()
    forward = _captured(net, dev)
    for i in range(6):
        (forward(_batch(dev, i)[0]).sum() + net.kl).backward()
    return [_read(p.grad) for p in net.parameters()]


def capture_parameter_hook_added_later(dev):
    """A gradient hook that is put on a parameter later masks its updates in a captured step."""
    model = _mlp(dev)
    step = _trainer(model, torch.optim.SGD(model.parameters(), 0.1), dev)
    for i in range(5):
        step(*_batch(dev, i))
    model[0].weight.register_hook(torch.zeros_like)
    for i in range(5):
        step(*_batch(dev, i))
    return _weights(model)


def capture_step_hook_added_later(dev):
    """An optimizer's step hook that is added later runs in a captured step."""
    model = _mlp(dev)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = _trainer(model, optimizer, dev)
    for i in range(5):
        step(*_batch(dev, i))

    def clamp(*_):
        for p in model.parameters():
            p.data.clamp_(-0.1, 0.1)

    optimizer.register_step_post_hook(clamp)
    step(*_batch(dev, 5))
    return _weights(model)


def capture_random_instance(dev):
    """A captured function that tosses a coin with its own random.Random tosses at every call."""
    rng = random.Random(0)
    f = _captured(lambda x: x.flip(1) if rng.random() < 0.5 else x + 0, dev)
    return [_read(f(_batch(dev, 0)[0])) for _ in range(16)]


def capture_gradient_reversal_schedule(dev):
    """A factor that only a custom backward uses, and that changes at every call, is followed."""

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -ctx.factor * grad, None

    model, head, factor = _mlp(dev), _fill(nn.Linear(2, 1), 9).to(dev), [0.0]
    forward = _captured(lambda x: head(Reverse.apply(model(x), factor[0])), dev)
    for i in range(8):
        factor[0] = i / 8
        model.zero_grad()
        forward(_batch(dev, i)[0]).sum().backward()
    return _read(model[2].bias.grad)


def capture_adam_state_reset(dev):
    """Adam's count of steps, when replaced by a new zero as ReLoRA does, is used and advanced."""
    model = _mlp(dev)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    step = _trainer(model, optimizer, dev)
    for i in range(30):
        step(*_batch(dev, i))
    for state in optimizer.state.values():
        state["step"] = torch.tensor(0.0)
        state["exp_avg"].zero_()
        state["exp_avg_sq"].zero_()
    for i in range(5):
        step(*_batch(dev, i))
    return [float(s["step"]) for s in optimizer.state.values()], _weights(model)


def capture_custom_optimizer_counts_in_attribute(dev):
    """An optimizer that keeps its count in an attribute counts each captured step once."""

    class Warm(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})
            self.count = 0

        @torch.no_grad()
        def step(self, closure=None):
            self.count += 1
            for p in self.param_groups[0]["params"]:
                p.sub_(p.grad * (0.1 / self.count))
                if self.count % 5 == 0:
                    p.mul_(0.9)

    model = _mlp(dev)
    optimizer = Warm(model.parameters())
    step = _trainer(model, optimizer, dev)
    for i in range(20):
        step(*_batch(dev, i))
    return optimizer.count, _weights(model)


def capture_tensor_set_in_place_of_none(dev):
    """A module's attribute that was None and is then given a tensor is used by a captured model."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.steering = _mlp(dev), None

        def forward(self, x):
            return self.body(x) if self.steering is None else self.body(x) + self.steering

    net = Net()
    forward = _captured(net, dev)
    x, y = _batch(dev, 0)
    with torch.no_grad():
        for _ in range(4):
            forward(x)
        net.steering = y
        return _read(forward(x))


def capture_global_of_a_modules_forward(dev):
    """A tensor that a captured module's forward names as a global can be rebound."""
    global _TABLE
    tables = [_noise(i, 4).to(dev) for i in range(2)]
    forward = _captured(_UsesGlobal(), dev)
    x, _ = _batch(dev, 0)
    _TABLE = tables[0]
    for _ in range(4):
        forward(x)
    _TABLE = tables[1]
    return _read(forward(x))


def capture_sparse_embedding(dev):
    """A captured forward pass through a sparse embedding can be differentiated."""
    table = _fill(nn.Embedding(10, 4, sparse=True), 0).to(dev)
    forward = _captured(table, dev)
    for i in range(5):
        forward(torch.tensor([i, 1, 1]).to(dev)).square().sum().backward()
    return _read(table.weight.grad.to_dense())


def capture_patched_forward(dev):
    """Giving one layer another forward method, as wrapping libraries do, changes later results."""
    model = _mlp(dev)
    call, inner = _warmed(model, dev), model[2].forward
    model[2].forward = lambda h: inner(h) + 10
    return call()


def capture_table_in_a_private_dict(dev):
    """A module that keeps a table in a private dictionary uses the one that is there now."""

    class Net(nn.Module):
        def forward(self, x):
            return x + self._tables["now"]

    net, tables = Net(), [_noise(i, 4).to(dev) for i in range(2)]
    net._tables = {"now": tables[0]}
    call = _warmed(net, dev)
    net._tables["now"] = tables[1]
    return call()
