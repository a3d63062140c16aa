"""Train BERT as a masked language model, on eager PyTorch and then on Tarry.

The text is Python's own reference manual, so the default run downloads nothing. Both runs start
from the same weights and see the same batches; their dropout masks differ.
"""

import argparse
import copy
import re
import statistics
import time
from collections import Counter
from pydoc_data.topics import topics
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertConfig, BertForMaskedLM

import tarry

UNKNOWN, MASK = 0, 1
NOT_PREDICTED = -100
VOCABULARY = 2000

Batch = tuple[torch.Tensor, torch.Tensor]


def load(name: str | None, length: int) -> tuple[Any, torch.Tensor, int]:
    """Return a model, the text as its tokens, and its mask token."""
    text = "\n".join(topics.values())
    if name:
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        model = AutoModelForMaskedLM.from_pretrained(name)
        return model, torch.tensor(tokens), tokenizer.mask_token_id

    words = re.findall(r"\w+|[^\w\s]", text.lower())
    common = Counter(words).most_common(VOCABULARY - 2)
    ids = {word: i for i, (word, _) in enumerate(common, start=2)}
    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=512,
        max_position_embeddings=length,
    )
    return BertForMaskedLM(config), torch.tensor([ids.get(word, UNKNOWN) for word in words]), MASK


def make_batch(tokens: torch.Tensor, size: int, length: int, mask_token: int) -> Batch:
    starts = torch.randint(len(tokens) - length, (size, 1))
    passages = tokens[starts + torch.arange(length)]
    hidden = torch.rand(passages.shape) < 0.15
    hidden[0, length // 2] = True  # a batch with nothing to predict has no loss
    return passages.masked_fill(hidden, mask_token), passages.masked_fill(~hidden, NOT_PREDICTED)


def train(
    name: str, model: Any, batches: list[Batch], rate: float, device: str
) -> tuple[float, float]:
    """Return the mean loss of the last ten steps, and the median seconds that a step took."""
    model = copy.deepcopy(model).to(device).train()
    # The fused optimizer is eager's fastest. Tarry fuses the plain one by itself.
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=device == "cpu" or None)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
    losses, seconds = [], []
    for inputs, labels in (bar := tqdm(batches, desc=name)):
        start = time.perf_counter()
        loss = model(input_ids=inputs.to(device), labels=labels.to(device)).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return statistics.fmean(losses[-10:]), statistics.median(seconds)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="fine-tune this one, such as google-bert/bert-base-uncased")
    parser.add_argument("--steps", type=positive, help="default: 200, or 12 with --model")
    parser.add_argument("--batch-size", type=positive, help="default: 16, or 4 with --model")
    parser.add_argument("--length", type=positive, default=64, help="tokens in each passage")
    args = parser.parse_args()
    steps, size, rate = (12, 4, 3e-5) if args.model else (200, 16, 1e-3)

    torch.manual_seed(0)
    try:
        model, tokens, mask_token = load(args.model, args.length)
    except OSError as error:
        parser.exit(1, f"Cannot load {args.model}: {error}\n")
    if args.length > (longest := min(model.config.max_position_embeddings, len(tokens) - 1)):
        parser.error(f"--length can be at most {longest}")
    batches = [
        make_batch(tokens, args.batch_size or size, args.length, mask_token)
        for _ in range(args.steps or steps)
    ]
    eager_loss, eager_time = train("eager", model, batches, rate, "cpu")
    tarry_loss, tarry_time = train("Tarry", model, batches, rate, "xla")

    graphs = tarry.metrics.counter_value("UncachedCompile") or 0
    kernels = tarry.metrics.counter_value("KernelCompile") or 0
    print(f"\neager: final loss {eager_loss:.3f}, {eager_time * 1e3:.1f} ms a step")
    print(f"Tarry: final loss {tarry_loss:.3f}, {tarry_time * 1e3:.1f} ms a step")
    print(f"Tarry's speed is {eager_time / tarry_time:.2f} times eager's.")
    print(f"Compiles in {len(batches)} steps: {graphs} graphs, with {kernels} kernels.")


if __name__ == "__main__":
    main()
