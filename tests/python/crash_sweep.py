"""Calls every op, and every method of tensors and storages, on the device, and reports crashes.

The device's `data_ptr` is no address, so whatever reads through it dies. This process never uses
the device. It forks children, each of which makes calls until one of them kills it.

    python crash_sweep.py methods [PATTERN]
    python crash_sweep.py ops [PATTERN] [SHARE] [SEED]
"""

import contextlib
import copy
import itertools
import json
import mmap
import os
import pickle
import random
import re
import resource
import signal
import sys
import tempfile
import warnings

import numpy as np
import schema_arguments
import torch
import torch._dynamo  # decompositions need it, and each child would import it again
from torch.utils._pytree import tree_leaves

import tarry

# These name files, talk to other processes, or hold raw pointers.
LEFT_OUT = re.compile(
    r"c10d|symm_mem|_dtensor|profiler|debugprims|from_file|::save|::_?print"
    # On the CPU too, these write past outputs of the wrong shape, and only sometimes die of it.
    r"|_cumm(ax|in)_helper"
)
CPU_SECONDS_PER_JOB = 10
SECONDS_PER_JOB = 120
MOST_CRASHES_ON_THE_CPU = 4


class Progress:
    """What the child is doing, in memory that its parent reads after it has died."""

    def __init__(self):
        self.memory = mmap.mmap(-1, 1 << 14)

    def write(self, *state):
        self.memory.seek(0)
        pickle.dump(state, self.memory)

    def read(self):
        return pickle.loads(self.memory)


def in_child(work):
    """Return the signal that killed the child, if one did."""
    if not (child := os.fork()):
        try:
            silence = os.open(os.devnull, os.O_WRONLY)
            os.dup2(silence, 1), os.dup2(silence, 2)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code <= 0, "The sweep itself raised"
    return signal.Signals(-code).name if code else None


def read_all(values):
    for value in tree_leaves(values):
        if isinstance(value, torch.Tensor | torch.UntypedStorage):
            value.cpu() if value.device.type == "xla" else value.clone()


@contextlib.contextmanager
def errors_allowed():
    with contextlib.suppress(Exception):
        yield
    with contextlib.suppress(Exception):
        tarry.sync(wait=True)


def sweep(jobs):
    """Run each `job(on_cpu, on_device)`, which calls one of the two before each of its calls.

    `on_cpu(key)` is false for a call that has crashed there, and is then not ours to make.
    """
    progress, names, crashes, forbidden = Progress(), list(jobs), {}, set()
    counts = np.frombuffer(mmap.mmap(-1, len(names)), np.uint8)

    def run(start, end):
        for i in range(start, end):

            def on_cpu(key, i=i):
                progress.write(i, key, None)
                return (i, key) not in forbidden

            def on_device(description, i=i):
                progress.write(i, None, description)
                counts[i] = 1

            on_cpu(None)
            signal.alarm(SECONDS_PER_JOB), signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_JOB)
            jobs[names[i]](on_cpu, on_device)

    start = 0
    while in_child(lambda start=start: run(start, len(names))):
        start = progress.read()[0]
        # An earlier job may have damaged the heap, so this one runs alone.
        for _ in range(MOST_CRASHES_ON_THE_CPU):
            if not (death := in_child(lambda start=start: run(start, start + 1))):
                break
            _, key, description = progress.read()
            if description:
                crashes[names[start]] = f"{death} with {description}"
                print(names[start], crashes[names[start]], file=sys.stderr, flush=True)
                break
            forbidden.add((start, key))
        start += 1
    return {"called": int(counts.sum()), "crashes": crashes}


def placements(recipes):
    """All on the device; each argument alone there; and each alone on the CPU."""
    movable = [i for i, r in enumerate(recipes) if re.search("Tensor|Device|Storage", repr(r))]
    chosen = [movable, *([i] for i in movable), *([j for j in movable if j != i] for i in movable)]
    for group in dict.fromkeys(tuple(group) for group in chosen if group):
        yield ["xla" if i in group else "cpu" for i in range(len(recipes))]


def op_job(name, seed):
    namespace, packet, overload = re.fullmatch(r"(\w+)::(\w+)\.?(\w*)", name).groups()

    def job(on_cpu, on_device):
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        # Ops with a CPU kernel all go through the recorder, so the others get the longer search.
        trials = 30 if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU") else 120
        try:
            worked, raised = schema_arguments.search(op, random.Random(name + seed), trials, on_cpu)
        except schema_arguments.Unsupported:
            return
        for number, recipes in enumerate(worked or raised):
            # Some kernels return a tensor that cannot be read.
            if not on_cpu(f"reading {number}"):
                continue
            with errors_allowed():
                read_all(schema_arguments.call(op, recipes, ["cpu"] * len(recipes)))
            for devices in itertools.islice(placements(recipes), 1 if number else None):
                on_device(f"{recipes} on {devices}")
                with errors_allowed():
                    read_all(schema_arguments.call(op, recipes, devices))

    return job


def op_jobs(pattern="", share="1", seed="0"):
    names = [
        name
        for name in sorted(torch._C._dispatch_get_all_op_names())
        if re.search(pattern, name) and not LEFT_OUT.search(name) and has_schema(name)
    ]
    sample = random.Random(seed).sample(names, round(len(names) * float(share)))
    return {name: op_job(name, seed) for name in sorted(sample)}


def has_schema(name):
    try:
        torch._C._dispatch_find_schema_or_throw(*name.partition(".")[::2])
    except RuntimeError:
        return False
    return True


def ramp(device):
    return torch.arange(8.0).to(device)


