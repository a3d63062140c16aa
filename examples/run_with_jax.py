"""Run a folder that Tarry saved, with JAX and without PyTorch.

python examples/run_with_jax.py FOLDER input0.npy [input1.npy ...]

A model that draws random numbers gets a new seed in each run, unless one more input gives it.
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend, get_compile_options

jax.config.update("jax_enable_x64", True)


def run(folder: Path, arguments: list[Any]) -> list[Any]:
    meta = json.loads((folder / "functions/forward.meta").read_text())
    backend = get_backend()
    device = backend.devices()[0]

    def parameter(location: dict[str, Any], dtype: str) -> Any:
        if location["type_"] == "input_arg":
            if location["name"] == "seed" and location["position"] >= len(arguments):
                return np.random.default_rng().integers(2**63)
            return arguments[location["position"]]
        is_constant = location["type_"] == "constant"
        file = f"constants/{location['position']}" if is_constant else f"data/{location['name']}"
        return np.load(folder / file).view(jax.numpy.dtype(dtype))

    pairs = zip(meta["input_locations"], meta["input_signature"], strict=True)
    inputs = [jax.device_put(parameter(where, what["dtype"]), device) for where, what in pairs]
    text = (folder / "functions/forward.mlir").read_text()
    program = backend.compile_and_load(text, [device], get_compile_options(1, 1))
    return [np.asarray(result) for result in program.execute(inputs)]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for result in run(Path(sys.argv[1]), [np.load(path) for path in sys.argv[2:]]):
        print(json.dumps(result.tolist()))
