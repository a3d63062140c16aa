"""How the files of version 1 were written, with each kind of step and routine that they can hold.

The expected outputs are the exported module's, on the device. Run it from tests/python.
"""

from pathlib import Path

import custom_ops
import numpy as np
import torch
import torch.nn.functional as F
from compiled_models import Call, exported
from torch import nn
from torch.export import Dim
from torchao import quantization as q


def forward(m, image, ids):
    x = m.table(ids)
    m.seen.index_add_(0, ids.flatten(), x.flatten(0, 1))
    heads = m.query(x)[:, None], m.key(x)[:, None], x[:, None]
    return (
        m.convolutions(image),
        F.scaled_dot_product_attention(*heads, is_causal=True).softmax(-1),
        m.bfloat16_layer((x * 2).round().bfloat16()).float(),
        m.int4_layer(x),
        m.int8_layer(x),
        x.cumsum(1).topk(3).values,
        custom_ops.twice(x.cosh()) + torch.randn_like(x) + torch.rand_like(x),
        m.seen,
    )


torch.manual_seed(0)
layers = {name: nn.Linear(32, 32) for name in ("query", "key", "int4_layer", "int8_layer")}
exact = nn.Linear(32, 32, bias=False).bfloat16().requires_grad_(False)
exact.weight.copy_(torch.randint(-1, 2, (32, 32)))
convolutions = nn.Sequential(
    nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 4, 1)
)
module = Call(
    forward,
    table=nn.Embedding(9, 32),
    seen=torch.zeros(9, 32),
    convolutions=convolutions,
    bfloat16_layer=exact,
    **layers,
)
q.quantize_(module.int4_layer, q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerGroup(16)))
q.quantize_(module.int8_layer, q.Int8WeightOnlyConfig())

inputs = [(torch.randn(1, 16, 12, 12), torch.randint(9, (2, n))) for n in (5, 1, 2, 24)]
program = exported(module, *inputs[0], dynamic=[None, {1: Dim("n", min=1, max=24)}])
program.compile(Path(__file__).with_name("version_1.tarry"), "x86-64-v3")
program.compile(Path(__file__).with_name("version_1_arm.tarry"), "aarch64 aarch64+i8mm")
torch.manual_seed(5)
arrays = {}
for step, (image, ids) in enumerate(inputs):
    outputs = program.module()(image.to("xla"), ids.to("xla"))
    arrays |= {f"{step} image": image.numpy(), f"{step} ids": ids.numpy()}
    arrays |= {f"{step} output {i}": each.cpu().numpy() for i, each in enumerate(outputs)}
np.savez_compressed(Path(__file__).with_name("version_1.npz"), **arrays)
