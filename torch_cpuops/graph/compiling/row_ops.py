"""Puts an op in place of each activation and norm that no program has taken."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..._core.library import ops
from ..islands import Island, cuts, keeps_values
from ..patterns import NORM_CALLS, Curve, find_curves, find_gated, find_norms
from ..probes import NotEquivalent, close, failure_means, magnitudes
from ..tape import Value, named_arguments
from . import nodes
from .axes import ACROSS_TOKENS, Axes, has_groups
from .editing import Edit
from .excerpt import Excerpt, Miniature, may_be_root
from .nodes import arguments_of, example_of, name_of, same_sizes, shape_of
from .report import Log

aten = torch.ops.aten

_CURVE_CALLS = frozenset({"silu", "gelu", "sigmoid", "tanh", "erf", "erfc", "exp"})
_FARTHEST_MODULATION = 4  # calls after its norm


class _Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    detail: str = ""


def place_row_ops(graph: Graph, log: Log) -> None:
    examined: set[Node] = set()  # A part of what did not match has no reason of its own.
    for root in filter(may_be_root, reversed([*graph.nodes])):
        excerpt = Excerpt(root, _admit)
        log.miss({x: why for x, why in excerpt.refusals.items() if x not in examined})
        examined.update(excerpt.inside)
        if any(name_of(node) in _CURVE_CALLS | NORM_CALLS for node in excerpt.inside):
            _place(excerpt, log, _activations_and_norms)
    for norm in nodes.named(graph, {"cpuops.layer_norm"}):
        later = [norm]
        for _ in range(_FARTHEST_MODULATION):
            later += [user for node in later for user in node.users if nodes.is_pointwise(user)]
        for root in filter(may_be_root, sorted(set(later[1:]), reverse=True)):
            excerpt = Excerpt(root, _admit)
            if norm.users and all(user in excerpt.inside for user in norm.users):
                _place(excerpt, log, partial(_modulations, norm))


def _admit(node: Node, _: Axes, operands: dict[Node, Axes]) -> None:
    name = name_of(node)
    is_simple = nodes.is_pointwise(node) or name in nodes.RESHAPES or name in NORM_CALLS
    if not is_simple or (len(shape_of(node)) == 1 and name not in nodes.CASTS and _is_weight(node)):
        raise NotEquivalent(nodes.NO_KERNEL)
    if name in NORM_CALLS and any(map(has_groups, operands.values())):
        raise NotEquivalent(ACROSS_TOKENS)
    is_total = name in ("sum", "linalg_vector_norm")
    if is_total and not all(type(shape_of(x)[-1]) is int for x in operands):
        raise NotEquivalent("it has a width that may change")


def _is_weight(node: Node) -> bool:
    """Whether a vector is computed from vectors alone, as `1 + weight` is."""
    return all(len(shape_of(x)) <= 1 for x in nodes.operands_of(node)) and any(
        len(shape_of(user)) > 1 for user in nodes.users_of(node) if nodes.is_plain(user)
    )


def _place(excerpt: Excerpt, log: Log, find: Callable[[Miniature, Value], Iterator[_Call]]) -> None:
    root, tape = excerpt.root, Miniature(excerpt, lambda _: True)
    value = tape.result
    while value.node is not None and keeps_values(value.node):  # The ops round only their results.
        value = value.node.inputs[0]
    try:
        with failure_means("it could not be matched"):
            for op, args, detail in find(tape, value):
                if (misfit := _misfit(root, op, args)) is None:
                    edit = Edit(root)
                    log.match(new := edit(op, *args), detail)
                    edit.finish(new)
                    return
                log.miss(dict.fromkeys(excerpt.inside, misfit))
    except NotEquivalent as reason:
        log.miss({root: str(reason)})
    unknown = [x for x in excerpt.inside if name_of(x) in _CURVE_CALLS | NORM_CALLS]
    log.doubt(unknown, "what is computed around it does not give a kernel's values")


def _misfit(root: Node, op: Any, args: tuple[Any, ...]) -> str | None:
    given = named_arguments(op, args, {})
    for x in filter(None, map(given.get, ("x", "up", "residual"))):
        if not same_sizes(shape_of(x), shape_of(root)):
            return "it broadcasts an operand"
        if example_of(x).dtype is not example_of(root).dtype:
            return "it gives another dtype than it takes"
    return None


def _activations_and_norms(tape: Miniature, value: Value) -> Iterator[_Call]:
    if any(node.name in _CURVE_CALLS for node in tape.region.nodes):
        yield from _activations(tape, value)
    yield from _norms(tape, value)


def _activations(tape: Miniature, value: Value) -> Iterator[_Call]:
    for x, curve in find_curves(value):
        if isinstance(curve, Curve) and curve.name.startswith("gelu_"):
            yield _Call(ops.gelu.default, (tape.node_of(x), kind := curve.name[5:]), kind)
    for gate, up, (name, beta), linear_beta in find_gated(value):
        halves = tape.node_of(gate), tape.node_of(up), False
        if name == "silu":
            yield _Call(ops.silu_and_mul.default, halves)
        elif name.startswith("gelu_"):
            yield _Call(ops.gelu_and_mul.default, (*halves, name[5:]), name[5:])
        elif name == "situ":
            caps = " and ".join(f"{cap:.6g}" for cap in (beta, linear_beta) if cap)
            yield _Call(ops.situ_glu.default, (*halves, beta, linear_beta), f"caps of {caps}")


def _norms(tape: Miniature, value: Value) -> Iterator[_Call]:
    for found, form in find_norms(value):
        x = tape.node_of(found)
        weight, bias = (each and tape.node_of(each) for each in (form.weight, form.bias))
        if form.subtracts_mean and not form.zero_centered:
            if found.node is not None and name_of(x) == "add" and not x.kwargs:
                first, second = x.args
                if isinstance(second, Node):
                    arguments = first, weight, bias, form.eps, second
                    yield _Call(ops.layer_norm.default, arguments, "with a residual")
            yield _Call(ops.layer_norm.default, (x, weight, bias, form.eps))
        elif not form.subtracts_mean and bias is None:
            ones = {"dtype": example_of(x).dtype, "device": example_of(x).device}
            weight = weight or Edit(tape.node_of(value))(
                aten.full.default, shape_of(x)[-1:], 1, **ones
            )
            yield _Call(ops.rms_norm.default, (x, weight, form.eps, form.zero_centered))


def _modulations(norm: Node, tape: Miniature, value: Value) -> Iterator[_Call]:
    *given, had_scale, had_shift = arguments_of(norm).values()
    probe = magnitudes()
    n, scale, shift = (each.flatten() for each in torch.meshgrid(*[probe] * 3, indexing="ij"))
    for cut in [] if had_scale or had_shift else cuts(value, 3):
        for order in itertools.permutations(cut):
            first, *others = map(tape.node_of, order)
            if first is not norm or not others or not all(_modulates(x, norm) for x in others):
                continue
            found = Island([value], cut).run(dict(zip(order, (n, scale, shift), strict=False)))
            added = shift if len(cut) == 3 else 0 * shift
            slack = 1e-6 * (n.abs() * (1 + scale.abs()) + added.abs())
            if found and close(found[0], n * (1 + scale) + added, slack):
                detail = "with a residual and a modulation" if given[-1] else "with a modulation"
                yield _Call(ops.layer_norm.default, (*given, *others), detail)


def _modulates(x: Node, norm: Node) -> bool:
    return same_sizes(shape_of(x)[-1:], shape_of(norm)[-1:])
