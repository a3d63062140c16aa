"""What `tarry.export` and `tarry.load` return."""

import copy
import inspect
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from _tarry.graph.function import CPU, Function
from _tarry.refusal import Refused
from _tarry.torch_internals import operators
from _tarry.torch_internals.aliases import pytree
from _tarry.torch_internals.exported import StateHolder, values_at
from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry._export import bundle, memory
from tarry._export.model import Listing, Model, State


class _Functions:
    """The graph on each device. Copies of a module share it, and each has state of its own."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # Held while a module moves, so that threads which call it at once move it only once.
        self.moving = threading.RLock()
        self._by_device: dict[torch.device, Function] = {}

    def on(self, device: torch.device) -> Function:
        if device not in self._by_device:
            function = Function(self.model.graph, device, moves=True, name="exported")
            self._by_device.setdefault(device, function)
        return self._by_device[device]

    def __deepcopy__(self, memo: Any) -> "_Functions":
        return self


class ExportedModule(StateHolder):
    """Runs where its arguments are, and moves its state there. It computes no gradients."""

    def __init__(self, functions: _Functions) -> None:
        super().__init__()
        self._tarry_functions = functions
        self._tarry_places = [
            self.tarry_hold(e.name, e.kind, e.value) for e in functions.model.state
        ]
        names = [*functions.model.names, *functions.model.in_spec.child(1).context]
        self.forward = _Forward(self, names)

    def _state(self) -> list[Any]:
        return values_at(self._tarry_places)

    def _views(self) -> list[torch.Tensor]:
        """The tensors that copying one at a time would part, or would give other strides."""
        state = [each for each in self._state() if memory.is_plain(each)]
        return [
            state[i]
            for block in memory.by_block(memory.placements(state))
            for i in block
            if len(block) > 1 or memory.has_gaps_or_repeats(state[i])
        ]

    def tarry_converter(self, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        views = {id(each): each for each in self._views()}
        # Parameters change as they are converted, so the copies are all made at the first.
        moved: dict[int, torch.Tensor] = {}

        def convert_keeping_views(tensor: torch.Tensor) -> Any:
            result = convert(tensor)
            is_move = result.device != tensor.device and result.dtype == tensor.dtype
            if id(tensor) not in views or not is_move or not memory.is_plain(result):
                return result
            if not moved:
                moved.update(
                    zip(views, memory.copies([*views.values()], result.device), strict=True)
                )
            return moved[id(tensor)]

        return convert_keeping_views

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        views = self._views()
        for old, new in zip(views, memory.copies(views), strict=True):
            is_parameter = isinstance(old, torch.nn.Parameter)
            memo[id(old)] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
        other = memo[id(self)] = type(self).__new__(type(self))
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other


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
            with functions.moving:
                state = self._module._state()
                if any(isinstance(each, torch.Tensor) and each.device != device for each in state):
                    state = self._module.to(device)._state()
        inputs = [*state, *given]
        functions.model.check_late_writes(inputs)
        outputs = functions.on(device)(inputs)
        return pytree.tree_unflatten(outputs, functions.model.out_spec)


class Exported:
    """A compiled program with its weights."""

    def __init__(self, model: Model) -> None:
        self._functions = _Functions(model)
        self._module = ExportedModule(self._functions)

    def module(self) -> torch.nn.Module:
        """Return the module, which has the original's call signature and state.

        Example:
            >>> program = tarry.export(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
            >>> program.module()(torch.tensor([-1.0, 1.0]).to("xla")).tolist()
            [0.0, 1.0]
        """
        return self._module

    def stablehlo(self, *args: Any, **kwargs: Any) -> str:
        """Return the program as StableHLO text.

        Args:
            args: Arguments whose shapes the text is for. By default they are the example's.
            kwargs: Likewise.

        Example:
            >>> program = tarry.export(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
            >>> "func.func" in program.stablehlo()
            True
        """
        return self._listing(args, kwargs).text

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a bundle, with the module's present state.

        Args:
            folder: Where to write it. Only an earlier bundle is replaced.

        Example:
            >>> program = tarry.export(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
            >>> program.save("relu")
        """
        self._save(folder, ((), {}), with_text=True)

    def compile(self, path: str | os.PathLike[str], target: str | Iterable[str] = "native") -> None:
        """Write one file with machine code and the module's present state, which libtarry runs.

        Args:
            path: Where to write it. Only an earlier compiled model is replaced.
            target: One or more kinds of processor, such as ``"x86-64-v3"``. The loader picks the
                best. By default it is this one.

        Example:
            >>> program = tarry.export(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
            >>> program.compile("relu.tarry")
            >>> import tarry_runtime
            >>> tarry_runtime.Model("relu.tarry")(torch.tensor([-1.0, 1.0]).numpy())[0].tolist()
            [0.0, 1.0]
        """
        from tarry._export import compiling

        compiling.write(path, self._functions.model, self._module._state(), target)

    def _save(self, folder: str | os.PathLike[str], example: Any, with_text: bool) -> None:
        model = copy.copy(self._functions.model)
        pairs = zip(model.state, self._module._state(), strict=True)
        model.state = [State(entry.name, entry.kind, value) for entry, value in pairs]
        bundle.write(folder, model, lambda: self._listing(*example), with_text)

    def _listing(self, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Listing:
        model = self._functions.model
        given = model.flatten(args, kwargs or {}) if args or kwargs else model.examples()
        values = [*self._module._state(), *given]
        tensors = {i: each for i, each in enumerate(values) if isinstance(each, torch.Tensor)}
        device = torch.device("xla:0")
        inputs = [
            torch.empty(each.shape, dtype=each.dtype, device=device) if i in tensors else each
            for i, each in enumerate(values)
        ]
        orders = {i: memory.order_in_memory(t) for i, t in tensors.items() if not t.is_contiguous()}
        problem = "This program is not one StableHLO function"
        names = (operators.name(node.target) for node in model.graph.all_nodes())
        if any("as_strided" in name for name in names):
            for entry, value in zip(model.state, values, strict=False):
                if memory.is_plain(value) and value.nbytes != value.untyped_storage().nbytes():
                    raise NotImplementedError(
                        f"{problem}: `as_strided` may read the memory around {entry.name!r}"
                    )
        try:
            listed = self._functions.on(device).stablehlo(inputs, orders)
        except Refused as refusal:
            _, file, line = model.graph.nodes[refusal.position].place
            raise NotImplementedError(f"{problem}: {refusal}, at {file}:{line}") from None
        if listed is None:
            raise NotImplementedError(f"{problem}: it resizes one of its inputs")
        places = list(tensors)
        parameters, written = ([places[i] for i in each] for each in listed[1:3])
        # Only the shapes of the arguments count, so they are taken to be separate.
        if name := model.overlap(
            [*values[: len(model.state)], *inputs[len(model.state) :]], written
        ):
            raise NotImplementedError(f"{problem}: it writes {name!r}, whose memory is shared")
        return Listing(listed[0], parameters, written, inputs, takes_seed=listed[3])
