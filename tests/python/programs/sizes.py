"""Random extents and strides, of the kinds at which tuned loops change their course."""

import math

# Elements in the widest vector of floats.
LANES = 16


def extent(r, most, least=1):
    """Any magnitude is as likely as another. The least, and whole vectors, are more likely."""
    luck = r.random()
    if luck < 0.12:
        return least
    size = round(math.exp(r.uniform(math.log(least), math.log(most))))
    if luck < 0.35 and size >= LANES:
        size = size // LANES * LANES + r.choice([0, 0, 0, -1, 1])
    return min(max(size, least), most)


def extents(r, limits, least_product, most_product):
    while True:
        sizes = [extent(r, most) for most in limits]
        if least_product <= math.prod(sizes) <= most_product:
            return sizes


def row_major(shape):
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]


def memory_order(r, rank):
    """The dimensions from the outermost: in order, channels last, transposed, or shuffled."""
    dims = list(range(rank))
    channels_last, transposed = dims[:1] + dims[2:] + dims[1:2], dims[:-2] + dims[-2:][::-1]
    return r.choices([dims, channels_last, transposed, r.sample(dims, rank)], [4, 3, 2, 1])[0]


def layout(r, shape):
    """Return strides and an offset. Rows may have gaps, and a dimension may repeat."""
    has_gaps, repeats, is_wild = r.random() < 0.15, r.random() < 0.05, r.random() < 0.5
    strides, step = [0] * len(shape), 2 if r.random() < 0.05 else 1
    for d in reversed(memory_order(r, len(shape))):
        if shape[d] == 1:
            # Nothing ever steps along it, so any stride is legal.
            strides[d] = r.choice([0, 1, 2, 3, step + 1, 1024]) if is_wild else step
        elif not (repeats and r.random() < 0.5):
            strides[d] = step
            step *= shape[d] + (r.randint(0, 3) if has_gaps else 0)
    return strides, r.randint(1, 40) if r.random() < 0.15 else 0
