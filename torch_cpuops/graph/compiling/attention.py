"""Finds softmax attention, as torch's op or written out, whose mask is at most padding."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._core.library import ops
from ...attention import LARGEST_HEAD
from ..probes import NotEquivalent, failure_means
from . import nodes
from .editing import Edit
from .nodes import aliases_of, arguments_of, example_of, name_of, same, same_sizes, shape_of
from .possible import Possible
from .report import Log
from .softmax import Chain, Softmax, identify

aten = torch.ops.aten

_SDPA = frozenset({"scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"})
_NO_PADDING = "its mask is no padding, or the graph does not show that it is"


class _Found(NamedTuple):
    result: Node
    operands: list[Node]  # `[batch, heads, tokens, size]`
    scale: float | None
    mask: Node | None
    softmax: Softmax
    is_causal: bool = False
    rank: int = 4  # of the scores that the mask meets, which is 3 if they have no axis for heads


def place_attention(graph: Graph, skip_padding: bool, log: Log) -> None:
    finder = _Finder(bool(nodes.named(graph, nodes.PACKED_PRODUCTS)), skip_padding)
    for node in nodes.named(graph, _SDPA | {"bmm", "cpuops.encoder_attention"}):
        try:
            with failure_means("it could not be matched"):
                if name_of(node) == "cpuops.encoder_attention":
                    finder.narrow_mask(node)
                elif found := (finder.written_out if name_of(node) == "bmm" else finder.sdpa)(node):
                    log.match(*finder.replace(found))
        except NotEquivalent as reason:
            log.miss({node: str(reason)})


class _Finder:
    def __init__(self, is_packed: bool, skip_padding: bool) -> None:
        self._takes_halves, self._skip_padding = is_packed or skip_padding, skip_padding
        self._possible = Possible()
        self._masks: dict[Hashable, Node] = {}  # Attentions in one program must have one node.

    def sdpa(self, node: Node) -> _Found:
        given = arguments_of(node)
        operands, mask = [given[name] for name in ("query", "key", "value")], given["attn_mask"]
        result, *others = node.users if isinstance(example_of(node), tuple) else [node]
        if given["dropout_p"]:
            raise NotEquivalent("it has dropout")
        if others or (result is not node and result.args[1]):
            raise NotEquivalent("it keeps a value for the backward pass")
        if nodes.has_symbolic_arguments(node):
            raise NotEquivalent("it computes with a number that may change")
        if any(len(shape_of(x)) != 4 for x in operands):
            raise NotEquivalent("it is not shaped [batch, heads, tokens, size]")
        if given["is_causal"] and (mask or not same(*(shape_of(x)[2] for x in operands[:2]))):
            raise NotEquivalent("it is causal, with a mask or with other tokens than its own")

        def weights(scores: Tensor, mask: Tensor) -> Tensor:
            scores = scores + (mask.float().log() if mask.dtype is torch.bool else mask)
            return scores.softmax(-1).nan_to_num()

        softmax = identify(weights, [torch.zeros(())] if mask is None else self._cases(mask, 4))
        return _Found(result, operands, given["scale"], mask, softmax, given["is_causal"])

    def written_out(self, node: Node) -> _Found | None:
        if (chain := Chain.before(node, self._possible)) is None:
            return None
        q, transposed = nodes.operands_of(chain.scores)[0], chain.scores.args[1]
        count, *sizes = shape_of(q)
        if chain.mask is None:
            cases, shapes = [torch.zeros(())], map(shape_of, aliases_of(q))
            heads = (s[:2] for s in shapes if len(s) == 4 and same_sizes(s[2:], sizes))
            leading = next(heads, [count, 1])
        else:
            cases = self._cases(chain.mask, len(chain.masked_shape))
            leading = [*chain.masked_shape[:-2], 1][:2]
        softmax, edit = identify(chain.run, cases), Edit(node)

        def unfolded(x: Any) -> Node:
            shape = [*leading, *shape_of(x)[1:]]
            earlier = [each for each in aliases_of(x) if same_sizes(shape_of(each), shape)]
            return earlier[-1] if earlier else edit.reshaped(x, shape)

        k = edit.permuted(unfolded(transposed), [0, 1, 3, 2])
        operands = [unfolded(q), k, unfolded(node.args[1])]
        rank = len(chain.masked_shape)
        return _Found(node, operands, softmax.scale, chain.mask, softmax, rank=rank)

    def narrow_mask(self, node: Node) -> None:
        """A packed model calls the op itself, with a row of the mask for each query."""
        if (mask := arguments_of(node)["mask"]) is not None:
            self._cases(mask, 4)
            narrow = self._keys(Edit(node), mask, 4, torch.tensor(True))
            node.replace_input_with(mask, narrow)

    def replace(self, found: _Found) -> tuple[Node, str]:
        (q, k, v), edit = found.operands, Edit(found.result)
        self._require_fit(q, k, v)
        if found.is_causal:
            edit.finish(new := edit(ops.decode_attention.default, q, k, v, found.scale))
            return new, "causal"
        mask, (_, shown, unseen) = None, found.softmax
        if found.mask is not None and shown is not None:
            mask = self._keys(edit, found.mask, found.rank, shown)
        if mask is not None and unseen is not None and not self._skip_padding:
            # The kernel gives zeros if no key is seen. So it sees all, with queries to match.
            has_keys = self._once(edit, aten.any.dim, mask, 3, True)
            lacks_keys = self._once(edit, aten.logical_not.default, has_keys)
            mask = self._once(edit, aten.logical_or.default, mask, lacks_keys)
            if unseen != 1:
                dtype = example_of(q).dtype
                ends = (edit(aten.scalar_tensor.default, x, dtype=dtype) for x in (1, unseen))
                q = edit(aten.mul.Tensor, q, edit(aten.where.self, has_keys, *ends))
        new = edit(ops.encoder_attention.default, q, k, v, mask, found.scale)
        edit.finish(edit.permuted(new, [0, 2, 1, 3]))
        return new, "" if mask is None else "with padding"

    def _require_fit(self, q: Node, k: Node, v: Node) -> None:
        (batch, heads, _, size), (key_batch, key_heads, *_) = shape_of(q), shape_of(k)
        nodes.require_plain([q, k, v])
        if not same(batch, key_batch) or not same_sizes(shape_of(k)[:3], shape_of(v)[:3]):
            raise NotEquivalent("it broadcasts its keys or values")
        if nodes.quotient(heads, key_heads) is None:
            raise NotEquivalent("it broadcasts its queries")
        is_half = example_of(q).dtype is not torch.float32
        if nodes.usual(size) > LARGEST_HEAD or (is_half and not self._takes_halves):
            raise NotEquivalent("torch's kernel may be faster for its dtype or head size")

    def _cases(self, mask: Node, rank: int) -> list[Tensor]:
        """The values of a mask on scores of this rank. It may vary only by sequence and key."""
        values, allowed = self._possible.values(mask), {-1, -rank} if rank in (3, 4) else set()
        if values is None or not self._possible.varying_axes(mask) <= allowed:
            raise NotEquivalent(_NO_PADDING)
        if len(values) > 1 and -1 not in self._possible.varying_axes(mask):
            raise NotEquivalent(_NO_PADDING)
        return values

    def _keys(self, edit: Edit, mask: Node, rank: int, shown: Tensor) -> Node:
        """Bool `[batch or 1, 1, 1, keys]`."""
        key = self._possible.identity(mask), rank, shown.item()
        if key not in self._masks:
            for axis in range(-min(rank - 1, len(shape_of(mask))), -1):
                if not same(shape_of(mask)[axis], 1):
                    mask = edit(aten.slice.Tensor, mask, axis, 0, 1)
            *leading, keys = shape_of(mask)
            mask = edit.reshaped(mask, [math.prod(leading), 1, 1, keys])
            self._masks[key] = mask if key[2] is True else edit(aten.eq.Scalar, mask, key[2])
        return self._masks[key]

    def _once(self, edit: Edit, *call: Any) -> Node:
        if call not in self._masks:
            self._masks[call] = edit(*call)
        return self._masks[call]
