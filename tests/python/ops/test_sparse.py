"""Sparse tensors on the device give the CPU's results, or are refused by name."""

import copy
import io

import pytest
import torch
from support import executions
from torch import nn

import tarry

pytestmark = [
    pytest.mark.filterwarnings("ignore:Sparse .* beta state"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),
    pytest.mark.filterwarnings("ignore:Tarry keeps recompiling"),
]
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def assert_same(got, want):
    assert got.device.type == "xla" and got.layout == want.layout
    torch.testing.assert_close(got.cpu().to_dense(), want.to_dense())


def matrix(layout):
    return torch.randn(6, 5).relu().to_sparse(layout=layout)


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


OPS = {
    "product": lambda s, x: s @ x.sin(),
    "vector": lambda s, x: s @ x[:, 0],
    "from the left": lambda s, x: x.new_ones(2, 6) @ s,
    "addmm": lambda s, x: torch.addmm(x[0], s, x, beta=2),
    "transposed": lambda s, x: s.t() @ x.new_ones(6, 2),
    "scaled": lambda s, x: (s * 2).sqrt(),
    "in place": lambda s, x: s.clone().sin_().mul_(3),
    "added to dense": lambda s, x: x.new_ones(6, 5).add_(s.to_sparse_coo(), alpha=-2),
    "sum": lambda s, x: s.sum(),
    "dense and back": lambda s, x: (s.to_dense() - 0.5).relu().to_sparse(layout=s.layout),
    "mask": lambda s, x: x.new_ones(6, 5).cumsum(0).sparse_mask(s.to_sparse_coo().coalesce()),
    "values": lambda s, x: s.values(),
    "copied": lambda s, x: copy.deepcopy(s.to_sparse_coo()),
    "saved": lambda s, x: saved(s),
}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_ops(op, layout):
    s, x = matrix(layout), torch.randn(5, 3)
    assert_same(op(s.to("xla"), x.to("xla")), op(s, x))


@pytest.mark.parametrize(
    "layout,how", [(LAYOUTS[0], ()), (LAYOUTS[1], ()), (LAYOUTS[1], ("amax",))], ids=str
)
def test_gradients_of_a_product(layout, how):
    s, x, gradients = matrix(layout), torch.randn(5, 3), []
    for device in ("xla", "cpu"):
        inputs = [each.to(device).requires_grad_() for each in (s, x)]
        gradients.append(torch.autograd.grad(torch.sparse.mm(*inputs, *how).sin().sum(), inputs))
    for got, want in zip(*gradients, strict=True):
        assert_same(got, want)


def test_a_sum_grows_in_place():
    a, b = matrix(torch.sparse_coo), matrix(torch.sparse_coo)
    ours = a.to("xla")
    assert ours.add_(b.to("xla")).add_(ours) is ours
    assert_same(ours, a.add_(b).add_(a))


TABLES = {
    "embedding": lambda: nn.Embedding(50, 4, sparse=True, padding_idx=2),
    "bags": lambda: nn.EmbeddingBag(50, 4, sparse=True),
}
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "sparse adam": lambda p: torch.optim.SparseAdam(p, 0.1),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.1),
}


def train(table, optimizer, wrap=lambda f: f):
    @wrap
    def step(rows):
        (table(rows).sin().sum() + table(rows[:1]).sum()).backward()
        assert table.weight.grad.is_sparse
        optimizer.step()
        optimizer.zero_grad()

    for rows in torch.randint(9, (5, 3, 4), generator=torch.Generator().manual_seed(0)):
        step(rows.to(table.weight.device))
    return table.weight.detach()


@pytest.mark.parametrize("wrap", [lambda f: f, tarry.capture], ids=["plain", "captured"])
@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("make_table", TABLES.values(), ids=TABLES)
def test_sparse_gradients_train(make_table, make_optimizer, wrap):
    table = make_table()
    ours = copy.deepcopy(table).to("xla")
    got = train(ours, make_optimizer(ours.parameters()), wrap)
    assert_same(got, train(table, make_optimizer(table.parameters())))


def test_sparse_momentum_trains_beside_a_sharded_tensor():
    tarry.shard(torch.ones(8).to("xla"), tarry.Mesh({"all": torch.xla.device_count()}), ("all",))
    table = nn.Embedding(9, 4, sparse=True)
    ours = copy.deepcopy(table).to("xla")
    got, want = (train(t, OPTIMIZERS["momentum"](t.parameters())) for t in (ours, table))
    assert_same(got, want)


def test_a_step_of_sgd_is_one_program():
    table = nn.EmbeddingBag(50, 4, sparse=True).to("xla")
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    before = executions()
    table(torch.tensor([[1, 3, 3]]).to("xla")).square().sum().backward()
    optimizer.step()
    tarry.sync()
    assert executions() == before + 1


def test_what_is_not_supported_is_refused_at_once():
    s = matrix(torch.sparse_csr).to("xla")
    with pytest.raises(NotImplementedError, match="aten::"):
        s.flip(0)
    with pytest.raises(RuntimeError, match="same device"):
        s @ torch.ones(5, 2)
    with pytest.raises(RuntimeError):
        s @ torch.ones(4, 2, device="xla")
