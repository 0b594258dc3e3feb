"""Which part of each axis counts tokens, worked out backwards from a result.

A result's last axis is its columns, and all the others number its rows. An earlier tensor's axis is
then a product of factors: columns, or digits of that row number. Code for which this works out
treats each row alike and alone, so one row shows all that it does.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cmp_to_key
from typing import NamedTuple

from torch.fx import Node

from ..patterns import REDUCTIONS
from ..probes import NotEquivalent
from . import nodes
from .nodes import Size, arguments_of, key_of, name_of, operands_of, quotient, same, shape_of

MOVES_ALONG = frozenset(
    {"slice", "select", "split", "split_with_sizes", "unbind"}
    | {"cat", "stack", "flip", "rev", "roll"}
)
MOVES = nodes.RESHAPES | nodes.COPIES | nodes.PERMUTATIONS | MOVES_ALONG | {"expand"}
_OUR_ROW_OPS = "silu_and_mul", "gelu_and_mul", "situ_glu", "gelu", "rms_norm", "layer_norm"
_ROW_OPS = nodes.PRODUCTS | {"native_layer_norm", *(f"cpuops.{name}" for name in _OUR_ROW_OPS)}

ACROSS_TOKENS = "it works along another axis than a token's"


class Factor(NamedTuple):
    size: Size
    stride: Size | None = None  # in the row number, or None for columns


Axis = Sequence[Factor]  # from the outermost, and none of size 1
Axes = Sequence[Axis]


def result_axes(node: Node) -> Axes:
    *leading, width = shape_of(node)
    rows = [_axis(size, math.prod(leading[index + 1 :])) for index, size in enumerate(leading)]
    return [*rows, _axis(width)]


def operand_axes(node: Node, axes: Axes) -> dict[Node, Axes]:
    """For each float operand, given the result's."""
    name, operands = name_of(node), operands_of(node)
    if name in nodes.RESHAPES:
        return {operands[0]: _regrouped(axes, shape_of(operands[0]))}
    if name != "expand" and nodes.has_symbolic_arguments(node):
        raise NotEquivalent("it computes with a number that may change")
    if name in nodes.PERMUTATIONS:
        order = nodes.permutation_of(node)
        return {operands[0]: [axes[order.index(axis)] for axis in range(len(order))]}
    if name in MOVES_ALONG or name in REDUCTIONS:
        return {x: _along(node, axes, shape_of(x)) for x in operands}
    if name in nodes.ATTENTIONS:
        return _of_attention(node, axes)
    if name in _ROW_OPS:
        return _of_row_op(node, axes)
    if name == "expand" or nodes.is_pointwise(node):
        return {x: _broadcast(axes, shape_of(node), shape_of(x)) for x in operands}
    raise NotEquivalent(nodes.NO_KERNEL)


def key_of_axes(axes: Axes) -> Hashable:
    return tuple(
        tuple((key_of(size), stride is not None and key_of(stride)) for size, stride in axis)
        for axis in map(merged, axes)
    )


def columns_of(axes: Axes) -> list[Size]:
    """The shape for one row."""
    return [math.prod(size for size, stride in axis if stride is None) for axis in axes]


def has_groups(axes: Axes) -> bool:
    """Whether a row has more than the last axis, as it does with heads."""
    return not same(math.prod(columns_of(axes[:-1])), 1)


def row_factors(axes: Axes) -> list[Factor]:
    """From the outermost."""

    def compare(a: Factor, b: Factor) -> int:
        return 1 if quotient(a.stride, b.stride) is None else -1

    rows = [factor for axis in axes for factor in axis if factor.stride is not None]
    return sorted(rows, key=cmp_to_key(compare))


def count_rows(axes: Axes) -> Size:
    return math.prod(size for axis in axes for size, stride in axis if stride is not None)


def merged(factors: Iterable[Factor]) -> list[Factor]:
    found: list[Factor] = []
    for factor in factors:
        if found and _continues(found[-1], factor):
            factor = Factor(found.pop().size * factor.size, factor.stride)
        found.append(factor)
    return found


