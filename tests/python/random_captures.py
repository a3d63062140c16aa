"""Random functions and modules that use Python's state, with and without `tarry.capture`.

    random_captures.py FIRST END [--jobs N]

A seed gives one program, which is run twice from the same start. Between calls its state is changed
at random, and after each the two runs must agree in their results, their state and what they have
printed. A program without effects must also be replayed once its state stops changing.
"""

import argparse
import collections
import contextlib
import io
import multiprocessing
import random
import sys
import textwrap
import types
import warnings
from importlib.machinery import ModuleSpec

import numpy as np
import torch

import tarry

SETUP = """
import collections, contextvars, dataclasses, enum, functools, itertools, operator, os, random
import threading, types, weakref
import numpy as np, torch
from torch import nn

def tensor(value):
    return torch.full((2,), float(value)).to("xla")

class Base:
    shared = 1
    def scaled(self, k=2, *, by=1): return self.shared * k + by

class Thing(Base):
    def __init__(self): self.a, self._hidden, self.t = 1, 2, tensor(1)
    @property
    def hidden(self): return self._hidden
    @hidden.setter
    def hidden(self, value): self._hidden = value
    def scaled(self, k=2): return super().scaled(k) + self.a
    @classmethod
    def of_class(cls): return cls.shared
    def __getitem__(self, i): return self.a + i
    def __len__(self): return abs(self._hidden)
    def __iter__(self):
        yield self.a
        yield from (self._hidden, 1)
    @functools.cached_property
    def once(self): return self.a

class Slotted:
    __slots__ = "a", "t"
    def __init__(self): self.a, self.t = 1, tensor(2)

class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

class Fallback:
    def __init__(self): self.table = {"a": 3}
    def __getattr__(self, name): return self.table.get(name, 0)

@dataclasses.dataclass
class Record:
    a: int
    t: object

class Mode(enum.Enum):
    ONE, TWO = 1, 2

Pair = collections.namedtuple("Pair", "a b")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.extra = 1, None
        self.w = nn.Parameter(tensor(1))
        self.register_buffer("b", tensor(0))
        self.layers = nn.Sequential(nn.Identity(), nn.ReLU())
    def forward(self, x):
        y = self.layers(x * self.w + self.b) + self.k + self.training
        return y if self.extra is None else y + self.extra

def make_cell():
    held = 1
    def get(): return held
    def put(value):
        nonlocal held
        held = value
    return get, put

@functools.lru_cache
def remembered(): return [G]

@contextlib.contextmanager
def raised(thing):
    thing.a += 1
    try: yield
    finally: thing.a -= 1

def imported():
    from program import G
    from . import path
    return G + len(path.sep)

def helper(k=1, *, by=0): return k + by

G, T = 1, tensor(3)
thing, other, slotted, fallback, net = Thing(), Thing(), Slotted(), Fallback(), Net()
dotted, record, pair, mode = Dotted(a=1), Record(1, tensor(1)), Pair(1, [2]), Mode.ONE
space = types.SimpleNamespace(a=1, inner=types.SimpleNamespace(rows=[[1, 2], {"k": 3}]))
table, items, members = {"a": 1, "b": 2}, [1, 2, 3], {1, 2}
ordered, queue = collections.OrderedDict(a=1, b=2), collections.deque([1, 2], 3)
counts, by_object, by_class = collections.defaultdict(int, a=1), {thing: 1}, {Thing: 1}
get, put = make_cell()
bound, partial, reference = thing.scaled, functools.partial(helper, 2, by=1), weakref.ref(other)
local, variable = threading.local(), contextvars.ContextVar("variable", default=1)
host, array, rng, ticks = torch.ones(2), np.ones(2), random.Random(0), itertools.count()
torch_rng, numpy_rng = torch.Generator().manual_seed(0), np.random.default_rng(0)
log, hooks, kinds = [], [], (Thing,)
os.environ["RANDOM_CAPTURES"] = "1"
optimizer = OPTIMIZER(net.parameters(), 0.125)
"""
OPTIMIZERS = ["SGD", "SGD", "Adam", "RMSprop"]

