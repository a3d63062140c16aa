"""Trains a small Llama on a 2 x 2 mesh, and shows that one device gives the same losses.

CPU_NUM_DEVICES=4 python examples/train_sharded.py --parallel fsdp+tensor
"""

import argparse
import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tarry

PARALLEL = ("data", "fsdp", "tensor", "fsdp+tensor")
# These sum over the features that tensor parallelism has cut. The others give such features.
_SUMMING = ("o_proj", "down_proj")


def small_llama(layers: int = 2) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return LlamaForCausalLM(config)


def batch_axes(parallel: str) -> tuple[str, ...]:
    return ("data",) if "tensor" in parallel else ("data", "model")


def shard_model(model: LlamaForCausalLM, mesh: tarry.Mesh, parallel: str) -> None:
    stored = batch_axes(parallel) if "fsdp" in parallel else None
    split = "model" if "tensor" in parallel else None
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            tarry.shard(weight, mesh, (stored,))
        elif any(part in name for part in _SUMMING):
            tarry.shard(weight, mesh, (stored, split))
        else:
            tarry.shard(weight, mesh, (split, stored))

    # Otherwise XLA could cut the activations to suit the weights, where it should gather those.
    def by_batch(_module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> None:
        tarry.shard(output, mesh, (batch_axes(parallel), None, None))

    for module in (model.model.embed_tokens, *model.model.layers):
        module.register_forward_hook(by_batch)


def train(model: LlamaForCausalLM, batches: list[torch.Tensor]) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", type=str.lower, choices=PARALLEL, default="fsdp+tensor")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    whole = small_llama()
    batches = [torch.randint(64, (8, 32)) for _ in range(options.steps)]
    mesh = tarry.Mesh({"data": 2, "model": 2})
    model = copy.deepcopy(whole).to("xla")
    shard_model(model, mesh, options.parallel)
    spec = (batch_axes(options.parallel), None)
    losses = train(model, [tarry.shard(tokens.to("xla"), mesh, spec) for tokens in batches])

    for step, (ours, eagers) in enumerate(zip(losses, train(whole, batches), strict=True)):
        print(f"step {step}: loss {ours:.5f} on the mesh, {eagers:.5f} in eager")
    weights = sum(weight.nbytes for weight in whole.parameters())
    shares = (f"{torch.xla.memory_allocated(index) / weights:.0%}" for index in range(4))
    print("Each device's share of the weights:", *shares)


if __name__ == "__main__":
    main()
