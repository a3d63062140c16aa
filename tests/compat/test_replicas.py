import pytest
import replica_cases
import torch
import torch.distributed as dist
from ranks import assert_passed, outcomes_of
from support import assert_same

import torch_xla.core.xla_model as xm


@pytest.fixture(scope="module")
def two_replicas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    return outcomes_of(replica_cases.__file__, folder)


@pytest.mark.parametrize("name", replica_cases.CASES)
def test_on_two_replicas(name, two_replicas):
    assert_passed(name, *two_replicas)


def test_they_print_once_and_exit_cleanly(two_replicas):
    run = two_replicas[1]
    assert (run.returncode, run.stdout, run.stderr) == (0, "from the master\n", "")


def test_one_replica_needs_no_launcher():
    x = torch.randn(2, 2)
    on_device = x.to("xla")
    results = [
        xm.all_reduce("sum", on_device, scale=2) / 2,
        xm.all_gather(on_device),
        xm.reduce_scatter("sum", on_device, 1, 0, 1),
        xm.all_to_all(on_device, 0, 1, 1),
        xm.collective_permute(on_device, [[0, 0]]),
        xm.mesh_reduce("tag", on_device, torch.cat),
    ]
    on_device.zero_()
    assert_same(results, [x] * 6)
    assert xm.rendezvous("tag", b"a") == [b"a"]
    dist.init_process_group("xla", init_method="xla://")
    assert dist.get_world_size() == 1
    dist.destroy_process_group()