# By what they share: ways to read a number, and statements that change it. `{n}` is a small number.
NUMBERS = [
    (["G", "globals_of.G"], ["G = {n}", "G += 1"]),
    (
        ["thing.a", "thing[1]", "vars(thing)['a']", "sum(thing)", "thing.scaled()", "bound(1)"],
        ["thing.a = {n}", "thing.a += 1", "thing.__dict__['a'] = {n}", "thing = Thing()"],
    ),
    (["thing.hidden", "len(thing)", "bool(thing)"], ["thing.hidden = {n}", "thing._hidden -= 1"]),
    (
        ["getattr(thing, 'late', 5)", "hasattr(thing, 'late')", "len(vars(thing))"],
        ["thing.late = {n}", "vars(thing).pop('late', 0)", "Base.late = {n}"],
    ),
    (
        ["thing.shared", "Thing.of_class()", "type(thing).shared", "thing.scaled(3)"],
        [
            "Base.shared = {n}",
            "Thing.shared = {n}",
            "thing.shared = {n}",
            "thing.scaled = lambda k=0: {n}",
            "Base.scaled = lambda self, k: {n}",
            "Base.scaled.__kwdefaults__ = dict(by={n})",
        ],
    ),
    (
        ["(thing is other)", "thing.a + other.a"],
        ["other = thing", "other = Thing()", "other.a = {n}"],
    ),
    (["slotted.a"], ["slotted.a = {n}", "slotted = Slotted()"]),
    (["dotted.a"], ["dotted.a = {n}", "dotted.update(a={n})"]),
    (["fallback.a", "fallback.b"], ["fallback.table['b'] = {n}", "fallback.a = {n}"]),
    (["record.a", "dataclasses.replace(record).a"], ["record.a = {n}"]),
    (["pair.a", "pair.b[0]", "len(pair[1])"], ["pair = Pair({n}, [1])", "pair.b[0] = {n}"]),
    (["mode.value", "(mode is Mode.ONE)"], ["mode = Mode.TWO", "mode = Mode.ONE"]),
    (
        ["space.inner.rows[0][-1]", "space.inner.rows[1]['k']", "len(repr(space))"],
        [
            "space.inner.rows[0].append({n})",
            "space.inner.rows[1]['k'] = {n}",
            "space.a = 10 ** {n}",
        ],
    ),
    (
        [
            "table['a']",
            "table.get('c', 4)",
            "('c' in table)",
            "len(table)",
            "sum(table.values())",
            "max(v for _, v in table.items())",
            "helper(**dict(k=table['a']))",
            "len('{{a}}'.format(**table))",
            "{{**table}}['b']",
            "ord(max('ab', key=table.get))",
        ],
        ["table['a'] = {n}", "table['c'] = {n}", "table.pop('c', 0)", "table |= dict(b={n})"],
    ),
    (
        [
            "items[0]",
            "items[-1]",
            "len(items)",
            "sum(items[1:])",
            "(2 in items)",
            "sorted(items)[0]",
            "sum(map(abs, items))",
            "sum(map(items.__getitem__, [0, -1]))",
            "items.count(*iter([1]))",
            "helper(*items[:1])",
            "(items == [1, 2, 3])",
            "sum(i * v for i, v in enumerate(items))",
            "functools.reduce(operator.add, items)",
            "sum(itertools.chain.from_iterable([items]))",
        ],
        ["items[0] = {n}", "items.append({n})", "items.reverse()", "items = [{n}, 1]"],
    ),
    (
        ["len(members)", "(3 in members)", "sum(filter(members.__contains__, range(4)))"],
        ["members.add({n})", "members.discard({n})"],
    ),
    (["next(iter(ordered.values()))"], ["ordered.move_to_end(next(iter(ordered)))"]),
    (
        ["queue[0]", "sum(queue)", "len(queue * 2)"],
        ["queue.append({n})", "queue.rotate()", "queue = collections.deque(queue, {n} + 1)"],
    ),
    (["isinstance(thing, (int, kinds))"], ["kinds = (Base,)", "kinds = (Slotted,)"]),
    (["counts['a']", "len(counts)"], ["counts['a'] += 1", "counts[{n}]"]),
    (["by_object.get(thing, 7)"], ["by_object[thing] = {n}", "thing = Thing()"]),
    (["by_class[type(thing)]"], ["by_class[Thing] = {n}"]),
    (["get()"], ["put({n})", "put(get() + 1)", "get, put = make_cell()"]),
    (
        ["helper()", "partial()"],
        ["helper.__defaults__ = ({n},)", "partial.keywords['by'] = {n}", "helper = lambda k=0: k"],
    ),
    (["getattr(helper, 'calls', 0)"], ["helper.calls = {n}"]),
    (["getattr(reference(), 'a', 9)"], ["other = Thing()", "other.a = {n}"]),
    (["getattr(local, 'a', 1)"], ["local.a = {n}"]),
    (["variable.get()", "variable.get(5)"], ["variable.set({n})"]),
    (["remembered()[0]"], ["remembered.cache_clear()", "remembered()[0] = {n}", "G = {n}"]),
    (["thing.once"], ["vars(thing).pop('once', 0)", "thing.a = {n}"]),
    (["imported()", "getattr(globals_of, 'late', 2)"], ["G = {n}", "globals_of.late = {n}"]),
    (["int(os.environ['RANDOM_CAPTURES'])"], ["os.environ['RANDOM_CAPTURES'] = '{n}'"]),
    (["host.sum().item()", "host[0]"], ["host.add_(1)", "host.numpy()[0] = {n}"]),
    (["optimizer.param_groups[0]['lr']"], ["optimizer.param_groups[0]['lr'] = {n} / 16"]),
    (["given['a']", "len(given)"], ["given['a'] = {n}", "given = dict(a={n}, t=tensor(1))"]),
]
TENSORS = [
    (
        ["T", "T[0]", "T.view(*T.shape)"],
        ["T = tensor({n})", "T = T + 1", "T.add_(1)", "T = thing.t", "T = x"],
    ),
    (["thing.t"], ["thing.t = tensor({n})", "thing.t = thing.t - x.detach()", "thing.t.neg_()"]),
    (
        ["slotted.t", "record.t"],
        ["slotted.t = record.t", "record.t = tensor({n})", "slotted.t += 1"],
    ),
    (["given['t']"], ["given['t'] = tensor({n})", "given['t'].mul_(-1)", "given['t'] = T"]),
    (["host.to('xla')"], ["host.mul_(-1)", "host = torch.full((2,), {n}.0)"]),
    (
        ["net(x)", "net.forward(x)", "sum(net.parameters())"],
        [
            "net.k = {n}",
            "net.train(not net.training)",
            "net.extra = tensor({n})",
            "net.b = tensor({n})",
            "net.w.data = tensor({n})",
            "net.layers[0] = nn.Threshold({n}, 1)",
            "net.layers[1].forward = lambda y: y - {n}",
            "hooks.append(net.layers.register_forward_hook(lambda _, __, y: y + {n}))",
            "hooks.append(net.layers[0].register_forward_pre_hook(lambda *_: log.append(1)))",
            "hooks.append(net.w.register_hook(lambda grad: grad * {n}))",
            "hooks.append(optimizer.register_step_pre_hook(lambda *_: log.append(2)))",
            "hooks and hooks.pop().remove()",
            "net.zero_grad()",
        ],
    ),
]
# No guard can see what these read.
UNPREDICTABLE = [
    "rng.randrange(3)",
    "next(ticks)",
    "float(array[0])",
    "sum(map(rng.randrange, [3]))",
    "int(numpy_rng.integers(3))",
    "torch.randint(3, (), generator=torch_rng).item()",
    "torch.randint(3, ()).item()",
    "int(x.sum().item())",
]
EFFECTS = [
    "print(G)",
    "log.append(len(log))",
    "array[0] += 1",
    "log.append(y.detach())",
    "list(map(log.append, [G]))",
]
RESULTS = [
    "y",
    "y, x, thing",
    "Record(G, y)",
    "dict(y=y, same=[y, y], items=items)",
    "Pair(y, list(items))",
    "types.SimpleNamespace(y=y, mode=mode)",
]
ASSIGNED = (
    "G, T, thing, other, slotted, pair, mode, table, items, queue, kinds, get, put, helper, host"
)
STATE = [
    "G",
    "T",
    "thing",
    "other",
    "slotted",
    "fallback",
    "dotted",
    "record",
    "pair",
    "mode",
    "space",
    "table",
    "items",
    "members",
    "ordered",
    "queue",
    "counts",
    "host",
    "array",
    "log",
    "given",
    "x",
    "hooks_left",
    "net_state",
    "optimizer_state",
]


