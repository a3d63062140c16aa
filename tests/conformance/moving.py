"""Gives each side of a comparison its own copy of a sample."""

import copy

import torch
from accuracy import widened
from torch.nn.utils.rnn import PackedSequence


class Mover:
    """Copies tensors to a device, with their strides and whatever storage they share."""

    def __init__(self, device):
        self.device, self._storages, self._tensors = device, {}, {}

    def __call__(self, value):
        if isinstance(value, torch.Tensor):
            return self._tensors.setdefault(id(value), (self._tensor(value), value))[0]
        if isinstance(value, dict):
            return {
                key: self.device if key == "device" else self(item) for key, item in value.items()
            }
        if isinstance(value, torch.nn.Module):
            return copy.deepcopy(value).to(self.device)
        if isinstance(value, PackedSequence):
            return value.to(self.device)
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        is_cpu = isinstance(value, str | torch.device) and str(value) == "cpu"
        return self.device if is_cpu else value

    def _tensor(self, tensor):
        if tensor.is_meta:
            return tensor
        if tensor.layout != torch.strided:
            return tensor.to(self.device)
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            self._storages[storage._cdata] = whole.to(self.device, copy=True).untyped_storage()
        moved = torch.empty(0, dtype=tensor.dtype, device=self.device)
        moved.set_(
            self._storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        torch._C._set_conj(moved, tensor.is_conj())
        torch._C._set_neg(moved, tensor.is_neg())
        return moved.requires_grad_(tensor.requires_grad)


class Widener(Mover):
    """Copies to float64 on the CPU, where a result stands for the exact one."""

    def __init__(self):
        super().__init__("cpu")

    def __call__(self, value):
        if isinstance(value, torch.dtype):
            return widened(value)
        moved = super().__call__(value)
        return moved.double() if isinstance(moved, torch.nn.Module | PackedSequence) else moved

    def _tensor(self, tensor):
        wide = tensor.detach().to(widened(tensor.dtype), copy=True)
        return wide.requires_grad_(tensor.requires_grad)


class Perturber(Widener):
    """Also moves each float up or down by as much as rounding it could have."""

    def __init__(self):
        super().__init__()
        self._noise = torch.Generator().manual_seed(0)

    def _tensor(self, tensor):
        wide = super()._tensor(tensor)
        if not tensor.is_floating_point():
            return wide
        signs = torch.randint(2, wide.shape, generator=self._noise, dtype=wide.dtype) * 2 - 1
        return wide * (1 + signs * torch.finfo(tensor.dtype).eps / 2)
