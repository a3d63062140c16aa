"""Policies that say which submodules get a wrapper of their own.

Each is asked twice about a module: with `recurse`, whether to look inside it, and then whether to
wrap it. `unwrapped_params` counts the elements of its parameters that no wrapper has yet.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from torch_xla._unsupported import absent_names

__getattr__ = absent_names(__name__, "recursive_wrap")


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: Collection[type]
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Collection[type] | None = None,
    exclude_wrap_modules: Collection[type] | None = None,
) -> bool:
    leaves = (nn.MultiheadAttention,) if force_leaf_modules is None else force_leaf_modules
    bare = (nn.ModuleList, nn.ModuleDict) if exclude_wrap_modules is None else exclude_wrap_modules
    return unwrapped_params >= min_num_params and not isinstance(
        module, tuple(leaves if recurse else bare)
    )
