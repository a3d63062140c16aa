"""SPMD. `make test-backends` runs this on four of XLA's CPU devices."""

import copy
import gc
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import train_sharded
from programs import faults
from support import assert_same, clear_metrics, count, executions
from torch import nn

import tarry
from tarry._device import tiling

pytestmark = [
    pytest.mark.four_devices,
    pytest.mark.skipif(torch.xla.device_count() != 4, reason="needs four devices"),
]


@pytest.fixture
def mesh():
    return tarry.Mesh({"a": 2, "b": 2})


def tiles(tensor):
    return list(tiling.of(tensor).tiles)


def bytes_by_device():
    tarry.sync(wait=True)
    return torch.tensor([torch.xla.memory_allocated(index) for index in range(4)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(40))
def test_random_programs_match_eager(seed):
    faults.check_program("meshes", seed)


def ramp(*shape, dtype=torch.float32):
    return torch.arange(1, torch.Size(shape).numel() + 1).to(dtype).view(shape)


def embedding_gradient(put):
    table = put(ramp(6, 4), None, "b").requires_grad_()
    (F.embedding(put(torch.arange(1, 6), "a"), table) + 1).square().sum().backward()
    return table.grad


def slice_of_even_shards(put):
    index, rows = put(torch.tensor([3, 2, 1, 1]), "a"), put(ramp(4, 2), "a", None)
    return put(torch.zeros(4, 2), None, None).index_add_(0, index[:3], rows[:3] + 1)


def one_row_cut_four_ways(put):
    row, index = put(ramp(1, 5, dtype=torch.float64), ("a", "b"), None), put(torch.zeros(7), None)
    return torch.zeros_like(row).index_add_(0, index.long()[:1], row)


def put_and_cumsum(put):
    column = put(ramp(3, 1), "a", "b")
    return column.put_(put(torch.tensor([2, 1, 1]), "b"), column + 1, True).cumsum(0)


def one_index_in_another_shard(put):
    rows = torch.cat([put(ramp(9, 2), "b", "a") - 1, put(ramp(5, 2), None, None)])
    return rows.index_add_(0, put(torch.tensor([2]), None), put(ramp(1, 2), None, None))


def a_kernel_nearly_as_wide_as_its_image(put):
    kernel = put(ramp(80), None).neg().view(1, 2, 5, 8)
    return F.conv2d(put(ramp(1, 2, 9, 9), None, None, None, "a"), kernel, padding=1)


def a_product_over_one_element(put):
    rows = put(ramp(2, 8), "a", "b", devices=[3, 1, 0, 2])
    return put(ramp(1), None).abs() @ (rows[:1, :5] + 1)


def more_tiles_than_rows(put):
    x = put(ramp(2, 5), None, "a")
    x[:1].sub_(x[:1]).clamp_(-9, 9)
    y = x.clone().index_fill_(0, put(torch.tensor([0]), None) + 1, 1)
    return put(x, ("a", "b"), None), y


def a_copy_of_the_bytes(put):
    return put(ramp(5, 1), "b", "a").view(torch.uint8).clone().fmod_(7)


@pytest.mark.parametrize(
    "case",
    [
        embedding_gradient,
        slice_of_even_shards,
        one_row_cut_four_ways,
        put_and_cumsum,
        one_index_in_another_shard,
        a_kernel_nearly_as_wide_as_its_image,
        a_product_over_one_element,
        more_tiles_than_rows,
        a_copy_of_the_bytes,
    ],
)
def test_what_the_partitioner_alone_gets_wrong(case):
    def put(x, *spec, devices=None):
        return tarry.shard(x.to("xla"), tarry.Mesh({"a": 2, "b": 2}, devices), spec)

    assert_same(case(put), case(lambda x, *_, **__: x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.complex64])
def test_every_kind_of_element_and_uneven_shards(mesh, dtype):
    host = torch.randint(-2, 3, (3, 7)).to(dtype)
    x = tarry.shard(host.to("xla").t(), mesh, (("a", "b"), None))
    assert tiles(x) == [4, 1] and tiles(x.t()) == [1, 4]
    assert_same(x.mul_(x), (host * host).t())


def test_a_part_of_a_large_tensor_is_read_alone(mesh):
    host = torch.randn(512, 256)
    x = tarry.shard(host.to("xla"), mesh, ("a", "b")).neg_()
    clear_metrics()
    assert_same(x[300, 100:200], -host[300, 100:200])
    assert count("PjrtDownloadBytes") == 400


@pytest.mark.parametrize(
    "parallel,share",
    [
        pytest.param("data", 1, marks=pytest.mark.sweep),
        ("fsdp", 0.25),
        pytest.param("tensor", 0.5, marks=pytest.mark.sweep),
        ("fsdp+tensor", 0.25),
    ],
)
def test_llama_trains_to_eagers_losses_with_one_program_a_step(parallel, share):
    mesh, eager = tarry.Mesh({"data": 2, "model": 2}), train_sharded.small_llama(layers=1)
    # The tensors of earlier tests must not be freed while this one counts.
    gc.collect()
    before, model = bytes_by_device(), copy.deepcopy(eager).to("xla")
    train_sharded.shard_model(model, mesh, parallel)
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, eager)]
    for tokens in torch.randint(64, (4, 8, 16)):
        clear_metrics()
        ours = tarry.shard(tokens.to("xla"), mesh, (train_sharded.batch_axes(parallel), None))
        losses = [m(input_ids=t, labels=t).loss for m, t in ((model, ours), (eager, tokens))]
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_same(*losses, rtol=1e-4, atol=1e-4)
    assert executions() == count("PjrtExecute") == count("CachedCompile") == 1
    state = 3 * sum(weight.nbytes for weight in eager.parameters())
    assert (bytes_by_device() - before).div(state).tolist() == pytest.approx([share] * 4, rel=0.05)


