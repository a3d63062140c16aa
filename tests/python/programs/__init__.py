"""Seeded random programs, which `random_programs.py` runs on the device and in eager.

A program is a list of lines of Python. Its values are small integers in every dtype, so that
results are exact in any order of summation, and are compared bit for bit.

| Module | Job |
|---|---|
| `scope`, `workers`, `doors` | What a line can call |
| `program`, `sizes` | Writing lines, and drawing extents and strides |
| `steps`, `products`, `convolutions`, `attention`, `grids`, `threads`, `captures` | The kinds |
| `meshes` | The kind whose tensors are sharded over four devices |
| `kinds` | Which kind a seed gets |
| `faults` | Comparing with eager, and shrinking a failure |
"""
