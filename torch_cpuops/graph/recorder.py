"""Records what some Python does to tensors, or sees that it still does what it did.

A replay runs the Python again but not the arithmetic: each call is compared with the recorded one,
and answered with a tensor of the same shape. That notices any replaced code or changed setting that
has an effect, and collects the weights as they are now.
"""

import gc
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .leaves import STAND_INS
from .probes import NotEquivalent
from .tape import CacheLayer, Node, Region, Source, Value, leaves, mapped, name_of

_PLAIN = frozenset({int, float, bool, str, type(None), slice, torch.dtype, torch.device})
_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "is_floating_point", "device"}
    | {"is_cpu", "is_cuda", "is_meta", "layout", "is_nested", "is_sparse", "requires_grad"}
    | {"_version", "_set_grad_enabled", "__hash__"}
)
_LAYOUT_READS = frozenset({"stride", "is_contiguous", "storage_offset"})
# These take only the dtype or the shape of their second argument.
_BORROWERS = {
    Tensor.to: (Tensor.to, "dtype"),
    Tensor.type_as: (Tensor.to, "dtype"),
    Tensor.view_as: (Tensor.reshape, "shape"),
    Tensor.reshape_as: (Tensor.reshape, "shape"),
    Tensor.expand_as: (Tensor.expand, "shape"),
}
_AUGMENTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = frozenset({"__setitem__", "__set__", *(f"__i{name}__" for name in _AUGMENTED)})


class Changed(BaseException):
    """A replay has parted from its recording. The model's own handlers must not catch this."""