def twins(mesh, spec=("a", "b")):
    eager = nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 3))
    model = copy.deepcopy(eager).to("xla")
    tarry.shard(model[0].weight, mesh, spec)
    return model, eager


@pytest.mark.parametrize("wrap", [torch.compile, tarry.capture, tarry.compile])
def test_the_other_front_doors_and_gradients_that_accumulate(mesh, wrap):
    model, eager = twins(mesh)
    forward = wrap(lambda x: model[2](tarry.shard(model[:2](x), mesh, ("b", None))))
    for x in torch.randn(4, 4, 6):
        y = forward(x.to("xla"))
        y.sum().backward()
        eager(x).sum().backward()
        assert_same(y, eager(x))
        assert tiles(y) == [2, 1]
    assert tiles(model[0].weight.grad) == [2, 2]
    assert_same([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])


def test_a_checkpoint_resumes_on_another_mesh(mesh, tmp_path):
    def step(model, optimizer, device):
        model(torch.ones(2, 6).to(device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    (first, eager), (second, _) = twins(mesh), twins(tarry.Mesh({"a": 4}), (None, "a"))
    optimizers = {each: torch.optim.Adam(each.parameters()) for each in (first, eager, second)}
    for model, optimizer in optimizers.items():
        step(model, optimizer, model[0].weight.device)
    states = [
        {"model": m.state_dict(), "state": optimizers[m].state_dict()["state"]}
        for m in (first, second)
    ]
    dcp.save(states[0], checkpoint_id=tmp_path, no_dist=True)
    dcp.load(states[1], checkpoint_id=tmp_path, no_dist=True)
    step(second, optimizers[second], "xla")
    step(eager, optimizers[eager], "cpu")
    assert_same(second.state_dict(), eager.state_dict())
    assert tiles(optimizers[second].state[second[0].weight]["exp_avg"]) == [1, 4]


def test_a_failed_step_loses_nothing(mesh):
    host = torch.randn(7, 6)
    table = tarry.shard(host.to("xla"), mesh, ("a", "b"))
    errors = []
    for row in (1, 4, 2, 3):
        if row != 4:
            host += host[[2 * row]]
        try:
            table += table[torch.tensor([row]).to("xla") * 2]
            tarry.sync(wait=row == 3)
        except IndexError as error:
            errors.append(str(error))
    assert len(errors) == 1 and "index 8 is out of bounds" in errors[0]
    assert_same(table + 1, host + 1)
    assert tiles(table) == [2, 2]


def test_shardings_are_in_the_key_the_dumps_and_the_report(mesh):
    with tarry.explain() as report:
        for spec in (("a", None), (None, "a")):
            total = tarry.shard(torch.ones(4, 4).to("xla"), mesh, spec).sum(0)
            dumps = [tarry.dump(total, format) for format in ("text", "hlo", "stablehlo")]
            assert total.tolist() == [4] * 4
    text = "{devices=[1,2,2]0,1,2,3 last_tile_dim_replicate}"
    assert text in dumps[0] and text in dumps[1] and '<@mesh0, [{}, {"a0"}]>' in dumps[2]
    assert f"operand 0 has sharding {text}, not" in str(report)
    collectives = str(report).partition("Collectives that XLA added")[2]
    assert "all-reduce" in collectives and "test_sharding.py" in collectives


def test_meshes_of_other_shapes_and_orders_meet_in_one_program():
    meshes = [
        tarry.Mesh({"a": 4}, order)
        for order in itertools.islice(itertools.permutations(range(4)), 0, 24, 7)
    ]
    host = torch.randn(8, 3)
    assert_same(sum(tarry.shard(host.to("xla"), each, ("a", None)) for each in meshes), 4 * host)


@pytest.mark.parametrize(
    "make,error,words",
    [
        (lambda mesh, x: tarry.shard(x, mesh, ("a",)), ValueError, "entry for each of 2"),
        (lambda mesh, x: tarry.shard(x, mesh, ("a", "a")), ValueError, "'a' is repeated"),
        (lambda mesh, x: tarry.shard(x, mesh, ("A", None)), ValueError, r"has \('a', 'b'\)"),
        (lambda mesh, x: tarry.shard(x, mesh, "ab"), TypeError, "is a tuple"),
        (lambda mesh, x: tarry.shard(x[1:], mesh, ("a", None)), ValueError, "a slice"),
        (lambda mesh, x: tarry.shard(x.cpu(), mesh, ("a", None)), ValueError, "on cpu"),
        (lambda mesh, x: tarry.Mesh({"a": 3}), ValueError, "3 places for 4 devices"),
        (lambda mesh, x: tarry.Mesh((2, 2)), ValueError, "name of each axis"),
        (lambda mesh, x: tarry.Mesh({"a": 4}, [0, 0, 1, 2]), ValueError, "each of 0 to 3 once"),
    ],
)
def test_what_does_not_fit_is_refused_at_its_line(mesh, make, error, words):
    x = torch.ones(4, 4).to("xla")
    with pytest.raises(error, match=words):
        make(mesh, x)
    assert tiling.of(x) is None