def scratch_file():
    """It holds a storage of `ramp`'s size, as `_write_file` writes it."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    file.write((8).to_bytes(8, "little") + bytes(32)), file.seek(0)
    return file


RECEIVERS = {
    "Tensor": ramp,
    "UntypedStorage": lambda device: ramp(device).untyped_storage(),
    "TypedStorage": lambda device: ramp(device).storage(),
}
# Each takes the device, and a function that makes something like the receiver on a device.
ARGUMENTS = [
    lambda device, like: (),
    lambda device, like: (1,),
    lambda device, like: (1, 1),
    lambda device, like: (slice(1, 3),),
    lambda device, like: (slice(1, 3), 1),
    lambda device, like: (torch.float32,),
    lambda device, like: (lambda *values: 1,),
    lambda device, like: (like(device),),
    lambda device, like: (like("cpu"),),
    lambda device, like: (like(device), lambda *values: 1),
    lambda device, like: (like(device), like(device), lambda *values: 1),
    lambda device, like: (ramp(device).untyped_storage(), 0, (2,), (1,)),
]
# These take numbers for pointers or descriptors, or files. FUNCTIONS has those that can be tried.
LEFT_OUT_METHODS = re.compile(
    r"weak_|_new_shared|_new_using|_share_filename|_ipc|_cdata|_addr|_expired|_file$|__del|__class"
)
# What takes a tensor or a storage without being its method.
FUNCTIONS = {
    "numpy.asarray": np.asarray,
    "numpy.array of a list": lambda x: np.array([x, x]),
    "numpy.from_dlpack": np.from_dlpack,
    "numpy ufunc": lambda x: np.ones(8) + x,
    "memoryview": lambda x: bytes(memoryview(x)),
    "bytes": bytes,
    "list": list,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": lambda x: torch.save(x, scratch_file()),
    "legacy save": lambda x: torch.save(x, scratch_file(), _use_new_zipfile_serialization=False),
    "_write_file": lambda x: x._write_file(scratch_file(), True, True, 4),
    "_set_from_file": lambda x: x._set_from_file(scratch_file(), 0, True, 4),
    "jit.save": lambda x: torch.jit.save(torch.jit.trace(lambda y: y + x, x), "module"),
    "tensor": torch.tensor,
    "tensor on the CPU": lambda x: torch.tensor(x, device="cpu"),
    "tensor of a list": lambda x: torch.tensor([x[0], x[1]]),
    "as_tensor": torch.as_tensor,
    "asarray": torch.asarray,
    "frombuffer": lambda x: torch.frombuffer(x, dtype=torch.uint8).clone(),
    "Tensor": lambda x: torch.Tensor(x).clone(),
    "UntypedStorage": torch.UntypedStorage,
    "UntypedStorage of a list": lambda x: torch.UntypedStorage([1, 2], device=x.device),
    "from_dlpack": lambda x: torch.from_dlpack(x).clone(),
    "to_dlpack": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).clone(),
    "_C._to_dlpack": lambda x: torch.from_dlpack(torch._C._to_dlpack(x)).clone(),
    "_C._to_dlpack_versioned": lambda x: torch.from_dlpack(torch._C._to_dlpack_versioned(x)) + 1,
    "index of a CPU tensor": lambda x: torch.ones(9)[x.long()],
    "assignment to a CPU tensor": lambda x: torch.ones(8).__setitem__(slice(None), x),
    "size from a tensor": lambda x: torch.ones(x[2].long()),
    "generator state": lambda x: torch.Generator().set_state(x.byte()),
    "nested tensor": lambda x: torch.nested.nested_tensor([x, x], device="cpu"),
    "swap_tensors": lambda x: torch.utils.swap_tensors(x, ramp("cpu")),
    "script tolist": lambda x: torch.jit.CompilationUnit(
        "def f(x: Tensor) -> List[float]:\n  y: List[float] = x.tolist()\n  return y"
    ).f(x),
    "script print": lambda x: torch.jit.CompilationUnit("def f(x: Tensor):\n  print(x)").f(x),
    "script pickle": lambda x: torch._C._pickle_save(x),
    "zip record": lambda x: torch._C.PyTorchFileWriter(scratch_file()).write_record("a", x, 32),
}


def calls_job(calls):
    def job(on_cpu, on_device):
        for number, call in enumerate(calls):
            if not on_cpu(number):
                continue
            with errors_allowed():
                call("cpu", "cpu")
            for devices in (("xla", "xla"), ("cpu", "xla")):
                on_device(f"call {number} on {devices}")
                with errors_allowed():
                    read_all(call(*devices))

    return job


def method_jobs(pattern=""):
    def method_call(like, name, arguments):
        def call(first, others):
            found = getattr(receiver := like(first), name)
            return receiver, found(*arguments(others, like)) if callable(found) else found

        return call

    def function_call(like, function):
        return lambda first, others: function(like(first))

    jobs = {}
    for kind, like in RECEIVERS.items():
        for name in dir(like("cpu")):
            # The op sweep has the methods that are ops.
            is_op = kind == "Tensor" and name != "set_" and hasattr(torch.ops.aten, name)
            if not is_op and not LEFT_OUT_METHODS.search(name):
                jobs[f"{kind}.{name}"] = calls_job([method_call(like, name, a) for a in ARGUMENTS])
        for name, function in FUNCTIONS.items():
            jobs[f"{name} ({kind})"] = calls_job([function_call(like, function)])
    return {name: job for name, job in jobs.items() if re.search(pattern, name)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        jobs = {"ops": op_jobs, "methods": method_jobs}[sys.argv[1]](*sys.argv[2:])
        print(json.dumps(sweep(jobs), indent=1))
