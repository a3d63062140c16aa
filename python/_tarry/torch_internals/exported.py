"""The sizes and tensor subclasses in a result of `torch.export.export`, and holding its state."""

import re
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_SOURCE = re.compile(r"L\[[^\s,]*?\.size\(\)\[\d+\]|L(?:\[[^\]]*\]|\.\w+)+")


def python_text(expression: Any) -> str:
    """Write a SymPy expression of sizes in Python."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def size_guards(program: torch.export.ExportedProgram, examples: list[Any]) -> list[str]:
    """Return what tracing assumed of the symbols in the sizes of the flat `examples`, in Python.

    What it assumed of strides is left out: each layout is recorded anew.
    """
    sizes = [size for each in examples for size in getattr(each, "shape", [each])]
    nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    if not nodes:
        return []
    environment = nodes[0].shape_env
    symbols = set().union(*(node.expr.free_symbols for node in nodes))
    guards = dict.fromkeys(environment.replace(guard.expr) for guard in environment.guards)
    traced = [python_text(each) for each in guards if set() < each.free_symbols <= symbols]
    return traced + _stored_guards(program, examples)


def _stored_guards(program: torch.export.ExportedProgram, examples: list[Any]) -> list[str]:
    """After `torch.export.load` they are only text, as in ``L['x'].size()[0] % 3 == 0``."""
    from torch.export.exported_program import _convert_guards_to_code

    traced = _convert_guards_to_code(program.graph_module)
    guards = [each for each in program._guards_code if each not in traced]
    guards = [each for each in guards if ".stride()" not in each and ".storage_off" not in each]
    if not guards:
        return []
    sizes: dict[str, Any] = {}
    for sources, example in zip(_sources(program), examples, strict=True):
        for source in sources:
            sizes[source] = example
            for dim, size in enumerate(getattr(example, "shape", [])):
                sizes[f"{source}.size()[{dim}]"] = size

    def in_symbols(source: re.Match[str]) -> str:
        size = sizes.get(source[0])
        if isinstance(size, torch.SymInt):
            return f"({python_text(size.node.expr)})"
        return str(size) if isinstance(size, int) else source[0]

    return [_SOURCE.sub(in_symbols, guard) for guard in guards]


def _sources(program: torch.export.ExportedProgram) -> list[list[str]]:
    """For each flat argument, the ways in which a guard may name it."""
    call = program.module_call_graph[0].signature
    assert call is not None
    numbered = pytree.tree_unflatten(range(call.in_spec.num_leaves), call.in_spec)
    sources = [[f"L['flat_args'][{i}]"] for i in range(call.in_spec.num_leaves)]
    named = {**dict(zip(call.forward_arg_names or [], numbered[0], strict=False)), **numbered[1]}
    for path, i in pytree.tree_leaves_with_path(named):
        source = "L" + pytree.keystr(path)
        # Export names the items of `*args` as `args_0` and so on.
        sources[i] += [source, re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", source)]
    return sources


def is_wrapper(value: object) -> bool:
    """Whether it is of a tensor subclass that says which tensors it is made of."""
    return bool(is_traceable_wrapper_subclass(value))


def reads_an_inner_tensor(op: object) -> bool:
    return getattr(op, "_name", None) == "export::access_subclass_inner_tensor"


def fake_for(module: torch.fx.GraphModule, tensor: torch.Tensor) -> Any:
    """Return a fake of the tensor that ops can take together with the graph's own examples."""
    from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
    return mode.from_tensor(tensor, static_shapes=True)


def retrace(
    function: Callable[..., Any], examples: list[Any], composite: Any
) -> torch.fx.GraphModule:
    """Trace a function on a graph's own examples, whose sizes stay the graph's symbols.

    Given a `composite` op, only that op is decomposed, so a `reshape` in it holds for any strides.
    Given None, the trace is below autograd, where tensor subclasses act.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode
    from torch.fx.experimental.proxy_tensor import make_fx

    mode: Any = detect_fake_mode(examples)
    with mode, enable_python_dispatcher(), torch.no_grad():
        table = {} if composite is None else {composite: composite.decompose}
        return make_fx(function, table, pre_dispatch=bool(table))(*examples)


def fields_of(named_tuple: Any) -> list[str]:
    return list(named_tuple._fields)


Place = tuple[torch.nn.Module, str]


class StateHolder(torch.nn.Module):
    """Keeps values under any dotted names, even those that `register_buffer` would refuse."""

    def tarry_hold(self, dotted_name: str, kind: str, value: Any) -> Place:
        *path, name = dotted_name.split(".")
        owner: torch.nn.Module = self
        for part in path:
            if part not in owner._modules:
                owner._modules[part] = torch.nn.Module()
            owner = owner._modules[part]  # type: ignore[assignment]
        if kind == "parameter":
            owner._parameters[name] = value
        elif isinstance(value, torch.Tensor):
            owner._buffers[name] = value
            if kind != "buffer":
                owner._non_persistent_buffers_set.add(name)
        else:
            vars(owner)[name] = value
        return owner, name

    def tarry_converter(self, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return what `to`, `cpu` and their like call on each tensor, in place of `convert`."""
        return convert

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        super()._apply(self.tarry_converter(fn), recurse)  # type: ignore[no-untyped-call]
        return self


def values_at(places: list[Place]) -> list[Any]:
    return [
        owner._parameters[name]
        if name in owner._parameters
        else owner._buffers[name]
        if name in owner._buffers
        else vars(owner)[name]
        for owner, name in places
    ]
