"""The parts of PyTorch/XLA that are not provided. They import, and raise when they are used."""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_ABSENT_BY_PACKAGE = {
    "": "tf_saved_model_integration _patched_functions",
    "._dynamo": "config",
    "._internal": """c10d_registration custom_kernel decomp_registration jax_workarounds neuron
        neuron_utils pjrt rendezvous utils xpu""",
    ".amp.syncfree": "_functional",
    ".core": "xla_builder xla_op_registry",
    ".debug": "frame_parser_util graph_saver metrics_compare_utils metrics_saver model_comparator",
    ".distributed": "data_parallel zero_redundancy_optimizer",
    ".distributed.fsdp": """_init_utils consolidate_sharded_ckpts state_dict_utils
        xla_flatten_params_wrapper xla_fully_sharded_data_parallel""",
    ".distributed.spmd": "api debugging",
    ".experimental": """assume_pure callback custom_kernel deprecation
        dynamo_set_buffer_donor gradient_accumulation gru mark_pattern_utils
        pallas_kernels pjrt_backend plugins pytreeify quantized splash_attention
        stablehlo_custom_call unbounded_dynamism_export
        xla_dynamic_reshape_ops xla_marker xla_mlir_debuginfo xla_quantized_matmul""",
    ".experimental.pallas_kernels": """multi_queries_paged_attention_kernel quantized_matmul_kernel
        ragged_paged_attention_kernel ragged_paged_attention_v2""",
    ".utils": """buffer_donor_context checkpoint_tagger closures dlpack keyd_queue
        stablehlo_test_utils""",
}
ABSENT = {
    f"torch_xla{package}.{name}"
    for package, names in _ABSENT_BY_PACKAGE.items()
    for name in names.split()
}
# Modules whose contents are in another here.
MOVED = {
    f"torch_xla.{name}": f"torch_xla{home}"
    for name, home in {
        "torch_xla": "",
        "version": "",
        "_dynamo.dynamo_bridge": ".core.dynamo_bridge",
        "amp.autocast_mode": ".amp",
        "amp.syncfree.adam": ".amp.syncfree",
        "amp.syncfree.adamw": ".amp.syncfree",
        "amp.syncfree.sgd": ".amp.syncfree",
        "distributed.fsdp.utils": ".distributed.fsdp",
        "distributed.spmd.xla_sharded_tensor": ".distributed.spmd",
        "distributed.spmd.xla_sharding": ".distributed.spmd",
        "experimental.distributed_checkpoint.util": ".experimental.distributed_checkpoint",
        "experimental.dynamo_mark_sharding": ".distributed.spmd",
        "experimental.eager": ".experimental",
    }.items()
}


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"Tarry's torch_xla does not provide {what}")


class _Absent(type):
    """Each absent name is a class, so that it can be a base, an annotation or a type to test."""

    _name: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(cls._name)

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(f"{cls._name}.{name}")
        refuse(f"{cls._name}.{name}")

    def __setattr__(cls, name: str, value: Any) -> None:
        refuse(f"{cls._name}.{name}")

    __bool__ = __iter__ = __getitem__ = __call__


@functools.cache
def _absent(module: str, name: str) -> type:
    return _Absent(name, (), {"_name": f"{module}.{name}", "__module__": module})


def absent_names(module: str, names: str | None = None) -> Callable[[str], Any]:
    """Return a module's ``__getattr__`` for these names, or for any."""

    def find(name: str) -> Any:
        if f"{module}.{name}" in ABSENT or f"{module}.{name}" in MOVED:
            return importlib.import_module(f"{module}.{name}")
        if name.startswith("__") or (names is not None and name not in names.split()):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _absent(module, name)

    return find


class _Importer:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name in ABSENT or name in MOVED:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = MOVED.get(module.__name__)
        vars(module)["__getattr__"] = (
            functools.partial(getattr, importlib.import_module(home))
            if home
            else absent_names(module.__name__)
        )


def let_the_rest_import() -> None:
    sys.meta_path.append(_Importer())
