"""A failure costs the user nothing that eager would have kept."""

import _thread
import contextlib
import copy
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils.memory import should_reduce_batch_size
from support import ON_XLA, assert_same
from torch import nn

import tarry

pytestmark = [pytest.mark.every_backend, pytest.mark.asynchronous]

OPTIMIZERS = {
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "fused": lambda p: torch.optim.AdamW(p, 0.1, fused=True),
}


def train(net, optimizer, device, batches, zero_first, late):
    errors = []
    for batch in batches:
        try:
            if zero_first:
                optimizer.zero_grad()
            # Computed indices are checked only when the program runs.
            tokens, labels = (x.to(device) + 0 if late else x.to(device) for x in batch)
            F.cross_entropy(net(tokens), labels).backward()
            optimizer.step()
            if device == "xla":
                tarry.sync(wait=True)
            optimizer.zero_grad()
        except IndexError as error:
            errors.append(str(error))
    return errors


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("bad_step", [0, 3])
@pytest.mark.parametrize("bad", [0, 1], ids=["token", "label"])
@pytest.mark.parametrize("zero_first,late", [(False, True), (True, True), (True, False)])
def test_a_bad_batch_leaves_eagers_state(name, bad_step, bad, zero_first, late, jit):
    start = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    batches = [[torch.randint(9, (5,)), torch.randint(3, (5,))] for _ in range(6)]
    batches[bad_step][bad][2] = 77
    outcomes = []
    for device in ("cpu", "xla"):
        net = copy.deepcopy(start).to(device)
        optimizer = OPTIMIZERS[name](net.parameters())
        (error,) = train(net, optimizer, device, batches, zero_first, late)
        outcomes.append((error, [net.state_dict(), optimizer.state_dict()["state"]]))
    (eagers, want), (ours, got) = outcomes
    assert ours.startswith(eagers) and "test_recovery.py:" in ours
    assert_same(got, want, rtol=1e-3, atol=1e-4)


