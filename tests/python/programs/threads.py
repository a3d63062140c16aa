"""Programs whose lines are dealt out to several threads, which share and hand over tensors."""

import torch

from programs.convolutions import Convolutions
from programs.doors import tensor_names
from programs.products import Products
from programs.program import Program
from programs.steps import Steps


class Dealt(Program):
    """Notes what each line uses and changes: names, and the storages behind them."""

    def __init__(self, random):
        super().__init__(random)
        self.dealt, self.thread, self.threads = [], 0, random.randint(2, 4)
        self.restlessness = random.choice([0.15, 0.5, 1])
        # Each is kept, so that no later storage takes its address.
        self.storages = {}

    def finish(self):
        return self.dealt, super().finish()[1]

    def states(self, line):
        alive = [name for name in tensor_names(line) if name in self.scope.names]
        return {name: (self[name]._version, self[name].requires_grad) for name in alive}

    def storage_of(self, name):
        storage = self[name].untyped_storage()
        return self.storages.setdefault(storage.data_ptr(), (f"s{name[1:]}", storage))[0]

    def execute(self, line):
        before = self.states(line)
        super().execute(line)
        after = self.states(line)
        if line.startswith("torch.set_num_threads"):
            self.dealt.append(line)
            return
        kept = sorted(before.keys() & after.keys())
        uses = {*kept, *map(self.storage_of, kept)}
        changes = before.keys() ^ after.keys()
        changes |= {self.storage_of(name) for name in kept if before[name] != after[name]}
        if self.chance(self.restlessness):
            if self.chance(0.1):
                self.dealt.append(f"retire({self.thread})")
            self.thread = self.random.randrange(self.threads)
        uses, changes = " ".join(sorted(uses)), " ".join(sorted(changes))
        self.dealt.append(f"on({self.thread}, {line!r}, {uses=}, {changes=})")


class DealtSteps(Dealt, Steps):
    def steps_along_a_dimension(self):
        return [*super().steps_along_a_dimension(), self.bad_request]

    def bad_request(self, x, dim, size):
        """It must fail on its own thread, and cost no other line its result."""
        index = self.data([2], torch.int64, size, size + 3, dense=True)
        self.names.remove(index)
        computed = self.random.choice([index, f"{index} + 1"])
        self.execute(f"read(attempt(lambda: {x}.index_select({dim}, {computed}).cpu()))")


class DealtProducts(Dealt, Products):
    def evaluate(self, expression, a, b):
        self.read_repeatedly(expression, b)


class DealtConvolutions(Dealt, Convolutions):
    pass


def threads(random):
    return random.choices([DealtSteps, DealtProducts, DealtConvolutions], [2, 1, 1])[0](random)
