import inspect
import multiprocessing

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, executions
from torch import nn

import tarry

pytestmark = pytest.mark.every_backend

MISTAKES = {
    "broadcast": lambda x: x + x.t(),
    "in_place_broadcast": lambda x: x[0].add_(x),
    "in_place_cast": lambda x: x.long().add_(0.5),
    "matmul_shapes": lambda x: x @ x,
    "matmul_dtypes": lambda x: x @ x.t().double(),
    "dimension": lambda x: x.sum(2),
    "repeated_dimension": lambda x: x.sum((0, 0)),
    "cat": lambda x: torch.cat([x, x.t()]),
    "view": lambda x: x.view(7),
    "integer_mean": lambda x: x.long().mean(),
    "integer_softmax": lambda x: x.long().softmax(0),
    "float_bits": lambda x: x & x,
    "bool_subtraction": lambda x: (x > 0) - (x > 1),
    "float_index": lambda x: x.index_select(0, x[0]),
    "layer_norm": lambda x: F.layer_norm(x, (5,)),
    "convolution": lambda x: F.conv1d(x[None], x[:, :, None]),
    "labels": lambda x: F.cross_entropy(x, x[0].long()),
    "overflow": lambda x: x.to(torch.int8).fill_(300),
    "integer_modulo_zero": lambda x: x.long() % 0,
    "expanded_write": lambda x: x[:1].expand(3, 4).add_(1),
    "partial_overlap": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "empty_max": lambda x: x[:0].max(),
    "unlowered": lambda x: x.topk(9),
    "probability": lambda x: x.bernoulli_(1.5),
    "too_many_dimensions": lambda x: x.view([12] + [1] * 70).amax(0),
}

BAD_INDICES = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put_((i,), x[0].clone()),
    "index_add": lambda x, i: x.index_add_(0, i, x[:2].clone()),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter_(1, i[None], 1.0),
    "label": lambda x, i: F.cross_entropy(x[:2], i),
    "unlowered": lambda x, i: x.take(i),
    "strided_embedding": lambda x, i: F.embedding(i.expand(2, 2), x),
    "second_dimension": lambda x, i: x[:, i],
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "scatter_reduce": lambda x, i: x[0].scatter_reduce(0, i, x[1], "amax"),
    "bag": lambda x, i: F.embedding_bag(i[None], x),
    "sequence_label": lambda x, i: F.cross_entropy(x[None, :, :2], i[None]),
    "margin": lambda x, i: F.multi_margin_loss(x[:2], i),
}


def computed(indices):
    """Pending indices, which cannot be checked when an op is called."""
    return torch.as_tensor(indices).to("xla") + 0


def eagers_error(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.type


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_eagers_exception_at_once(name, jit):
    x = torch.randn(3, 4)
    pending = x.to("xla") + 1
    with pytest.raises(Exception) as caught:
        MISTAKES[name](x.to("xla"))
    assert caught.type is eagers_error(MISTAKES[name], x.clone())
    assert_same(pending, x + 1)


def test_a_number_is_checked_on_every_call():
    x = torch.ones(3, dtype=torch.int8).to("xla")
    assert x.fill_(100).remainder(7).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="overflow"):
        x.fill_(300)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x.remainder(0)


def test_devices_do_not_mix():
    x = torch.ones(3).to("xla")
    for mix in (lambda: x + torch.ones(3), lambda: torch.ones(3).add_(x)):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(RuntimeError, match="xla:1"):
        torch.ones(3, device="xla:1")


@pytest.mark.parametrize("bad", [99, -99, 2**62])
@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_raises_by_the_next_sync_even_if_its_result_is_dropped(name, bad, jit):
    x, good, wrong = torch.randn(3, 4), torch.tensor([0, 1]), torch.tensor([0, bad])
    for _ in range(2):
        BAD_INDICES[name](x.to("xla"), computed(good))
        tarry.sync(wait=True)
    BAD_INDICES[name](x.to("xla"), computed(wrong))
    with pytest.raises(Exception) as caught:
        tarry.sync(wait=True)
    assert caught.type is eagers_error(BAD_INDICES[name], x.clone(), wrong)
    assert_same(x.to("xla") * 2, x * 2)


@pytest.mark.parametrize("bad", [99, -99])
@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_that_is_data_raises_at_its_own_line(name, bad):
    x, wrong = torch.randn(3, 4), torch.tensor([0, bad])
    pending = x.to("xla") * 2
    with pytest.raises(Exception) as caught:
        BAD_INDICES[name](pending + 0, wrong.to("xla"))
    assert caught.type is eagers_error(BAD_INDICES[name], x.clone(), wrong)
    assert_same(pending, x * 2)


