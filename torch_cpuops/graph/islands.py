"""Small parts of a recording, which a pattern finds by structure and then runs on probe values."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import KERNEL_DTYPES
from .leaves import STAND_INS
from .probes import NotEquivalent
from .tape import Node, Region, Value, leaves, mapped

_CASTS = frozenset({"to", "type", "float", "half", "bfloat16", "double"})
_COPIES = frozenset({"contiguous", "clone", "detach", "data", "cpu"})
_MOVES = frozenset(
    {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "broadcast_to"}
    | {"transpose", "swapaxes", "permute", "movedim", "t", "T", "mT", "flip", "roll"}
    | {"__getitem__", "narrow", "select", "chunk", "split", "split_with_sizes", "tensor_split"}
    | {"unbind", "cat", "concat", "concatenate", "stack", "repeat", "repeat_interleave", "tile"}
    | {"slice", "rev"}
)
_WIDE_OPS = frozenset({"packed_embedding", "addmm", "encoder_attention", "decode_attention"})


def keeps_values(node: Node) -> bool:
    """A program computes in float32 throughout, so a cast between floats does nothing."""
    if node.name == "dropout":
        return node.kwargs.get("training") is False or node.kwargs.get("p") == 0
    if node.name in _CASTS:
        dtypes = {node.inputs[0].dtype, node.outputs[0].dtype}
        return len(dtypes) == 1 or dtypes <= KERNEL_DTYPES | {torch.float64}
    return node.name in _COPIES


def only_moves(node: Node) -> bool:
    """Whether each element of its results is an element of an input that is no constant."""
    if keeps_values(node):
        return True
    if node.name not in _MOVES or node.inputs != [x for _, x in leaves(node.args[:1])]:
        return False
    is_retyped = any(value.dtype != node.inputs[0].dtype for value in node.outputs)
    return len(node.inputs) > 1 or not is_retyped  # A join may widen, and a view reinterprets.


def is_shore(value: Value) -> bool:
    """Whether every island ends at it."""
    if value.node is None or isinstance(value.node.function, Region):
        return True
    return value.node.function in STAND_INS or value.node.name in _WIDE_OPS


def dominators(*values: Value) -> list[Value]:
    """Earlier values through which all of their source's influence passes, the nearest first."""
    found, frontier = list[Value](), set(values)
    source = max(value.source for value in values)
    while frontier and not is_shore(latest := max(frontier, key=lambda value: value.index)):
        assert latest.node is not None
        frontier.remove(latest)
        frontier.update(each for each in latest.node.inputs if each.source is source)
        if len(frontier) == 1:
            found += frontier
    return found


def cuts(result: Value, most: int) -> list[list[Value]]:
    """Each set of up to `most` values of its size that it is computed from, the farthest first."""

    @cache
    def of(value: Value) -> set[frozenset[Value]]:
        node: Any = value.node
        found = {frozenset[Value]()}
        if is_shore(value) or (only_moves(node) and not keeps_values(node)):
            return {frozenset([value])}
        for x in node.inputs:
            own = of(x) if math.prod(x.shape) == math.prod(value.shape) else ()
            found = {a | b for a in found for b in own if len(a | b) <= most}
        return found | {frozenset([value])}

    found = [sorted(cut, key=lambda x: x.index) for cut in of(result) if result not in cut]
    return sorted(found, key=lambda cut: [x.index for x in reversed(cut)])


class Island:
    """All that computes `results` from `inputs`. Its constants are probed too, never looked at."""

    def __init__(self, results: Sequence[Value], inputs: Sequence[Value]) -> None:
        self._results = results
        self.shore: list[Value] = []  # what else it reads
        nodes, seen, waiting = set(), set(inputs), list(results)
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            if value.node is None or is_shore(value):
                self.shore.append(value)
            else:
                nodes.add(value.node)
                waiting += value.node.inputs
        self.nodes = sorted(nodes, key=lambda node: node.outputs[0].index)
        self.shore.sort(key=lambda value: value.index)
        for node in self.nodes:
            require_fresh(node)

    def numbers(self, kind: type) -> list[Any]:
        """The arguments of its calls that have this type."""
        found = (x for node in self.nodes for _, x in leaves((node.args, node.kwargs)))
        return list(dict.fromkeys(x for x in found if type(x) is kind))

    def run(self, probes: Mapping[Value, Tensor]) -> list[Tensor] | None:
        """In float32. None if it does not run on these."""
        known = dict(probes)

        def argument(x: Any) -> Any:
            if isinstance(x, torch.dtype) and x.is_floating_point:
                return torch.float32
            return known[x].clone() if isinstance(x, Value) else x  # The call may write to it.

        try:
            for node in self.nodes:
                results = [known[node.inputs[0]]] if keeps_values(node) else call(node, argument)
                known.update(zip(node.outputs, results, strict=True))
        except Exception:
            return None
        return [known[value] for value in self._results]

    def gives(self, probes: Mapping[Value, Tensor], expected: Tensor) -> bool:
        found = self.run(probes)
        return found is not None and agree(found[0], expected)


def call(node: Node, argument: Any) -> list[Tensor]:
    function = Tensor.reshape if node.name == "view" else node.function  # whatever the strides
    args, kwargs = mapped((node.args, node.kwargs), argument)
    result = function(*args, **kwargs)
    result = args[0] if node.name == "__setitem__" else result
    return [result] if isinstance(result, Tensor) else list(result)


def require_fresh(node: Node) -> None:
    if node.is_stale:
        raise NotEquivalent(f"its {node.name} reads a tensor that was written through another view")


def agree(found: Tensor, expected: Tensor) -> bool:
    """To rounding, by the scale of each row."""
    if found.shape != expected.shape or not found.is_floating_point():
        return False
    scale = expected.abs().amax(-1, keepdim=True)
    return bool(((found - expected).abs() <= 2e-5 * scale).all())


class Noise:
    """Normal probes from a stream of their own, since another thread may be sampling."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self._generator, dtype=torch.float32)
