"""Which of PyTorch's C functions and types a replayed call may use.

A function is pure if its result depends only on its arguments and on the modes that a call's key
has, and if it changes nothing but the values of its tensors, or such a mode.
"""

import contextlib
import functools
import inspect
import operator
import types
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket, TorchBindOpOverload, _OpNamespace, _Ops


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _present(names: str) -> list[Any]:
    """Releases differ in which of these they have, and one that is missing is never called."""
    found = []
    for name in names.split():
        try:
            found.append(operator.attrgetter(name)(torch._C))
        except AttributeError:
            continue
    return found


_OPS = (OpOverload, OpOverloadPacket, TorchBindOpOverload)
TENSOR_BASE = torch._C.TensorBase
CONSTANT_TYPES = (
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size),
    *(torch.finfo, torch.iinfo, *_OPS, _Ops, _OpNamespace),
    *_present(
        "_VariableFunctionsClass _ImperativeEngine _SDPBackend DispatchKey _TorchDispatchModeKey"
    ),
)
VISIBLE_TYPES = (TENSOR_BASE, torch._C._TensorMeta)

# These look at no more than the types of their arguments, or of the elements of a list.
TYPE_TESTS = _present(
    "_has_torch_function _has_torch_function_unary _has_torch_function_variadic "
    "_functorch.unwrap_if_dead _functorch.is_functorch_wrapped_tensor"
)
PURE = _present("""
    device Size finfo iinfo _get_privateuse1_backend_name _nn._parse_to _log_api_usage_once
    _group_tensors_by_device_and_dtype _infer_size _disabled_torch_function_impl
    _disabled_torch_dispatch_impl _is_alias_of _dynamo.eval_frame.get_eval_frame_callback
    get_default_dtype _get_default_device _accelerator_getAccelerator _accelerator_getDeviceIndex
    is_grad_enabled _set_grad_enabled is_inference_mode_enabled _InferenceMode
    _InferenceMode.__enter__ _InferenceMode.__exit__ _is_fwd_grad_enabled _set_fwd_grad_enabled
    _is_multithreading_enabled _set_multithreading_enabled is_anomaly_enabled
    is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype
    is_autocast_cache_enabled set_autocast_cache_enabled autocast_increment_nesting
    autocast_decrement_nesting clear_autocast_cache _is_autocast_available
    _is_any_autocast_enabled is_autocast_cpu_enabled get_autocast_cpu_dtype get_autocast_gpu_dtype
    _DisableAutocast _DisableAutocast.__enter__ _DisableAutocast.__exit__
    DisableTorchFunction DisableTorchFunctionSubclass _is_torch_function_enabled
    _is_torch_function_mode_enabled _is_torch_function_all_disabled _len_torch_function_stack
    _get_function_stack_at _push_on_torch_function_stack _pop_torch_function_stack
    _len_torch_dispatch_stack _get_dispatch_mode _get_tracing_state _is_tracing
    _are_functorch_transforms_active _functorch.peek_interpreter_stack
    _autograd._top_saved_tensors_default_hooks _autograd._pop_saved_tensors_default_hooks
    _get_deterministic_algorithms _get_mkldnn_enabled _get_flash_sdp_enabled _set_sdp_use_flash
    _get_mem_efficient_sdp_enabled _set_sdp_use_mem_efficient _get_math_sdp_enabled
    _set_sdp_use_math _get_cudnn_sdp_enabled _set_sdp_use_cudnn _get_overrideable_sdp_enabled
    _set_sdp_use_overrideable _stash_obj_in_tls _remove_obj_from_tls _is_key_in_tls
    _current_graph_task_id _get_graph_exec_group _ImperativeEngine.is_checkpoint_valid
    _autograd._make_saved_tensor _autograd.SavedTensor.unpack
    _accelerator_exchangeDevice _accelerator_maybeExchangeDevice _increment_version
    _cuda_isCurrentStreamCapturing _accelerator_getStream Stream.is_capturing
""")
# Turning Dynamo off is harmless. Turning it on runs guards in C, which no tracer sees.
DYNAMO_SWITCHES = _present("_dynamo.eval_frame.set_eval_frame")
# These take no argument, and read a setting that no key has.
QUERIES = _present("""
    _get_cudnn_enabled _get_cudnn_deterministic _get_float32_matmul_precision get_num_threads
    _cuda_getDeviceCount _autograd._profiler_enabled _autograd._saved_tensors_hooks_is_enabled
""")
ADD_PYTHON_TO_BACKWARD = _present("_autograd._push_saved_tensors_default_hooks")
FUNCTION_BASE = torch._C._FunctionBase
ENGINE = torch._C._ImperativeEngine
# Their methods only enter and leave a mode, or compute.
PURE_OWNERS = (
    *(torch.Size, torch.device, torch.dtype),
    *_present("DisableTorchFunction DisableTorchFunctionSubclass"),
)

