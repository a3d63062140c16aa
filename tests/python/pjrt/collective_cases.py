"""What differs from Gloo where the devices run the collectives. test_ranks.py runs these."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import train_gpus
from distributed_cases import data
from ranks import Cases
from support import assert_same, clear_metrics, count

import tarry

CASES = Cases()


@CASES.add
def a_step_is_one_program_with_one_devices_losses(rank):
    for parallel in train_gpus.PARALLEL:
        ours, eagers = train_gpus.Training(parallel), train_gpus.Training(None)
        for tokens in torch.randint(64, (4, 4, 8)):
            clear_metrics()
            assert ours.step(tokens.chunk(2)[rank]) == pytest.approx(eagers.step(tokens), abs=1e-4)
        assert count("PjrtExecute") == count("CachedCompile") == 1
        assert count("PjrtDonate") >= 3 * len([*eagers.model.parameters()])
        assert count("PjrtDownloadBytes") == 4


@CASES.add
def constants_and_common_values_are_still_reduced(rank):
    x = torch.zeros(3, device="xla") if rank else data(0, 3).to("xla")
    dist.all_reduce(x)
    dist.all_reduce(x)
    dist.broadcast(signs := torch.tensor([-0.0, torch.nan]).to("xla") * (1 - 2 * rank), 0)
    assert_same(x, 2 * data(0, 3))
    assert signs[0].signbit().item() and signs[1].isnan().item()


@CASES.add
def one_rank_may_run_op_by_op(rank):
    tarry.eager_mode(rank == 1)
    dist.all_reduce(x := data(rank, 5).to("xla") * 2)
    tarry.eager_mode(False)
    assert_same(x, 2 * data(0, 5) + 2 * data(1, 5))


@CASES.add
def a_bad_label_on_one_rank_costs_every_rank_that_step_alone(rank):
    weight = torch.ones(1, 3).to("xla").requires_grad_()

    def step(label):
        loss = F.cross_entropy(weight, torch.tensor([label]).to("xla") * 1)
        dist.all_reduce(gradient := torch.autograd.grad(loss, weight)[0])
        weight.detach().sub_(gradient)
        tarry.sync(wait=True)

    kind, words = (IndexError, "Target 9") if rank else (RuntimeError, "Another rank's step failed")
    with pytest.raises(kind, match=words):
        step(9 * rank)
    assert weight.tolist() == [[1, 1, 1]]
    step(0)
    assert_same(weight, torch.tensor([[7, 1, 1]]) / 3)


@CASES.add
def ranks_that_disagree_are_told_at_once(rank):
    group, x = dist.new_group(), torch.ones(3 + rank).to("xla")
    for words in (r"disagree: rank \d runs c10d::all_reduce .*f32\[[34]\] where", "disagree"):
        dist.all_reduce(x, group=group)
        with pytest.raises(RuntimeError, match=words):
            tarry.sync(wait=True)
        assert x.tolist() == [1] * (3 + rank)


@CASES.add
def a_dump_has_the_collective(rank):
    dist.all_reduce(x := torch.ones(3).to("xla"))
    assert "replica_groups = dense<[[0, 1]]>" in tarry.dump(x, "stablehlo")
    assert "replica_groups={{0, 1}}" in tarry.dump(x, "hlo")


if __name__ == "__main__":
    tarry.launch(CASES.run_in_a_process_group, nprocs=2)