def program_of(seed):
    """Return its source, the statement before each call, and whether it has no effects."""
    rng = random.Random(seed)
    groups = rng.sample(NUMBERS, rng.randint(1, 3)) + rng.sample(TENSORS, rng.randint(0, 2))
    is_pure, trains = rng.random() < 0.5, rng.random() < 0.25
    groups += [TENSORS[-1], NUMBERS[-2]] * trains

    def change():
        return rng.choice(rng.choice(groups)[1]).format(n=rng.randint(0, 3))

    def use():
        group = rng.choice(groups)
        read = rng.choice(group[0]).format()
        if not is_pure and rng.random() < 0.1:
            read = rng.choice(UNPREDICTABLE)
        if group in TENSORS or rng.random() < 0.6:
            return f"y = y + {read}"
        return f"if {read} > 1:\n    y = -y"

    def statement():
        if not is_pure and rng.random() < 0.3:
            return rng.choice(EFFECTS) if rng.random() < 0.2 else change()
        form = rng.choice(["{}"] * 5 + [
            "for _ in range(2):\n{}",
            "with raised(thing):\n{}",
            "try:\n{}\n    table['absent']\nexcept KeyError:\n    y = y + 1",
            "def inner():\n    nonlocal y\n{}\ninner()",
        ])  # fmt: skip
        return form.format(use() if form == "{}" else textwrap.indent(use(), "    "))

    lines = ["y = x * 2", *(statement() for _ in range(rng.randint(1, 5)))]
    if trains:
        step = ["(y * net(x)).sum().backward()", "optimizer.step()", "optimizer.zero_grad()"]
        lines += [*step, "y = y.detach()"]
    body = "\n".join([f"global {ASSIGNED}", *lines, f"return {rng.choice(RESULTS)}"])
    if rng.random() < 0.5:
        definition = f"def function(x, given):\n{textwrap.indent(body, '    ')}"
    else:
        method = f"def forward(self, x, given):\n{textwrap.indent(body, '    ')}"
        definition = f"class Top(nn.Module):\n{textwrap.indent(method, '    ')}\nfunction = Top()"
    setup = SETUP.replace("OPTIMIZER", f"torch.optim.{rng.choice(OPTIMIZERS)}")
    changes = [change() if rng.random() < 0.3 else "" for _ in range(rng.randint(4, 12))]
    return setup, definition, changes, is_pure