class Counting(torch.optim.Optimizer):
    """Keeps Python's own numbers, as many optimizers from other libraries do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                state.setdefault("sum", torch.zeros_like(p)).add_(p.grad)
                p.sub_(state["sum"], alpha=group["lr"] / (state["step"] + group["steps"]))


STOCK = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and kind is not torch.optim.Optimizer
}
EVERY_OPTIMIZER = {
    **STOCK,
    "Adam, one by one": lambda p: torch.optim.Adam(p, 0.1, foreach=False),
    "LBFGS": lambda p: torch.optim.LBFGS(p, 0.1, max_iter=2),
    "Counting": Counting,
}


def train_without_reading(make, device, bad_steps, wrap=lambda step: step, syncs=False):
    torch.manual_seed(0)
    is_sparse = make is torch.optim.SparseAdam
    net = nn.Sequential(nn.Embedding(9, 4, sparse=is_sparse), nn.Tanh()).to(device)
    optimizer, errors = make(net.parameters()), []
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def loss_of(tokens, labels):
        optimizer.zero_grad()
        (loss := F.cross_entropy(net(tokens), labels - 1)).backward()
        return loss

    def step(*batch):
        if isinstance(optimizer, torch.optim.LBFGS):
            return optimizer.step(lambda: loss_of(*batch))
        F.cross_entropy(net(batch[0]), batch[1] - 1).backward()
        return optimizer.step()

    step = wrap(step) if device == "xla" else step
    for i in range(7):
        batch = torch.arange(3) + i, torch.full((3,), 9 if i in bad_steps else 1 + i % 4)
        try:
            step(*(each.to(device) for each in batch))
            if syncs and device == "xla":
                tarry.sync()
            optimizer.zero_grad()
            schedule.step()
        except IndexError:
            errors.append(i)
    counts = [group.get("steps", 0) for group in optimizer.param_groups]
    steps = [state.get("step", 0) for state in optimizer.state.values()]
    return errors, counts, steps, list(net.parameters())


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
@pytest.mark.parametrize("bad_steps", [(0, 6), (2, 3)], ids=str)
@pytest.mark.parametrize("syncs", [False, True])
def test_every_optimizer_goes_on_as_in_eager(name, bad_steps, syncs):
    got, want = (
        train_without_reading(EVERY_OPTIMIZER[name], device, bad_steps, syncs=syncs)
        for device in ("xla", "cpu")
    )
    assert want[0] == list(bad_steps)
    assert_same(got, want, rtol=1e-3, atol=1e-3 if name != "Muon" else 1e-2)


@pytest.mark.parametrize("wrap", [tarry.capture, tarry.compile])
def test_a_wrapped_step_goes_on_as_in_eager(wrap):
    got, want = (
        train_without_reading(torch.optim.AdamW, device, (4, 6), wrap) for device in ("xla", "cpu")
    )
    assert_same(got, want)


@pytest.mark.parametrize("wrap", [tarry.capture, tarry.compile])
def test_python_after_a_wrapped_steps_update_does_not_run_for_a_bad_batch(wrap):
    w = torch.ones(3).to("xla").requires_grad_()
    optimizer = torch.optim.SGD([w], 1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @wrap
    def step(i):
        optimizer.zero_grad()
        w[i + 1].sum().backward()
        optimizer.step()
        schedule.step()

    for i in (0, 7, 0, 7, 0):
        with pytest.raises(IndexError) if i else contextlib.nullcontext():
            step(torch.tensor([i]).to("xla"))
    assert w.tolist() == [1, -0.75, 1]


@pytest.mark.parametrize("bad", range(4))
def test_a_captured_step_that_caught_an_error_is_not_replayed_so(bad):
    w = torch.ones(3).to("xla").requires_grad_()
    optimizer = torch.optim.SGD([w], 1.0)

    @tarry.capture
    def succeeds(i):
        optimizer.zero_grad()
        try:
            w[i + 1].sum().backward()
            optimizer.step()
        except IndexError:
            return False
        return True

    outcomes = [succeeds(torch.tensor([7 * (i == bad)]).to("xla")) for i in range(7)]
    assert outcomes == [i != bad for i in range(7)] and w.tolist() == [1, -5, 1]


def test_a_captured_call_that_caught_a_lost_tensors_error_is_not_replayed_so():
    x = torch.ones(3).to("xla")
    with pytest.raises(IndexError):
        lost = x[torch.tensor([7]).to("xla") + 1]
        tarry.sync(wait=True)

    @tarry.capture
    def double(y):
        try:
            return y * 2
        except RuntimeError:
            return None

    assert [double(lost) for _ in range(4)] == [None] * 4
    lost.fill_(3)
    assert double(lost).tolist() == [6]


@pytest.mark.patches("scalers_forget_lost_state", "scalers_end_a_failed_step")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("between", ["nothing", "unscale", "read"])
@pytest.mark.parametrize("bad_steps", [(0, 1), (2,)], ids=str)
def test_a_scaler_goes_on_as_in_eager(fused, between, bad_steps):
    def train(device):
        w, errors = torch.ones(3).to(device).requires_grad_(), []
        optimizer = torch.optim.AdamW([w], 0.1, eps=1.0, fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=8.0, growth_interval=2)
        for i in range(6):
            index = torch.tensor([7 * (i in bad_steps)]).to(device) + 1
            try:
                optimizer.zero_grad()
                scaler.scale(w[index].square().sum()).backward()
                if between != "nothing":
                    scaler.unscale_(optimizer)
                assert between != "read" or w.grad.norm() < 3
                scaler.step(optimizer)
                scaler.update()
            except IndexError:
                errors.append(i)
        return errors, w, float(optimizer.state[w]["step"]), scaler.get_scale()

    assert_same(train("xla"), train("cpu"))


@pytest.mark.parametrize("wrap", [tarry.capture, tarry.compile])
def test_an_update_that_came_before_the_error_is_counted(wrap):
    w = torch.ones(3).to("xla").requires_grad_()
    optimizer = torch.optim.Adam([w])

    @wrap
    def step(i):
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()
        return w.detach()[i + 1]

    for _ in range(5):
        step(torch.tensor([0]).to("xla"))
    with pytest.raises(IndexError):
        step(torch.tensor([7]).to("xla"))
    assert optimizer.state[w]["step"] == 6
    assert_same(w, torch.full((3,), 0.994))


def test_a_failed_compiled_call_keeps_what_was_pending_and_raises_by_itself():
    pick, table = torch.compile(lambda x, i: x[i + 1], backend="tarry"), torch.arange(4.0).to("xla")
    total, picked = torch.zeros(()).to("xla"), []
    for i in (0, 7, 1, 7, 7, 2):
        total += 1
        with contextlib.suppress(IndexError):
            picked.append(pick(table, torch.tensor([i]).to("xla")))
    assert total == 6 and torch.cat(picked).tolist() == [1, 2, 3]


def test_an_optimizer_whose_first_step_failed_has_no_state(jit):
    net = nn.Embedding(3, 2).to("xla")
    optimizer = torch.optim.Adam(net.parameters())
    with pytest.raises(IndexError):
        net(torch.tensor([7]).to("xla") + 0).sum().backward()
        optimizer.step()
        tarry.sync(wait=True)
    assert optimizer.state_dict()["state"] == {}


def test_running_out_of_memory_leaves_the_device_usable(jit):
    x = torch.ones(3).to("xla")
    with pytest.raises(torch.OutOfMemoryError, match="out of memory") as caught:
        huge = torch.arange(2**44, device="xla") * x[0]
        tarry.sync(wait=True)
    assert should_reduce_batch_size(caught.value)
    # Lightning's finder looks for these words.
    assert "DefaultCPUAllocator: can't allocate memory" in caught.value.args[0]
    with pytest.raises(RuntimeError, match="has no value"):
        huge[0].item()
    assert (x + 1).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "use",
    [torch.Tensor.nonzero, lambda x: x.cummax(0)[0][0].item(), lambda x: x.add_(1)[0].item()],
    ids=["at once", "probed", "lowered"],
)
def test_each_way_of_running_an_op_reports_a_lack_of_memory(use, jit):
    with pytest.raises(torch.OutOfMemoryError):
        use(torch.empty(2**46, device="xla"))


@pytest.mark.skipif(ON_XLA, reason="a plugin that fails keeps the weights that it was donated")
def test_a_step_that_runs_out_of_memory_is_not_counted(jit):
    w = torch.ones(3).to("xla").requires_grad_()
    optimizer, errors = torch.optim.Adam([w]), 0
    for size in (2, 2**44, 2, 2, 2):
        try:
            (w.sum() * torch.ones(size, device="xla").cumsum(0)[-1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        except torch.OutOfMemoryError:
            errors += 1
    assert errors == 1 and optimizer.state[w]["step"] == 4
    assert_same(w, torch.full((3,), 0.996))


@pytest.mark.skipif(ON_XLA, reason="a plugin that fails keeps the weights that it was donated")
@pytest.mark.parametrize("wrap", [tarry.capture, tarry.compile, torch.compile])
def test_wrapped_steps_after_one_that_ran_out_of_memory_are_counted(wrap):
    w = torch.ones(3).to("xla").requires_grad_()
    optimizer, errors = torch.optim.Adam([w]), 0

    def step(size=2):
        optimizer.zero_grad()
        (w.sum() * torch.ones(size, device="xla").cumsum(0)[-1]).backward()
        optimizer.step()

    wrapped = wrap(step, backend="tarry") if wrap is torch.compile else wrap(step)
    for call in [*[wrapped] * 5, lambda: step(2**44), *[wrapped] * 3, torch.xla.synchronize]:
        try:
            call()
        except torch.OutOfMemoryError:
            errors += 1
    assert errors == 1 and optimizer.state[w]["step"] == 8
    assert_same(w, torch.full((3,), 0.992))


def test_ctrl_c_leaves_the_device_usable(jit, empty_caches, interruptible):
    x, steps = torch.zeros(64, 64).to("xla"), 0
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        while steps < 20_000:
            steps += 1
            x += torch.eye(64 + steps % 50, device="xla").roll(1, 0).sum(0)[:64].sin().ceil()
            tarry.sync()
    assert x.unique().item() in (steps - 1, steps)


def test_a_forked_child_is_refused_the_device():
    x = torch.ones(3).to("xla") + 1
    tarry.sync()
    if (child := os.fork()) == 0:
        try:
            x.sum().item()
        except RuntimeError as error:
            os._exit(7 if "spawn" in str(error) else 1)
        os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
