"""PT_XLA_DEBUG and XLA_METRICS_FILE, in the words of PyTorch/XLA, on which its users match."""

import atexit
from collections import Counter

from _tarry import environment
from _tarry.native import C
from tarry import metrics
from tarry._debug.log import Log, python_frames
from tarry._device import steps
from tarry._device.observers import Observer, Place, hash_text
from tarry._distributed import replicas

_CAUSES = {
    C.Cause.sync: "user torch_xla.sync",
    C.Cause.optimizer_step: "the end of an optimizer step",
    C.Cause.read: "most likely user code trying to access tensor value before torch_xla.sync",
    C.Cause.bound: "too much work was pending",
    C.Cause.region_entry: (
        "torch_xla.compile clear the pending graph prior calling the target function"
    ),
    C.Cause.region_exit: "torch_xla.compile",
    C.Cause.compiled_inputs: "torch_xla.sync when dynamo processing input graphs",
    C.Cause.compiled_call: "dynamo is executing a compiled program",
    C.Cause.other_thread: "another thread needs its results",
    C.Cause.settings: "the default dtype is about to change",
}
_MAX_FRAMES = environment.count("PT_XLA_DEBUG_MAX_FRAME", 8)
_WARM_UP_STEPS = 10
_RULE = "=" * 80


def _block(prefix: str, lines: list[str]) -> str:
    return "\n" + "".join(f"{prefix}: {line}\n" for line in [_RULE, *lines, "-" * 80, _RULE])


def _analysis(kind: str, cause: list[str], graph: list[str], frames: list[str]) -> str:
    shown = frames[:_MAX_FRAMES] + ["." * 10] * (len(frames) > _MAX_FRAMES)
    sections = {
        f"{kind} Cause": cause,
        "Graph Info: ": graph,
        "Python Frame Triggered Execution: ": shown,
    }
    lines = [
        line
        for title, body in sections.items()
        if body
        for line in (title, *(f"  {text}" for text in body))
    ]
    return _block(f"{kind} Analysis", lines)


def _analysis_log() -> Log:
    return Log(environment.text("PT_XLA_DEBUG_FILE") or "STDERR")


def report_graph_break(frames: list[str]) -> None:
    _analysis_log().write(_analysis("Unexpected Execution", [_CAUSES[C.Cause.read]], [], frames))


class Analyses(Observer):
    """Explains compilations, and from level 2 on executions too."""

    def __init__(self, level: int) -> None:
        self._level, self._log = level, _analysis_log()

    def ran(self, run: C.Run) -> None:
        if replicas.local_rank() != 0:
            return
        cause, frames = [steps.reason_for_sync() or _CAUSES[run.cause]], python_frames()
        graph = [
            *([f"Graph Name: {run.name}"] if run.name else []),
            f"Graph Hash: {hash_text(run.hash)}",
            # Seeds and other run-time numbers travel together, as one more input.
            f"Number of Graph Inputs: {run.inputs + run.has_numbers}",
            f"Number of Graph Outputs: {run.outputs}",
        ]
        if run.missed:
            parts = ("Graph input", "Graph output", "Aliased Input", "Intermediate tensor")
            sizes = [
                f"{part} size: {size / 2**30:.6f} GB"
                for part, size in zip(parts, run.memory(), strict=True)
            ]
            is_dynamos = run.cause == C.Cause.compiled_call
            why = ["dynamo is compiling a FX graph to HLO"] if is_dynamos else cause
            self._log.write(
                _analysis("Compilation", why, graph, frames)
                + f"Computation hash: {hash_text(run.hash)}\n"
                + _block(
                    "Post Compilation Analysis", [*sizes, "Compiled program size: Unknown  GB"]
                )
            )
        if self._level >= 2:
            self._log.write(_analysis("Execution", cause, graph, frames))


class Advice(Observer):
    """Points out what is slow after each step, and where ops were not lowered at exit."""

    def __init__(self) -> None:
        self._log = Log(environment.text("PT_XLA_DEBUG_FILE") or "STDOUT")
        self._steps = 0
        self._unlowered: Counter[tuple[str, tuple[str, ...]]] = Counter()
        atexit.register(self._summarise)

    def met_unlowered(self, op: str, place: Place) -> None:
        self._unlowered[op, tuple(python_frames()[:_MAX_FRAMES])] += 1

    def ended_step(self) -> None:
        self._steps += 1
        for name, warm_up in (("CompileTime", _WARM_UP_STEPS), ("TransferFromDeviceTime", 0)):
            count = (metrics.metric_data(name) or (0,))[0]
            if self._steps > warm_up and 2 * count > self._steps:
                self._say(f"{name} too frequent: {count} counts during {self._steps} steps")
        if self._unlowered:
            self._say(f"Op(s) not lowered: {', '.join(sorted({op for op, _ in self._unlowered}))}")

    def _summarise(self) -> None:
        if self._unlowered:
            self._say("Unlowered Op usage summary")
        for (op, frames), count in self._unlowered.most_common():
            self._say(f"{op}, {count} times from:", *(f"  {frame}" for frame in frames))

    def _say(self, *lines: str) -> None:
        if replicas.local_rank() == 0:
            self._log.write("".join(f"pt-xla-profiler: {line}\n" for line in lines))


class MetricsLog(Observer):
    def __init__(self, path: str) -> None:
        self._log, self._steps = Log(path), 0

    def ended_step(self) -> None:
        if replicas.local_rank() == 0:
            text = f"[MetricsData; step={self._steps}]\n{metrics.report()}\n"
            self._log.write(text, ".0" if replicas.world_size() > 1 else "")
        self._steps += 1


def observers_in_the_environment() -> list[Observer]:
    observers: list[Observer] = []
    debug = environment.flag("PT_XLA_DEBUG")
    if level := environment.count("PT_XLA_DEBUG_LEVEL", 100 if debug else 0):
        observers.append(Analyses(level))
    if debug:
        observers.append(Advice())
    if path := environment.text("XLA_METRICS_FILE"):
        observers.append(MetricsLog(path))
    return observers