class Close:
    """A compiled program may round otherwise than its ops do."""

    def __init__(self, tensor):
        self.values = np.array(tensor.tolist())

    def __eq__(self, other):
        return np.allclose(self.values, other.values, 1e-4, 1e-4, equal_nan=True)

    def __repr__(self):
        return str(self.values)


def plain(value, seen):
    """What a program could tell of a value, with which of its parts are the same object."""
    if isinstance(value, bool | int | float | str | types.NoneType):
        return repr(value)
    if isinstance(value, types.FunctionType | type):
        return value.__name__
    if id(value) in seen:
        return "again", seen[id(value)][0]
    if not isinstance(value, tuple):
        seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        grad = value.grad if value.is_leaf else None
        return value.requires_grad, Close(value), plain(grad, seen)
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return [(plain(key, seen), plain(each, seen)) for key, each in value.items()]
    if isinstance(value, list | tuple | set | collections.deque):
        return type(value).__name__, [plain(each, seen) for each in value]
    if hasattr(type(value), "__slots__"):
        return [plain(getattr(value, name), seen) for name in value.__slots__]
    return type(value).__name__, plain(dict(vars(value)), seen)


def run(setup, definition, changes, wrap):
    """Return what each call returned, printed and left behind, and whether it was replayed."""
    module = types.ModuleType("program")
    names = vars(module)
    names.update(contextlib=contextlib, globals_of=module, __package__="os")
    module.__spec__ = ModuleSpec("os.program", None)
    sys.modules["program"] = module
    exec(setup + definition + "\ngiven, x = dict(a=1, t=tensor(2)), tensor(0)", names)
    torch.manual_seed(0)
    function, outcomes, replayed = wrap(names["function"]), [], []
    for i, change in enumerate(changes):
        printed, before = io.StringIO(), tarry.metrics.counter_value("CaptureReplay")
        with contextlib.redirect_stdout(printed):
            try:
                exec(f"x = tensor({i % 3})\n{change}", names)
                result = function(names["x"], names["given"])
            except (AttributeError, KeyError, RuntimeError, TypeError) as error:
                result = type(error).__name__
        replayed.append(tarry.metrics.counter_value("CaptureReplay") != before)
        names["hooks_left"] = len(names["hooks"])
        names["net_state"] = [dict(names["net"].named_parameters()), names["net"].b, names["net"].k]
        names["optimizer_state"] = names["optimizer"].state_dict()
        state = [names["get"](), names["variable"].get(), *(names[each] for each in STATE)]
        outcomes.append((plain([result, *state], {}), printed.getvalue()))
    return outcomes, replayed


def check(seed):
    """Return how many calls were replayed."""
    setup, definition, changes, is_pure = program_of(seed)
    listing = f"seed {seed}:\n{definition}\nchanges: {changes}"
    want, _ = run(setup, definition, changes, tarry.compile)
    got, replayed = run(setup, definition, changes, tarry.capture)
    for i, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        differences = [(a, b) for a, b in zip(ours[0][1], theirs[0][1], strict=True) if a != b]
        assert ours == theirs, f"call {i} differs: {differences}\n{listing}"
    if is_pure:
        with tarry.explain() as report:
            _, steady = run(setup, definition, [""] * 3, tarry.capture)
        assert steady[-1], f"it is not replayed\n{listing}\n{report}"
    return sum(replayed)


def check_quietly(seed):
    warnings.simplefilter("ignore")
    try:
        return check(seed)
    except AssertionError as error:
        print(error, end="\n\n", flush=True)
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the seeds")
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        outcomes = pool.map(check_quietly, range(args.first, args.end), 20)
    failures, replays = outcomes.count(None), sum(filter(None, outcomes))
    print(f"{len(outcomes) - failures} of {len(outcomes)} programs agree, with {replays} replays")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
