"""Records what some Python does to tensors, on a few made-up tokens and without the products."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .leaves import STAND_INS
from .lengths import Length, watched
from .probes import NotEquivalent
from .tape import CacheLayer, Node, Path, Region, Source, Value, leaves, mapped, name_of

_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "is_floating_point", "device"}
    | {"is_cpu", "is_cuda", "is_meta", "layout", "is_nested", "is_sparse", "requires_grad"}
    | {"stride", "is_contiguous", "storage_offset", "_version", "_set_grad_enabled", "__hash__"}
)
# These take only the dtype or the shape of their second argument.
_BORROWERS: dict[Any, tuple[Any, str]] = {
    Tensor.to: (Tensor.to, "dtype"),
    Tensor.type_as: (Tensor.to, "dtype"),
    Tensor.view_as: (Tensor.reshape, "shape"),
    Tensor.reshape_as: (Tensor.reshape, "shape"),
    Tensor.expand_as: (Tensor.expand, "shape"),
}
_AUGMENTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = frozenset({"__setitem__", "__set__", *(f"__i{name}__" for name in _AUGMENTED)})


class Recorder(TorchFunctionMode):
    def __init__(self, is_wary: bool) -> None:
        """A wary one is for code that is no library's, and may do what two recordings miss."""
        self.is_wary, self._is_trusting, self._lengths = is_wary, True, set[int]()
        self.regions: list[Region] = []  # the outermost first
        self.constants: dict[Value, Any] = {}
        # For a constant that a region did not compute: the weight, or the other region's value.
        self.origins: dict[Value, Tensor | Value | CacheLayer] = {}
        self._open: list[tuple[Region, dict[int, Value]]] = []  # with its values by tensor id
        self._made: dict[int, Value] = {}  # by tensor id, in any region
        self._held: list[tuple[Any, Value]] = []  # which keeps the ids apart
        self._versions: dict[Value, int] = {}
        self._from_weights: set[Value] = set()

    def record(self, function: Callable[..., Any], tokens: Tensor, positions: Tensor) -> None:
        """Records `function(tokens, positions)`, which may call `region`."""
        if min(tokens.shape) > 1:
            self._lengths = {*tokens.shape, tokens.numel()}
        for x, source in ((tokens, Source.TOKENS), (positions, Source.POSITIONS)):
            self._made[id(x)] = Value(0, 0, source, Tensor, tuple(x.shape), x.dtype)
        with torch.inference_mode(False), torch.no_grad(), self:
            self.region("", function, (tokens, positions), {})
        self._refuse_keepers()

    def region(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Calls `function` in a region of its own. If that is refused, gives its first argument."""
        region, given = Region(name, len(self.regions)), dict(leaves((args, kwargs)))
        self.regions.append(region)
        self._open.append((region, {}))
        region.arguments = {path: self._value(x) for path, x in given.items() if self.source(x)}
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            # Layers that went well before the end are of use. After others, its inputs were wrong.
            inner = [each.refusal for each in self.regions[1:]]
            if not self.is_in_region and (any(inner) or not inner):
                reasons = filter(None, [*inner, region.refusal])
                raise NotEquivalent(next(reasons, _failure(error))) from None
            region.refusal = region.refusal or _failure(error)
            result = next(x for x in given.values() if isinstance(x, Tensor)).clone()
        results = {path: x for path, x in leaves(result) if isinstance(x, Tensor)}
        region.results = {path: self._value(x) for path, x in results.items()}
        if any(map(self._is_stale, results.values())):
            region.refusal = region.refusal or "it writes its result through another view"
        region.writes_arguments = _ids(dict(leaves((args, kwargs)))) != _ids(given)
        self._open.pop()
        if self._open:
            node = self._node(region, *mapped((args, kwargs), _without_objects))
            for x in results.values():
                self._add(x, self.source(x), node)
        return result

    def source(self, x: Any) -> Source:
        return made.source if (made := self._made.get(id(x))) else Source.CONSTANT

    @property
    def is_in_region(self) -> bool:
        return len(self._open) > 1

    def refuse(self, reason: str) -> None:
        """Ends a region. The outermost one goes on, for the sake of those that it calls."""
        if self.is_in_region:
            self.abort(reason)
        self._region.refusal = self._region.refusal or reason

    def abort(self, reason: str) -> NoReturn:
        self._region.refusal = self._region.refusal or reason
        raise NotEquivalent(reason)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if name_of(function) in _METADATA:
            return self._metadata(function(*args, **kwargs), function, args)
        if function in _BORROWERS and len(args) == 2 and isinstance(args[1], Tensor):
            function, borrowed = _BORROWERS[function]
            args = args[0], getattr(args[1], borrowed)
        node = self._node(function, args, kwargs)
        source = max([value.source for value in node.inputs], default=Source.CONSTANT)
        if "c10d" in node.name or "c10d" in (getattr(function, "__module__", None) or ""):
            self.abort("it talks to other processes")  # which are not recording
        if function in STAND_INS:
            function, source = STAND_INS[function], source or Source.TOKENS
        elif (state := self._written_weight(node, args, kwargs)) is not None:
            self.take_liberty(f"it changes a tensor of its own, by {node.name}")
            return state
        result = function(*args, **kwargs)
        outputs = args[0] if node.name == "__setitem__" and self.source(args[0]) else result
        for x in outputs if isinstance(outputs, tuple | list) else [outputs]:
            if isinstance(x, Tensor):
                self._add(x, source, node)
        if not node.outputs:
            self._note_read(node, source, "writes values in place" if result is None else None)
        return result

    def _metadata(self, found: Any, function: Any, args: tuple[Any, ...]) -> Any:
        if self._is_trusting or not (self._lengths and args and self.source(args[0])):
            return found
        if (name := name_of(function)) == "numel":
            return watched(found, {found}, self._region)
        return watched(found, self._lengths, self._region) if name in ("shape", "size") else found

    @contextmanager
    def trusting(self, is_trusting: bool = True) -> Iterator[None]:
        """Code that is not trusted gets sizes that notice a comparison."""
        before, self._is_trusting = self._is_trusting, is_trusting
        try:
            yield
        finally:
            self._is_trusting = before

    @property
    def _region(self) -> Region:
        return self._open[-1][0]

    def _node(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        node = Node(function, (), {})

        def refer(x: Any) -> Any:
            if not isinstance(x, Tensor | CacheLayer):
                return int(x) if type(x) is Length else x
            node.inputs.append(self._value(x))
            node.is_stale |= self._is_stale(x)
            return node.inputs[-1]

        node.args, node.kwargs = mapped((args, kwargs), refer)
        self._region.nodes.append(node)
        return node

    def _value(self, x: Any) -> Value:
        known, key = self._open[-1][1], ~x if type(x) is CacheLayer else id(x)
        if key not in known:
            made = self._made.get(key)
            value = known[key] = self._add(x, self.source(x), None)
            if not value.source:
                self.origins[value] = made or x
            if isinstance(x, Tensor) and (made is None or made in self._from_weights):
                self._from_weights.add(value)
        return known[key]

    def _add(self, x: Any, source: Source, node: Node | None) -> Value:
        region, known = self._open[-1]
        shape, dtype = (tuple(map(int, x.shape)), x.dtype) if isinstance(x, Tensor) else ((), None)
        value = Value(region.number, len(region.values), source, type(x), shape, dtype, node)
        known[id(x)] = value
        region.values.append(value)
        self._held.append((x, value))
        if source:
            self._versions[value] = x._version
        else:
            self.constants[value] = x
        if node is not None:
            node.outputs.append(value)
            if not self._from_weights.isdisjoint(node.inputs):
                self._from_weights.add(value)
            self._made[id(x)] = value
        return value

    def _is_stale(self, x: Any) -> bool:
        version = self._versions.get(self._value(x))
        return version is not None and version != x._version

    def _written_weight(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Such a call is skipped, since the model must stay as it is."""
        name = node.name
        if getattr(getattr(node.function, "_schema", None), "is_mutable", False):
            self.abort(f"it writes values in place, by {name}")
        writes_first = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        first = args[:1] if writes_first or kwargs.get("inplace") else ()
        for _, x in leaves((first, kwargs.get("out"))):
            if isinstance(x, Tensor) and not self.source(x):
                weights = (w for w in self.origins.values() if type(w) in (Tensor, nn.Parameter))
                if _address(x) in map(_address, weights):
                    return x
                self._region.follows_weights = True
        return None

    def take_liberty(self, what: str) -> None:
        """Notes what only a table may do."""
        if not self.is_in_region:
            self.abort(what)
        self._region.liberty = what

    def _note_read(self, node: Node, source: Source, instead: str | None) -> None:
        if source is Source.CONSTANT:
            self._region.follows_weights |= not self._from_weights.isdisjoint(node.inputs)
        elif source is Source.POSITIONS and self.is_in_region:
            self.take_liberty(f"it reads the positions in Python, by {node.name}")
        else:
            self.refuse(f"it {instead or 'reads a value in Python'}, by {node.name}")

    def _refuse_keepers(self) -> None:
        """A result that outlives the call is a log or a state, which a program would skip."""
        made = [(weakref.ref(x), v) for x, v in self._held if v.source and v.node is not None]
        self._held.clear()
        if any(alive() is not None for alive, _ in made):
            gc.collect()
        for alive, value in made:
            region = self.regions[value.region]
            if alive() is not None:
                region.refusal = region.refusal or "it keeps a tensor beyond the call"


def _failure(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"it could not be recorded ({type(error).__name__}: {first_line})"


def _address(x: Any) -> int:
    return x.untyped_storage().data_ptr()


def _ids(arguments: dict[Path, Any]) -> dict[Path, int]:
    return {path: id(x) for path, x in arguments.items()}


def _without_objects(x: Any) -> Any:
    """Such as the cache, which a recording must not keep."""
    return x if x is None or isinstance(x, Tensor | int | float | str) else ...