# Those of a tensor's C attributes that follow from what a guard knows of the tensor.
TENSOR_FIELDS = _words("""
    shape dtype device layout ndim itemsize nbytes requires_grad is_leaf grad_fn data T mT H mH real
    imag names is_cpu is_cuda is_xla is_meta is_mps is_xpu is_ipu is_mtia is_maia is_vulkan
    is_sparse is_sparse_csr is_mkldnn is_nested is_quantized
""")

_OP_MODULES = ("torch", *(f"torch._C._{each}" for each in ("nn", "linalg", "special", "fft")))
# The functions and methods that only call ops, though no op has their name.
_BINDINGS = _words("""
    bfloat16 bool byte cdouble cfloat char double float half int long short type new new_tensor
    tensor as_tensor asarray tolist nelement ndimension element_size get_device has_names
    _is_zerotensor _is_functional_tensor as_subclass _make_subclass _make_wrapper_subclass
""")
# ATen has ops of these names, which reach files, generators or autograd's state.
_IMPURE_OPS = _words("""
    from_file save warn manual_seed seed initial_seed backward _backward retain_grad retains_grad
    _version output_nr set_data record_stream _make_dual pin_memory _pin_memory is_pinned
""")
_SEE_OFFSETS = ("as_strided", "storage_offset", "set_", "resize_", "view_as_")


def op_name_of(function: Any) -> str | None:
    """Return the name of a function or tensor method that does nothing but call ops."""
    if isinstance(function, OpOverload | OpOverloadPacket):
        packet: Any = getattr(function, "_overloadpacket", function)
        namespace, _, name = packet._qualified_op_name.partition("::")
        return None if namespace == "prim" or name in _IMPURE_OPS else str(name)
    name = getattr(function, "__name__", "")
    is_method = getattr(function, "__objclass__", None) is TENSOR_BASE or isinstance(
        getattr(function, "__self__", None), TENSOR_BASE
    )
    is_pytorchs = (
        is_method or name in _BINDINGS or getattr(function, "__module__", 0) in _OP_MODULES
    )
    if name in _BINDINGS and not is_method:
        is_pytorchs = function in (getattr(torch, name, None), getattr(TENSOR_BASE, name, None))
    if not is_pytorchs or name in _IMPURE_OPS:
        return None
    is_operator = is_method and name.startswith("__")
    return name if is_operator or name in _BINDINGS or hasattr(torch.ops.aten, name) else None


def sees_offsets(op_name: str) -> bool:
    """Whether the op depends on where in its storage a tensor lies."""
    return op_name.startswith(_SEE_OFFSETS)


_FORWARDERS = frozenset(
    {OpOverload.redispatch.__code__, *(each.__call__.__code__ for each in _OPS)}
)
_CUSTOM_OP_FILES = tuple(
    f"torch/_library/{name}.py" for name in ("autograd", "effects", "simple_registry", "utils")
)


def only_forwards(code: types.CodeType) -> bool:
    """Whether the code only passes arguments that have been guarded on to an op or its kernels."""
    is_for_custom_ops = code.co_filename.endswith(_CUSTOM_OP_FILES)
    counts_writes = (
        code.co_qualname.startswith("CustomOpDef.") and "<locals>.adinplace" in code.co_qualname
    )
    return code in _FORWARDERS or is_for_custom_ops or counts_writes


_OP_FINDERS = {each.__getattr__.__code__ for each in (_Ops, _OpNamespace, OpOverloadPacket)}
# Once `torch.compile` has run, these add each new module to a weak table, and take it out again.
_MODULE_TAGS = ("GenerationTracker.tag", "ExactWeakKeyDictionary.__setitem__.<locals>.<lambda>")


def only_remembers(code: types.CodeType) -> bool:
    """Whether the code only caches an op by its name, or keeps Dynamo's table of modules."""
    is_dynamos = "torch/_dynamo/" in code.co_filename
    return code in _OP_FINDERS or (is_dynamos and code.co_qualname in _MODULE_TAGS)


def is_for_checkpoint(frame: types.FrameType) -> bool:
    """Whether `torch.utils.checkpoint` called the frame, by itself or through `fork_rng`."""
    passed_through = (vars(contextlib), vars(torch.random))
    caller = frame.f_back
    while caller and any(caller.f_globals is each for each in passed_through):
        caller = caller.f_back
    return caller is not None and caller.f_globals["__name__"] == "torch.utils.checkpoint"


@functools.cache
def optimizer_steps() -> frozenset[types.CodeType]:
    """Return the `step` of each stock optimizer, within the wrappers that call its hooks."""
    stock: list[Any] = [getattr(torch.optim, name) for name in torch.optim.__all__]
    steps = (
        inspect.unwrap(each.step).__code__
        for each in stock
        if hasattr(each, "step") and each not in (torch.optim.Optimizer, torch.optim.LBFGS)
    )
    # Another library may have put its own in their place.
    return frozenset(each for each in steps if "torch/optim/" in each.co_filename)
