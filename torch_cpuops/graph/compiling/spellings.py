"""Takes apart the calls that do several things at once, for the patterns to see into."""

import torch
from torch.fx import Graph, Node

from ..._core.library import ops
from . import nodes
from .editing import Edit
from .nodes import arguments_of, example_of, name_of, shape_of

aten = torch.ops.aten

_GATED = frozenset({"cpuops.silu_and_mul", "cpuops.gelu_and_mul", "cpuops.situ_glu"})


def simplify_spellings(graph: Graph) -> None:
    for node in nodes.named(graph, {"cpuops.packed_project"}):
        _separate_products(node)
    for node in nodes.named(graph, {"baddbmm"}):
        if any(name_of(user) in ("amax", "_softmax") for user in node.users):
            _separate_scores(node)
    if nodes.named(graph, nodes.PACKED_PRODUCTS):
        for node in nodes.named(graph, _GATED):
            _separate_halves(node)
        for node in nodes.named(graph, {"view_as_real"}):
            _multiply_as_real(node)
        for node in nodes.named(graph, {"addcmul"}):
            _separate_sum(node)


def _separate_products(node: Node) -> None:
    x, *lists, activations, signs, block_size = arguments_of(node).values()
    for result in [*node.users]:
        edit, own = Edit(result), [each[result.args[1]] for each in lists]
        edit.finish(edit(ops.packed_linear.default, x, *own, activations, signs, block_size))


def _separate_scores(node: Node) -> None:
    mask, q, k, beta, alpha = arguments_of(node).values()
    if beta in (0, 1) and nodes.is_plain(node) and example_of(node).dtype is torch.float32:
        edit = Edit(node)
        scores = edit(aten.mul.Tensor, edit(aten.bmm.default, q, k), alpha)
        edit.finish(edit(aten.add.Tensor, scores, mask) if beta else scores)


def _separate_halves(node: Node) -> None:
    x, up, swapped, *options = arguments_of(node).values()
    if up is None and type(width := shape_of(node)[-1]) is int:
        edit = Edit(node)
        halves = [edit(aten.slice.Tensor, x, -1, first, first + width) for first in (0, width)]
        edit.finish(edit(node.target, *halves[:: -1 if swapped else 1], False, *options))


def _separate_sum(node: Node) -> None:
    base, *factors, weight = arguments_of(node).values()
    if weight == 1 and {example_of(x).dtype for x in factors} == {example_of(node).dtype}:
        edit = Edit(node)
        edit.finish(edit(aten.add.Tensor, base, edit(aten.mul.Tensor, *factors)))


def _multiply_as_real(node: Node) -> None:
    """A rotary embedding as a product of complex numbers."""
    (product,) = nodes.operands_of(node)
    factors = nodes.operands_of(product)
    if name_of(product) != "mul" or [example_of(x).dtype for x in factors] != [torch.cfloat] * 2:
        return
    if len(product.users) > 1 or any(example_of(x).is_conj() for x in factors):
        return
    edit = Edit(node)
    pairs = (
        x.args[0] if name_of(x) == "view_as_complex" else edit(aten.view_as_real.default, x)
        for x in factors
    )
    (a, b), (c, d) = ([edit(aten.slice.Tensor, x, -1, i, i + 1) for i in (0, 1)] for x in pairs)
    ac, bd, ad, bc = (edit(aten.mul.Tensor, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    parts = [edit(aten.sub.Tensor, ac, bd), edit(aten.add.Tensor, ad, bc)]
    edit.finish(edit(aten.cat.default, parts, -1))
