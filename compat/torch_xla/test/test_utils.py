"""The logging of PyTorch/XLA's training scripts."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Mapping
from typing import Any

from tarry._compat import C
from torch_xla import runtime


def now(format: str = "%H:%M:%S") -> str:
    return time.strftime(format)


def _print_update(kind: str, device: object, **fields: object) -> None:
    known = {"Device": f"{device}/{runtime.global_ordinal()}", **fields, "Time": now()}
    pairs = (f"{name}={value}" for name, value in known.items() if value is not None)
    print("|", kind, *pairs, flush=True)


def print_training_update(
    device: object,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    figures = {"Loss": f"{loss:.5f}", "Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_update("Training", device, Epoch=epoch, Step=step, **figures)
    rates = {"examples/sec": rate, "average_examples/sec": global_rate}
    write_to_summary(summary_writer, dict_to_write=rates)


def print_test_update(
    device: object, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    figure = None if accuracy is None else f"{accuracy:.2f}"
    _print_update("Test", device, Step=step, Epoch=epoch, Accuracy=figure)


def get_summary_writer(logdir: str | None) -> Any:
    if not logdir:
        return None
    from torch.utils.tensorboard.writer import SummaryWriter

    return SummaryWriter(logdir)


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    scalars = dict(dict_to_write or {})
    if write_xla_metrics:
        scalars |= {f"{name}__Value": value for name, value in C.counters().items()}
        for name, (count, total, _) in C.metrics().items():
            scalars |= {f"{name}__TotalSamples": count, f"{name}__Accumulator": total}
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.close()


def mp_test(func: Callable[..., object]) -> Callable[..., None]:
    """Run a test in a forked process."""

    @functools.wraps(func)
    def run(*args: Any, **kwargs: Any) -> None:
        process = multiprocessing.get_context("fork").Process(None, func, None, args, kwargs)
        process.start()
        process.join()
        if process.exitcode:
            raise AssertionError(f"{func.__name__} exited with status {process.exitcode}")

    return run
