"""Has `torch.distributed.checkpoint` take a part of a tensor for the whole, as of a DTensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from _tarry.torch_internals.patching import patch

_PLANNERS = "torch.distributed.checkpoint.default_planner"


class Shard(Tensor):
    """Has the whole tensor's shape and no memory. `part` is what this rank holds of it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    offsets: torch.Size
    part: Tensor
    unread: int
    finish: Callable[[], None]

    @classmethod
    def of(cls, whole: Tensor, place: Sequence[slice], padded: Tensor) -> "Shard":
        shard = torch.empty(whole.shape, dtype=whole.dtype, device="meta").as_subclass(cls)
        shard.offsets = torch.Size(each.start for each in place)
        shard.part = padded[tuple(slice(each.stop - each.start) for each in place)]
        return shard

    def when_loaded(self, finish: Callable[[], None]) -> None:
        self.finish, self.unread = finish, self.part.numel()
        if self.unread == 0:
            finish()

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(self.offsets, self.part.shape)] if self.part.numel() else []

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(fqn, self.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, _: object) -> Tensor:
        return self.part


def replace_in_planners(replace: Callable[[dict[str, Any], bool], dict[str, Any]]) -> None:
    """`replace(state, is_loading)` gives a flat state dict, with a `Shard` for some tensors."""

    @patch(_PLANNERS, "DefaultSavePlanner.set_up_planner", "DefaultLoadPlanner.set_up_planner")
    def planners_see_shards(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        """They would take a tensor of the device for one that every rank has whole."""
        original(self, *args, **kwargs)
        self.state_dict = replace(self.state_dict, hasattr(self, "commit_tensor"))

    @patch(_PLANNERS, "DefaultLoadPlanner.commit_tensor")
    def loaded_shards_go_back(original: Any, self: Any, read_item: Any, tensor: Tensor) -> None:
        """A shard is put together on the host."""
        original(self, read_item, tensor)
        if not isinstance(shard := self.state_dict[read_item.dest_index.fqn], Shard):
            return
        shard.unread -= tensor.numel()
        if shard.unread == 0:
            shard.finish()

    planners_see_shards.apply()
    loaded_shards_go_back.apply()
