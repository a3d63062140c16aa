"""What `tarry.export` and `tarry.load` return."""

import copy
import inspect
import os
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from _tarry.graph.function import CPU, Function, Refused
from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry._export.model import Model, State


class Listing(NamedTuple):
    """StableHLO, whose results are the tensors among the outputs and then the `written` inputs."""

    text: str
    # Each is an input of the graph: a place in the state, or past it in the flattened arguments.
    parameters: list[int]
    written: list[int]
    inputs: list[Any]


class _Functions:
    """The graph on each device. Copies of a module share it, and each has state of its own."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._by_device: dict[torch.device, Function] = {}

    def on(self, device: torch.device) -> Function:
        if device not in self._by_device:
            self._by_device[device] = Function(
                self.model.graph, device, moves=True, name="exported"
            )
        return self._by_device[device]

    def __deepcopy__(self, memo: Any) -> "_Functions":
        return self


class ExportedModule(torch.nn.Module):
    """Runs where its arguments are, and moves its state there. It computes no gradients."""

    def __init__(self, functions: _Functions) -> None:
        super().__init__()
        self._tarry_functions = functions
        self._tarry_places = [self._hold(entry) for entry in functions.model.state]
        names = [*functions.model.names, *functions.model.in_spec.child(1).context]
        self.forward = _Forward(self, names)

    def _hold(self, entry: State) -> tuple[torch.nn.Module, str]:
        *path, name = entry.name.split(".")
        owner: torch.nn.Module = self
        for part in path:
            if part not in owner._modules:
                owner._modules[part] = torch.nn.Module()
            owner = owner._modules[part]  # type: ignore[assignment]
        if entry.kind == "parameter":
            owner._parameters[name] = entry.value
        elif isinstance(entry.value, torch.Tensor):
            owner._buffers[name] = entry.value
            if entry.kind != "buffer":
                owner._non_persistent_buffers_set.add(name)
        else:
            vars(owner)[name] = entry.value
        return owner, name

    def _state(self) -> list[Any]:
        return [
            owner._parameters[name]
            if name in owner._parameters
            else owner._buffers[name]
            if name in owner._buffers
            else vars(owner)[name]
            for owner, name in self._tarry_places
        ]


class _Forward:
    def __init__(self, module: ExportedModule, names: list[str]) -> None:
        self._module = module
        if all(name.isidentifier() for name in names):
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            self.__signature__ = inspect.Signature(
                [inspect.Parameter(name, kind) for name in names]
            )

    @hidden_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        functions, state = self._module._tarry_functions, self._module._state()
        given = functions.model.flatten(args, kwargs)
        devices = [each.device for each in (*given, *state) if isinstance(each, torch.Tensor)]
        device = next((each for each in devices if each != CPU), CPU)
        if device != CPU and CPU in devices:
            self._module.to(device)
            state = self._module._state()
        outputs = functions.on(device)([*state, *given])
        return pytree.tree_unflatten(outputs, functions.model.out_spec)


class Exported:
    """A compiled program with its weights."""

    def __init__(self, model: Model) -> None:
        # Moving or running the module must not change the model that it was exported from.
        model.state = _detached(model.state)
        self._functions = _Functions(model)
        self._module = ExportedModule(self._functions)

    def module(self) -> torch.nn.Module:
        """Return the module, which has the original's call signature and state."""
        return self._module

    def stablehlo(self, *args: Any, **kwargs: Any) -> str:
        """Return StableHLO text for the shapes of these arguments, or of the example's."""
        return self._listing(args, kwargs).text

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a bundle, with the module's present state. It replaces only an earlier bundle."""
        self._save(folder, ((), {}), with_text=True)

    def _save(self, folder: str | os.PathLike[str], example: Any, with_text: bool) -> None:
        from tarry._export import bundle

        model = copy.copy(self._functions.model)
        pairs = zip(model.state, self._module._state(), strict=True)
        model.state = [State(entry.name, entry.kind, value) for entry, value in pairs]
        bundle.write(folder, model, lambda: self._listing(*example), with_text)

    def _listing(self, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Listing:
        model = self._functions.model
        given = model.flatten(args, kwargs or {}) if args or kwargs else model.examples()
        inputs = [
            torch.empty(each.shape, dtype=each.dtype, device="xla:0")
            if isinstance(each, torch.Tensor)
            else each
            for each in (*self._module._state(), *given)
        ]
        try:
            text, parameters, written = self._functions.on(
                torch.device("xla:0")
            ).replayer.stablehlo(inputs)
        except Refused as refusal:
            _, file, line = model.graph.nodes[refusal.position].place
            raise NotImplementedError(
                f"This program is not one StableHLO function: {refusal}, at {file}:{line}"
            ) from None
        places = [i for i, each in enumerate(inputs) if isinstance(each, torch.Tensor)]
        return Listing(text, [places[i] for i in parameters], [places[i] for i in written], inputs)


def _detached(state: list[State]) -> list[State]:
    """Parameters share their memory with the original's, and what may be written is copied."""
    copies: dict[int, Any] = {}
    for entry in state:
        value = entry.value
        if id(value) in copies or not isinstance(value, torch.Tensor):
            continue
        if entry.kind == "parameter":
            copies[id(value)] = torch.nn.Parameter(value.detach(), value.requires_grad)
        else:
            copies[id(value)] = value.detach().clone()
    return [State(e.name, e.kind, copies.get(id(e.value), e.value)) for e in state]