def test_indices_at_the_edges_of_their_range_stay_pending():
    x, ends = torch.randn(3, 4).to("xla") * 2, torch.tensor([-3, 2]).to("xla")
    labels = torch.tensor([3, -100, 0]).to("xla")
    results = x[ends], x.index_select(0, ends[1:]), F.cross_entropy(x, labels)
    assert executions() == 0 and all(result.isfinite().all() for result in results)


def test_a_bad_index_is_no_graph_break():
    lookup = tarry.compile(lambda x, i: F.embedding(i, x * 2), full_graph=True)
    with pytest.raises(IndexError):
        lookup(torch.ones(3, 2).to("xla"), torch.tensor([5]).to("xla"))


FED = {
    "zeros": lambda rows: torch.zeros(1, 2, device="xla").add_(rows),
    "from_the_host": lambda rows: torch.zeros(1, 2).to("xla").add_(rows),
    "in_part": lambda rows: torch.ones(3, 2, device="xla")[1:2].copy_(rows),
    "empty": lambda rows: torch.mul(rows, 2, out=torch.empty(1, 2, device="xla")),
    "skipped_update": lambda rows: torch.ones(2).to("xla").add_(1),
}


@pytest.mark.parametrize("name", FED)
def test_a_tensor_that_missed_a_write_is_never_a_number(name, jit):
    fed = FED[name](F.embedding(computed([9]), torch.ones(3, 2).to("xla")))
    untouched = torch.ones(2, device="xla")
    with pytest.raises(IndexError):
        tarry.sync(wait=True)
    with pytest.raises(RuntimeError, match="has no value"):
        fed.cpu()
    assert untouched.tolist() == [1, 1]


@pytest.mark.patches("default_dtype_waits")
def test_ops_keep_the_default_dtype_of_their_own_lines(jit):
    def ops(n):
        return n / 3, n.sqrt(), n * 0.1, n > 256.5, torch.arange(0, 1, 0.3, device=n.device)

    n = torch.tensor([100001, 257])
    got, want = ops(n.to("xla")), ops(n)
    torch.set_default_dtype(torch.bfloat16)
    try:
        coarse, eagers = ops(n.to("xla")), ops(n)
        got = [x.cpu() for x in got]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same([got, coarse], [want, eagers])


def test_dividing_by_a_zero_element_raises(jit):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        (5 // torch.tensor([1, 0]).to("xla")).cpu()


def test_a_failure_names_its_line_and_leaves_eagers_state(jit):
    table, before, after = (torch.ones(4).to("xla") for _ in range(3))
    before.add_(1)
    picked, line = table[computed([7])], inspect.currentframe().f_lineno
    after.add_(1)
    later = table * 2
    with pytest.raises(IndexError, match=rf"test_errors.py:{line}\b"):
        table.cpu()
    assert (before.tolist(), after.tolist()) == ([2] * 4, [1] * 4)
    for lost in (picked, later):
        with pytest.raises(RuntimeError, match="has no value"):
            lost.cpu()
        with pytest.raises(RuntimeError, match="has no value"):
            lost + 1
    assert later.zero_().tolist() == [0] * 4


@pytest.mark.parametrize("bad_step", [0, 4])
def test_a_bad_label_costs_no_weights(bad_step, jit):
    model = nn.Linear(3, 4).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def step(label):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(torch.ones(1, 3).to("xla")), computed([label]))
        loss.backward()
        optimizer.step()
        return loss.item()

    for _ in range(bad_step):
        step(1)
    weights = model.weight.detach().cpu()
    with pytest.raises(IndexError, match="Target 9 is out of bounds"):
        step(9)
    assert torch.equal(model.weight.cpu(), weights)
    assert step(1) > step(1)


def test_running_out_of_memory_leaves_the_device_usable(jit):
    x = torch.ones(3).to("xla")
    with pytest.raises(RuntimeError, match=r"out of memory|can't allocate|not enough memory"):
        torch.ones(2**45, device="xla").cpu()
    assert (x + 1).tolist() == [2, 2, 2]


def test_a_tensor_on_a_freed_storage_is_refused():
    x = torch.ones(3).to("xla")
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized"):
        x + 1
    assert executions() == 0


def use_the_device():
    with pytest.raises(RuntimeError, match="forked"):
        torch.ones(3, device="xla")


def test_a_forked_child_is_refused():
    torch.ones(3, device="xla").cpu()
    child = multiprocessing.get_context("fork").Process(target=use_the_device)
    child.start()
    child.join(30)
    assert child.exitcode == 0
