"""Tensors as NumPy's ``.npy`` files."""

import hashlib
import io
import math
import tokenize
from pathlib import Path

import numpy as np
import torch

# NumPy has no other floats of these sizes, so it gets their bits, as it does from JAX.
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
# NumPy parses a header as Python. That of 64 dimensions takes less than half of this.
MAX_HEADER_BYTES = 1024


def _bits_of(dtype: torch.dtype) -> torch.dtype | None:
    if not dtype.is_floating_point or dtype in _NUMPY_FLOATS:
        return None
    return torch.uint8 if dtype.itemsize == 1 else torch.int16


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    bits = _bits_of(tensor.dtype)
    return tensor.view(bits).numpy().view(f"V{bits.itemsize}") if bits else tensor.numpy()


def obstacle(tensor: torch.Tensor) -> str | None:
    """Say why no file can hold the tensor, if none can."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {kind.__name__}, a tensor subclass that Tarry could not unwrap"
    if tensor.is_nested:
        return "is a nested tensor"
    if tensor.layout != torch.strided:
        return f"has the layout {tensor.layout}"
    if tensor.is_meta:
        return "is on the meta device, and has no values"
    try:
        _as_array(torch.empty(0, dtype=tensor.dtype, device="cpu"))
    except TypeError:
        return f"has the dtype {tensor.dtype}, which NumPy lacks"
    return None


def write(path: Path, tensor: torch.Tensor) -> str:
    """Return the file's checksum."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    content = io.BytesIO()
    np.save(content, _as_array(tensor), allow_pickle=False)
    path.write_bytes(content.getbuffer())
    return digest(content.getbuffer())


def _check_header(content: bytes) -> None:
    """NumPy allocates what a header claims before it reads any element."""
    file = io.BytesIO(content[:MAX_HEADER_BYTES])
    formats = np.lib.format
    is_first_version = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    try:
        shape, _, dtype = read(file)
    except (ValueError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise ValueError(f"it has no header within the limit of {MAX_HEADER_BYTES} bytes") from None
    claimed, held = math.prod(shape) * dtype.itemsize, len(content) - file.tell()
    if not dtype.hasobject and (claimed > held or not all(0 <= n < 2**63 for n in shape)):
        raise ValueError(f"its header claims {dtype}{list(shape)}, past the limit of its size")


def parse(content: bytes, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    """The result is in NumPy's memory."""
    _check_header(content)
    array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    bits = _bits_of(dtype)
    if bits and array.dtype.kind == "V":
        tensor = torch.from_numpy(array.view("u1" if bits.itemsize == 1 else "i2")).view(dtype)
    else:
        tensor = torch.from_numpy(array)
    if tensor.dtype != dtype or list(tensor.shape) != shape:
        raise ValueError(f"it holds {tensor.dtype}{list(tensor.shape)}, and not {dtype}{shape}")
    return tensor
