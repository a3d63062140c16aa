"""The first programs of each kind. `make sweep` runs 20,000."""

import random
import re

import pytest
import torch
from programs import faults, sizes
from programs.kinds import KINDS, generate, kind_of
from support import ON_XLA, count

from tarry._device.observers import Observer, everyone

pytestmark = pytest.mark.filterwarnings(
    "ignore:Tarry keeps recompiling", "ignore:This program is not one StableHLO"
)

SEEDS = {
    "steps": 40,
    "products": 60,
    "convolutions": 100,
    "attention": 30,
    "networks": 6,
    "grids": 20,
    "threads": 15,
    "compile": 4,
    "export": 4,
}
# Patterns for names of kernels that the first programs of a kind must run.
KERNELS = {
    "products": ["matmul"],
    "convolutions": ["convolution", "convolution_backward"],
    "attention": ["attention", "attention_backward"],
    "grids": ["scatter", r".* and \d+ more"],
}


class KernelNames(Observer):
    wants_times = True

    def __init__(self):
        self.seen = set()

    def ran(self, run):
        self.seen.update(name for name, *_ in run.steps())


@pytest.mark.parametrize("kind", SEEDS)
def test_random_programs(kind):
    refused = []
    for seed in range(SEEDS[kind]):
        try:
            faults.check_program(kind, seed)
        except faults.PyTorchFault as error:
            refused.append(error)
    assert len(refused) <= 1


@pytest.mark.skipif(ON_XLA, reason="of the CPU engine's own kernels")
@pytest.mark.parametrize("kind", KERNELS)
def test_programs_reach_the_tuned_kernels(kind):
    def missing():
        unseen = [p for p in KERNELS[kind] if not any(re.fullmatch(p, n) for n in names.seen)]
        has_weights = kind in ("products", "convolutions")
        return unseen + ["packed weights"] * (has_weights and not count("KeptWeights"))

    everyone.add(names := KernelNames())
    try:
        for seed in range(SEEDS[kind]):
            if missing():
                faults.check_program(kind, seed, ["always"])
    finally:
        everyone.remove(names)
    assert not missing()


def test_a_seed_gives_one_program():
    assert {kind_of(seed) for seed in range(2000)} == set(SEEDS)
    for kind in KINDS:
        assert generate(kind, 1)[0] == generate(kind, 1)[0] != generate(kind, 2)[0]


def test_an_extent_of_one_takes_any_stride():
    strides = {sizes.layout(random.Random(seed), [5, 1, 7])[0][1] for seed in range(100)}
    assert strides >= {0, 1, 2, 7, 1024}


@pytest.mark.parametrize("kind", ["steps", "threads"])
def test_a_planted_fault_is_found_and_shrunk(kind, monkeypatch):
    maximum = torch.maximum
    monkeypatch.setattr(
        torch, "maximum", lambda x, y, **out: maximum(x, y, **out) + (x.device.type == "xla")
    )
    with pytest.raises(AssertionError) as failure:
        for seed in range(SEEDS[kind]):
            faults.check_program(kind, seed, ["never"])
    lines = str(failure.value).split("\n    ")[1:]
    assert len(lines) < 15 and any("maximum" in line for line in lines)
    assert faults.fault_in_part(lines)
