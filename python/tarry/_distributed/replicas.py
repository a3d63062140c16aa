"""This process's place among those that `launch` or ``torchrun`` started."""

import torch.distributed as dist

from _tarry import environment


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else environment.count("RANK", 0)


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else environment.count("WORLD_SIZE", 1)


# Without a launcher's word for it, all ranks count as one machine's.
def local_rank() -> int:
    text = environment.text("LOCAL_RANK") or ""
    return int(text) if text.isdecimal() else rank()


def local_world_size() -> int:
    return environment.count("LOCAL_WORLD_SIZE", world_size())