class _Frame:
    """One run through a region."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.values: dict[int, Value] = {}  # by the tensor's id
        self.held: list[Any] = []  # each value's tensor, which keeps the ids apart
        self.versions: dict[Value, int] = {}
        self.calls = 0
        self.refusal: str | None = None


class Recorder(TorchFunctionMode):
    """With `earlier` regions it replays those, and raises `Changed` where they no longer hold."""

    def __init__(self, earlier: list[Region] | None = None) -> None:
        self._is_replay = earlier is not None
        self.regions = earlier or []  # the outermost first
        self.constants: list[dict[int, Any]] = []  # of each region, by the value's index
        self.weights: list[Tensor] = []  # the constants that were not computed from others
        self._frames: list[_Frame] = []
        self._sources: dict[int, Source] = {}  # by the tensor's id, for all but the weights
        self._made: list[tuple[Tensor, Region]] = []

    def record(self, function: Callable[..., Any], tokens: Tensor, positions: Tensor) -> None:
        """Records `function(tokens, positions)`, which may call `region`."""
        self._sources = {id(tokens): Source.TOKENS, id(positions): Source.POSITIONS}
        with torch.inference_mode(False), torch.no_grad(), self:
            self.region("", function, (tokens, positions), {})
        if not self._is_replay:
            self._refuse_keepers()

    def region(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Calls `function` in a region of its own. If that is refused, gives its first argument."""
        given = dict(leaves((args, kwargs)))
        frame = self._enter(name)
        arguments = {path: self._value(x) for path, x in given.items() if self.source(x)}
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if len(self._frames) == 1:
                raise
            reason = f"it could not be recorded ({type(error).__name__}: {error})"
            frame.refusal, result = frame.refusal or reason.partition("\n")[0], args[0].clone()
        results = {path: x for path, x in leaves(result) if isinstance(x, Tensor)}
        after = dict(leaves((args, kwargs)))
        is_written = after.keys() != given.keys() or any(after[at] is not given[at] for at in given)
        self._leave(arguments, results, is_written)
        if self._frames:
            self._note_call(frame.region, args, kwargs, list(results.values()))
        return result

    def source(self, x: Any) -> Source:
        return self._sources.get(id(x), Source.CONSTANT)

    @property
    def is_in_region(self) -> bool:
        return len(self._frames) > 1

    def refuse(self, reason: str) -> None:
        """Ends a region. The outermost one goes on, for the sake of those that it calls."""
        if self.is_in_region:
            self.abort(reason)
        self._frames[0].refusal = self._frames[0].refusal or reason

    def abort(self, reason: str) -> NoReturn:
        self._frames[-1].refusal = self._frames[-1].refusal or reason
        raise NotEquivalent(reason)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_metadata(function):
            return function(*args, **kwargs)
        if function in _BORROWERS and len(args) == 2 and isinstance(args[1], Tensor):
            function, borrowed = _BORROWERS[function]
            args = args[0], getattr(args[1], borrowed)
        node = self._node(function, args, kwargs)
        source = max([value.source for value in node.inputs], default=Source.CONSTANT)
        if function in STAND_INS:
            source = Source.TOKENS
        if node.failure is not None:
            self.abort(node.failure)
        if self._is_replay and source:
            result = args[0] if node.returns_input else node.result
        else:
            result = self._run(node, source, args, kwargs)
        if isinstance(result, Tensor):
            self._add(result, source, node)
        elif isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
            for each in result:
                self._add(each, source, node)
        elif source and node.name not in _LAYOUT_READS:
            self._note_read(node, source)
        return result

    def _run(self, node: Node, source: Source, args: tuple[Any, ...], kwargs: Any) -> Any:
        versions, held = self._frames[-1].versions, self._frames[-1].held
        if not self._is_replay:
            node.is_stale = any(
                held[value.index]._version != versions[value]
                for value in node.inputs
                if value in versions
            )
        try:
            if any(map(self._is_state, _written(node, args, kwargs))):
                raise NotEquivalent(f"it changes a tensor of its own, by {node.name}")
            result = STAND_INS.get(node.function, node.function)(*args, **kwargs)
        except Exception as error:
            failure = f"its {node.name} could not be recorded ({type(error).__name__})"
            failure = str(error) if isinstance(error, NotEquivalent) else failure
            if self._is_replay:
                raise Changed from None
            node.failure = failure
            self.abort(failure)
        if source:
            node.returns_input = bool(args) and result is args[0]
            node.result = _hollow(result)
        return result

    def _is_state(self, x: Tensor) -> bool:
        if self.source(x):
            return False
        address = x.untyped_storage().data_ptr()
        plain = (each for each in self.weights if type(each) in (Tensor, torch.nn.Parameter))
        return any(each.untyped_storage().data_ptr() == address for each in plain)

    def _note_read(self, node: Node, source: Source) -> None:
        if source is Source.POSITIONS and self.is_in_region:
            self._frames[-1].region.reads_positions = True
        elif node.name == "__setitem__" or node.result is None:
            self.refuse(f"it writes values in place, by {node.name}")
        else:
            self.refuse(f"it reads a value in Python, by {node.name}")

    def _node(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        frame, inputs = self._frames[-1], []

        def refer(x: Any) -> Any:
            if isinstance(x, Tensor | CacheLayer):
                inputs.append(self._value(x))
                return inputs[-1]
            return x

        args = tuple([x if type(x) in _PLAIN else mapped(x, refer) for x in args])
        kwargs = kwargs and mapped(kwargs, refer)
        nodes, frame.calls = frame.region.nodes, frame.calls + 1
        if not self._is_replay:
            nodes.append(Node(function, args, kwargs, inputs))
        elif frame.calls > len(nodes):
            raise Changed
        node = nodes[frame.calls - 1]
        if (node.function, node.args, node.kwargs) != (function, args, kwargs):
            raise Changed
        return node

    def _value(self, x: Any) -> Value:
        key = ~x if type(x) is CacheLayer else id(x)
        if (value := self._frames[-1].values.get(key)) is None:
            value = self._frames[-1].values[key] = self._add(x, self.source(x), None)
            if isinstance(x, Tensor) and id(x) not in self._sources:
                self.weights.append(x)
        return value

    def _add(self, x: Any, source: Source, node: Node | None) -> Value:
        frame = self._frames[-1]
        values, index = frame.region.values, len(frame.held)
        if not self._is_replay:
            values.append(Value(index, source, *_form(x), node))
            if node is not None:
                node.outputs.append(values[-1])
            if source:
                frame.versions[values[-1]] = x._version
        elif index >= len(values) or values[index].source != source:
            raise Changed
        value = frame.values[id(x)] = values[index]
        frame.held.append(x)
        if not source:
            if (value.kind, value.shape, value.dtype) != _form(x):
                raise Changed
            self.constants[frame.region.number][index] = x
        elif node is not None:
            self._made.append((x, frame.region))
        if node is not None:
            self._sources[id(x)] = source
        return value

    def _enter(self, name: str) -> _Frame:
        number = len(self.constants)
        if not self._is_replay:
            self.regions.append(Region(name, number))
        elif number >= len(self.regions) or self.regions[number].name != name:
            raise Changed
        self.constants.append({})
        self._frames.append(_Frame(self.regions[number]))
        return self._frames[-1]

    def _leave(self, arguments: Any, tensors: dict[Any, Tensor], writes_arguments: bool) -> None:
        frame = self._frames[-1]
        region, results = frame.region, {path: self._value(x) for path, x in tensors.items()}
        if self._is_replay:
            found = arguments, results, writes_arguments, frame.calls
            if found != (
                region.arguments,
                region.results,
                region.writes_arguments,
                len(region.nodes),
            ):
                raise Changed
            if frame.refusal != region.refusal and region.refusal not in (_KEEPS, _OVERWRITES):
                raise Changed
        else:
            if any(
                frame.versions.get(results[at], x._version) != x._version
                for at, x in tensors.items()
            ):
                frame.refusal = frame.refusal or _OVERWRITES
            region.arguments, region.results = arguments, results
            region.refusal, region.writes_arguments = frame.refusal, writes_arguments
        self._frames.pop()

    def _note_call(self, region: Region, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        def opaque(x: Any) -> Any:
            return x if isinstance(x, Tensor) or type(x) in _PLAIN else ...  # such as the cache

        node = self._node(region, mapped(args, opaque), mapped(kwargs, opaque))
        for x in results:
            self._add(x, self.source(x), node)

    def _refuse_keepers(self) -> None:
        """A result that outlives the call is a log or a state, which a program would skip."""
        made = [(weakref.ref(x), region) for x, region in self._made]
        self._made.clear()
        if any(alive() is not None for alive, _ in made):
            gc.collect()
        for alive, region in made:
            if alive() is not None:
                region.refusal = region.refusal or _KEEPS


_KEEPS = "it keeps a tensor beyond the call"
_OVERWRITES = "it writes its result through another view"


@cache
def _is_metadata(function: Any) -> bool:
    return name_of(function) in _METADATA


def _written(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    name = node.name
    if node.function in STAND_INS:
        return []
    if getattr(getattr(node.function, "_schema", None), "is_mutable", False):
        raise NotEquivalent(f"it writes values in place, by {name}")
    writes_first = name in _WRITERS or name.endswith("_") > name.endswith("__")
    first = args[:1] if writes_first or kwargs.get("inplace") else ()
    return [x for _, x in leaves((first, kwargs.get("out"))) if isinstance(x, Tensor)]


def _form(x: Any) -> tuple[type, tuple[int, ...], torch.dtype | None]:
    return (type(x), tuple(x.shape), x.dtype) if isinstance(x, Tensor) else (type(x), (), None)


def _hollow(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.new_zeros(()).expand(result.shape)
    if isinstance(result, tuple | list):
        return type(result)([_hollow(each) for each in result])
    return result
