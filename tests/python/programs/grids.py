"""Arrays that outgrow the caches: waves, specialised kernels, and shared sums and scatters."""

import math

import torch

from programs.sizes import extent
from programs.steps import Steps


class Grids(Steps):
    max_elements = 1_000_000

    def write(self):
        forms = [self.stencils, self.sums, self.scatters, self.transposes, self.any_steps]
        self.random.choices(forms, [3, 3, 4, 3, 1])[0]()

    def shape_of(self, elements):
        r = self.random
        inner = r.choice([[], [extent(r, 1500, 2)], [extent(r, 70), extent(r, 70, 2)]])
        return [elements // math.prod(inner) + r.randint(1, 9), *inner]

    def stencils(self):
        """Updates of windows. A second round has the same graph, with other offsets and factors."""
        r, team = self.random, self.random.choice([1, 1, 2, 3])
        self.execute(f"torch.set_num_threads({team})")
        shape = self.shape_of(560_000 * team)
        grids = [self.data(shape, torch.float32, dense=True) for _ in range(2)]
        margins = [min(r.choice([0, 1, 2, 5]), size - 1) for size in shape]
        updates = [(r.choice(grids), *r.choices(grids, k=2)) for _ in range(r.randint(2, 3))]

        def window(grid):
            starts = [r.randint(0, margin) for margin in margins]
            edges = zip(starts, shape, margins, strict=True)
            return f"{grid}[{', '.join(f'{at}:{at + n - margin}' for at, n, margin in edges)}]"

        for is_usual in (True, False)[: r.randint(1, 2)]:
            for target, first, second in updates:
                a, b = window(first), window(second)
                again, alpha = (a, 1) if is_usual else (window(first), r.randint(1, 2))
                update = f"({a} * {b} - {again}).add({again}.abs(), {alpha=}) + {window(second)}"
                self.execute(f"{window(target)}.copy_(({update}).clamp(-3, 3))")
            self.execute(f"read({grids[0]}.sum(0), {', '.join(grids)})")

    def sums(self):
        r = self.random
        self.choose_team()
        shape = self.shape_of(r.choices([140_000, 2_100_000], [5, 1])[0])
        if self.chance(0.3):
            # Images with their channels last.
            shape = [r.randint(2, 9), extent(r, 70, 60), extent(r, 70, 60), extent(r, 40, 20)]
        dtype = r.choice([torch.float32, torch.float32, torch.float64, torch.int32])
        x = self.data(shape, dtype, dense=self.chance(0.5))
        dims = list(range(len(shape)))
        dims = r.choice([dims, dims[:1], dims[:-1] or dims, dims[1:] or dims])
        options = [
            f"{x}.sum({dims})",
            f"({x} * {x}.roll(1, 0)).sum({dims})",
            f"({x} > 0).sum({dims})",
            f"{x}.argmax({dims[0]})",
            f"({x} + {x}.sum({dims}, keepdim=True)).amax({dims})",
        ]
        self.execute(f"read({r.choice(options)})")

    def scatters(self):
        r = self.random
        self.choose_team()
        shape, dtype = self.shape_of(40_000), r.choice([torch.float32, torch.float64, torch.int64])
        r.shuffle(shape)
        dim, targets, dense = r.randrange(len(shape)), extent(r, 90), self.chance(0.5)
        if self.chance(0.25):
            # Whole rows, as in an embedding's gradient.
            shape, dim = [extent(r, 3000, 1500), extent(r, 70, 30)], 0
        x = self.data([*shape[:dim], targets, *shape[dim + 1 :]], dtype, dense=dense)
        source = self.data(shape, dtype, dense=dense)
        rows = self.data([shape[dim]], torch.int64, 0, targets)
        places = self.data(shape, torch.int64, 0, targets)
        options = [
            f"{x}.index_add({dim}, {rows}, {source})",
            f"{x}.scatter({dim}, {places}, {source})",
            f"{x}.scatter_reduce({dim}, {places}, {source} % 2 * 2 - 1, 'prod')",
            f"{x}.scatter_add({dim}, {places}, {source})",
            f"{x}.scatter_reduce({dim}, {places}, {source}, '{r.choice(['amax', 'amin'])}')",
            f"{x}.movedim({dim}, 0).index_put(({rows},), {source}.movedim({dim}, 0), True)",
            f"{x}.gather({dim}, {places})",
        ]
        self.execute(f"read({r.choice(options)})")

    def transposes(self):
        r = self.random
        self.choose_team()
        shape = [*self.shape_of(r.choice([8_000, 60_000])), extent(r, 20)]
        x = self.data(shape, r.choice([torch.float32, torch.float64, torch.bfloat16, torch.int8]))
        y = f"{x}.permute({r.sample(range(len(shape)), len(shape))}).contiguous()"
        self.execute(f"read({y}{r.choice(['', ' * 2'])})")

    def any_steps(self):
        self.choose_team()
        self.data(self.shape_of(300_000), torch.float32)
        for _ in range(self.random.randint(3, 8)):
            self.step()
        self.execute(f"read({', '.join(self.names)})")

    def steps_along_a_dimension(self):
        return [self.view] * 3 + [self.reduce, self.shift]