def _continues(outer: Factor, inner: Factor) -> bool:
    if outer.stride is None or inner.stride is None:
        return outer.stride is inner.stride
    return same(outer.stride, inner.stride * inner.size)


def _axis(size: Size, stride: Size | None = None) -> Axis:
    return [] if same(size, 1) else [Factor(size, stride)]


def _require_columns(axes: Iterable[Axis]) -> None:
    if any(factor.stride is not None for axis in axes for factor in axis):
        raise NotEquivalent(ACROSS_TOKENS)


def _regrouped(axes: Axes, shape: Sequence[Size]) -> Axes:
    waiting, found = merged(factor for axis in axes for factor in axis), list[list[Factor]]()
    for missing in shape:
        found.append([])
        while not same(missing, 1):
            size, stride = waiting.pop(0) if waiting else (0, None)
            if not same(size, 0) and (rest := quotient(missing, size)) is not None:
                found[-1].append(Factor(size, stride))
                missing = rest
            elif not same(size, 0) and (rest := quotient(size, missing)) is not None:
                found[-1].append(Factor(missing, None if stride is None else stride * rest))
                waiting.insert(0, Factor(rest, stride))
                missing = 1
            else:
                raise NotEquivalent("it cuts a token's values apart")
    return found


def _broadcast(axes: Axes, whole: Sequence[Size], shape: Sequence[Size]) -> Axes:
    start = len(whole) - len(shape)
    pairs = zip(shape, whole[start:], strict=True)
    if not all(same(size, 1) or same(size, full) for size, full in pairs):
        raise NotEquivalent("it may or may not broadcast")
    return [[] if same(size, 1) else axis for size, axis in zip(shape, axes[start:], strict=True)]


def _along(node: Node, axes: Axes, shape: Sequence[Size]) -> Axes:
    """For an op that works along some axes, which it may drop or add."""
    given, rank = arguments_of(node), max(len(axes), len(shape))
    named = given.get("dim", given.get("dims"))
    if not shape:
        raise NotEquivalent(nodes.NO_KERNEL)
    worked = sorted(
        axis % rank for axis in ([named] if type(named) is int else named or range(rank))
    )
    found = list(axes)
    for axis in worked if len(axes) < rank else ():
        found.insert(axis, [])
    _require_columns(found[axis] for axis in worked)
    if len(shape) < rank:
        return [axis for index, axis in enumerate(found) if index not in worked]
    return [_axis(shape[index]) if index in worked else axis for index, axis in enumerate(found)]


def _of_row_op(node: Node, axes: Axes) -> dict[Node, Axes]:
    given, name = arguments_of(node), name_of(node)
    if len(given.get("normalized_shape", [0])) != 1:
        raise NotEquivalent(ACROSS_TOKENS)
    _require_columns(axes[-1:])
    if name in nodes.PRODUCTS and has_groups(axes):
        raise NotEquivalent("it multiplies each head by a matrix")
    whole = shape_of(node)[:-1]
    return {
        x: [*_broadcast(axes[:-1], whole, shape_of(x)[:-1]), *map(_axis, shape_of(x)[-1:])]
        for x in ([nodes.input_of(node)] if name in nodes.PRODUCTS else operands_of(node))
    }


def batch_and_tokens(attention: Node, axes: Axes) -> tuple[Axis, Axis]:
    return axes[0], axes[1 if name_of(attention) == "cpuops.encoder_attention" else 2]


def _of_attention(node: Node, axes: Axes) -> dict[Node, Axes]:
    batch, tokens = batch_and_tokens(node, axes)
    q, k, v = (arguments_of(node)[name] for name in "qkv")
    rows = shape_of(q)[0] * shape_of(q)[2]
    if not same(count_rows([batch, tokens]), rows) or not same(count_rows(axes), rows):
        raise NotEquivalent(ACROSS_TOKENS)
    if not same(shape_of(q)[2], shape_of(k)[2]):
        raise NotEquivalent("it attends to other tokens than its own")
    return {x: [batch, _axis(shape_of(x)[1]), tokens, _axis(shape_of(x)[3])] for x in (q, k, v)}
