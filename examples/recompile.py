"""A loop that recompiles at nearly every step, and with --pad does not. See docs/debugging.md."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import tarry

torch.manual_seed(0)
words, head = nn.Embedding(100, 32, padding_idx=0).to("xla"), nn.Linear(32, 2).to("xla")
optimizer = torch.optim.SGD([*words.parameters(), *head.parameters()], lr=0.1)


def train(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    loss = F.cross_entropy(head(words(tokens).sum(1)), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


if "--limit" in sys.argv:
    train = tarry.compile(train, max_different_graphs=1)

for length in torch.randint(5, 60, (12,)).tolist():
    tokens, labels = torch.randint(1, 100, (16, length)), torch.randint(2, (16,))
    if "--pad" in sys.argv:
        tokens = F.pad(tokens, (0, 64 - length))
    loss = train(tokens.to("xla"), labels.to("xla"))
print(f"final loss {loss.item():.3f}")
