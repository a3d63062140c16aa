"""How the CPU engine's programs scale with threads.

    threads.py                  # times 1, 2, 4, ... threads, up to PyTorch's default number
    threads.py --race           # whole calls on as many threads, beside eager
    threads.py --predict 16 64  # counters for teams of any size, and a predicted speed-up

Other times are the programs' own, without the Python that records them. To predict, the members of
each parallel loop run in turn on one core. The critical path is then the serial work, plus each
loop's slowest member. It leaves out the memory's bandwidth, and the time to call and join the
threads.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable

import contest
import torch
import transformers

import tarry
from _tarry.native import C
from tarry import metrics

Step = Callable[[], object]
ROUNDS, RACED_ROUNDS = 5, 3


def bert(device: str, rows: int, trains: bool = False) -> Step:
    config = transformers.BertConfig(num_hidden_layers=4 if trains else 12)
    model = transformers.BertModel(config, add_pooling_layer=False).eval().to(device)
    tokens = torch.randint(30000, (rows, 128)).to(device)
    if not trains:
        return torch.no_grad()(lambda: model(tokens)[0])
    return lambda: torch.autograd.grad(model(tokens)[0].square().mean(), [*model.parameters()])


def resnet(device: str) -> Step:
    model = transformers.ResNetModel(transformers.ResNetConfig()).eval().to(device)
    image = torch.randn(1, 3, 224, 224).to(device)
    return torch.no_grad()(lambda: model(image)[1])


def token(device: str, context: int = 2048) -> Step:
    """One token of a model of SmolLM2-360M's sizes, in bfloat16."""
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "vocab_size": 49152}
    heads = {"num_attention_heads": 15, "num_key_value_heads": 5}
    config = transformers.LlamaConfig(num_hidden_layers=32, **sizes, **heads)
    model = transformers.LlamaForCausalLM(config).eval().bfloat16().to(device)
    cache = transformers.StaticCache(config, max_cache_len=context + 256)
    earlier = torch.randn(1, 5, context, 64).bfloat16().to(device)
    for layer in range(config.num_hidden_layers):
        cache.update(earlier, earlier, layer)
    last = torch.tensor([[1]]).to(device)
    return torch.no_grad()(lambda: model(last, past_key_values=cache).logits)


WORKLOADS: dict[str, Callable[[str], Step]] = {
    "bert1": lambda device: bert(device, 1),
    "bert8": lambda device: bert(device, 8),
    "bert8_gradients": lambda device: bert(device, 8, trains=True),
    "resnet": resnet,
    "token": token,
}


def milliseconds(step: Step) -> float:
    metrics.clear()
    result = step()
    tarry.sync(wait=True)
    del result
    return (metrics.metric_data("ExecuteTime") or (0, 0))[1] / 1e6


def warm_up(step: Step, threads: int) -> None:
    torch.set_num_threads(threads)
    C.clear_caches()
    for _ in range(5):
        milliseconds(step)


def timed(step: Step, threads: int) -> float:
    warm_up(step, threads)
    return statistics.median(milliseconds(step) for _ in range(ROUNDS))


def whole_call(step: Step) -> float:
    start = time.perf_counter()
    result = step()
    tarry.sync(wait=True)
    del result
    return (time.perf_counter() - start) * 1e3


def race(name: str, counts: list[int]) -> None:
    """The two take turns. Eager's malloc keeps freed memory, as its tuning guide advises."""
    contest.keep_freed_memory()
    ours, eagers = WORKLOADS[name]("xla"), WORKLOADS[name]("cpu")
    for threads in counts:
        warm_up(ours, threads)
        whole_call(eagers)
        rounds = [(whole_call(ours), whole_call(eagers)) for _ in range(RACED_ROUNDS)]
        own, eager = map(statistics.median, zip(*rounds, strict=True))
        print(f"`{name}` on {threads}: {own:.1f} ms, {eager / own:.2f} times eager", flush=True)


def profiled(step: Step) -> tuple[float, dict[str, float]]:
    """Return the critical path in milliseconds, and the counters."""
    times: list[float] = []
    counters = C.profile_teams(lambda: times.append(milliseconds(step)))
    return times[0] - (counters["total_time"] - counters["critical_time"]) / 1e6, counters


def print_prediction(name: str, step: Step, threads: int, alone: float) -> None:
    C.profile_teams(lambda: warm_up(step, threads))
    path, counters = min((profiled(step) for _ in range(ROUNDS)), key=lambda each: each[0])
    print(
        f"`{name}` on {threads} threads: speed-up {alone / path:.1f}; {counters['tasks']:,} tasks, "
        f"{counters['wake_ups']:,} wake-ups, "
        f"balance {counters['mean_time'] / counters['critical_time']:.0%}, "
        f"scratch {counters['scratch_bytes'] / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--predict", nargs="+", type=int, default=[], metavar="THREADS")
    parser.add_argument("--race", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    C.set_jit_mode(C.JitMode.always)
    most = torch.get_num_threads()
    counts = sorted({most, *(2**i for i in range(most.bit_length()))} - {1})
    for name in args.workloads:
        if args.race:
            race(name, [1, *counts])
            continue
        step = WORKLOADS[name]("xla")
        alone = timed(step, 1)
        if not args.predict:
            speed_ups = (f"; speed-up {alone / timed(step, n):.1f} on {n}" for n in counts)
            print(f"`{name}`: {alone:.0f} ms on one thread{''.join(speed_ups)}")
        for threads in args.predict:
            print_prediction(name, step, threads, alone)


if __name__ == "__main__":
    main()
