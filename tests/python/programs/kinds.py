"""The kinds of program, and how often each is drawn."""

import random
from collections.abc import Callable
from typing import NamedTuple

from programs.attention import Attention
from programs.captures import Compiled, Exported
from programs.convolutions import Convolutions, Networks
from programs.grids import Grids
from programs.meshes import Meshes
from programs.products import Products
from programs.steps import Steps
from programs.threads import threads

EVERY_MODE = ("auto", "always", "never")


class Kind(NamedTuple):
    writer: Callable
    # In a hundred programs. Kinds that need Dynamo, many new kernels or much memory are rare.
    share: float
    # The values of TARRY_JIT that it runs under, unless others are asked for.
    modes: tuple = ("always",)


KINDS = {
    "steps": Kind(Steps, 6, EVERY_MODE),
    "products": Kind(Products, 33.8),
    "convolutions": Kind(Convolutions, 37, ("auto", "always")),
    "attention": Kind(Attention, 12),
    "networks": Kind(Networks, 3),
    "grids": Kind(Grids, 3),
    "threads": Kind(threads, 4, ("auto", "always")),
    "compile": Kind(Compiled, 0.6),
    "export": Kind(Exported, 0.6),
    # Only when asked for, since it needs four devices.
    "meshes": Kind(Meshes, 0),
}


def kind_of(seed):
    shares = [kind.share for kind in KINDS.values()]
    return random.Random(seed).choices(list(KINDS), shares)[0]


def generate(kind, seed):
    """Return a program's lines, and its reads in eager if writing it has found them."""
    return KINDS[kind].writer(random.Random(f"{kind} {seed}")).finish()
