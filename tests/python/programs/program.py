"""What every kind of program is written with."""

from programs import sizes
from programs.scope import Scope


class Program:
    """Writes its lines while it runs them in eager, which tells it every shape."""

    def __init__(self, random):
        self.random, self.scope = random, Scope()
        self.lines, self.names = [], []

    def write(self):
        """Execute the lines of one program."""
        raise NotImplementedError

    def finish(self):
        """Return the lines, and what they read in eager, or None if that is yet to be found."""
        with self.scope:
            self.write()
        return self.lines, self.scope.reads()

    def __getitem__(self, name):
        return self.scope.names[name]

    def chance(self, probability):
        return self.random.random() < probability

    def execute(self, line):
        self.lines.append(line)
        self.scope.execute(line)

    def define(self, expression):
        self.names.append(f"t{len(self.lines)}")
        self.execute(f"{self.names[-1]} = {expression}")
        return self.names[-1]

    def delete(self, name):
        self.names.remove(name)
        self.execute(f"del {name}")

    def data(self, shape, dtype, low=-3, high=4, dense=False, zeros=True):
        """Define a tensor of integers from `low` to before `high`, in any layout."""
        strides, offset = (sizes.row_major(shape), 0) if dense else sizes.layout(self.random, shape)
        seed = self.random.randrange(1000)
        arguments = f"{list(shape)}, {dtype}, {low}, {high}, {seed}, {strides}, {offset}"
        return self.define(f"data({arguments}{'' if zeros else ', zeros=False'})")

    def choose_team(self):
        """The number of threads decides how a routine shares out its work."""
        self.execute(f"torch.set_num_threads({self.random.choice([1, 2, 2, 3, 4])})")

    def read_gradients(self, expression, inputs, roundings=0):
        wanted = self.random.sample(inputs, self.random.randint(1, len(inputs)))
        wanted = inputs if self.chance(0.6) else wanted
        for name in wanted:
            self.execute(f"{name}.requires_grad_()")
        y = self.define(expression)
        order = sizes.memory_order(self.random, self[y].dim())
        self.execute(f"read({y}, *gradients({y}, [{', '.join(wanted)}], {order}), {roundings=})")

    def read_repeatedly(self, expression, weight):
        """Enough times for the weight to stay packed, and again after changing it."""
        for _ in range(5):
            self.execute(f"read({expression})")
        if not may_overlap_itself(self[weight]):
            self.execute(self.random.choice([f"{weight}.neg_()", f"{weight}[-1].fill_(1)"]))
            self.execute(f"read({expression})")


def may_overlap_itself(tensor):
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False
