"""Tensors as NumPy's ``.npy`` files."""

import hashlib
import io
from pathlib import Path

import numpy as np
import torch

# NumPy has no other floats of these sizes, so it gets their bits, as it does from JAX.
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def _bits_of(dtype: torch.dtype) -> torch.dtype | None:
    if not dtype.is_floating_point or dtype in _NUMPY_FLOATS:
        return None
    return torch.uint8 if dtype.itemsize == 1 else torch.int16


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def write(path: Path, tensor: torch.Tensor) -> str:
    """Return the file's checksum."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    bits = _bits_of(tensor.dtype)
    array = tensor.view(bits).numpy().view(f"V{bits.itemsize}") if bits else tensor.numpy()
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    path.write_bytes(content.getbuffer())
    return digest(content.getbuffer())


def parse(content: bytes, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    """The result is in NumPy's memory."""
    array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    bits = _bits_of(dtype)
    if bits and array.dtype.kind == "V":
        tensor = torch.from_numpy(array.view("u1" if bits.itemsize == 1 else "i2")).view(dtype)
    else:
        tensor = torch.from_numpy(array)
    if tensor.dtype != dtype or list(tensor.shape) != shape:
        raise ValueError(f"it holds {tensor.dtype}{list(tensor.shape)}, and not {dtype}{shape}")
    return tensor
