"""A drop-in `nn.EmbeddingBag` with packed rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import check_tensor, has_values
from .._core.dispatch import call, uses_kernel
from .._core.library import ops
from .embedding import EmbeddingKind
from .kinds import register
from .module import WeightedModule
from .weight import PackedTensor

_bags = ops._packed_bags.default


class PackedEmbeddingBag(WeightedModule, nn.EmbeddingBag):
    """What `quantize` makes of an `nn.EmbeddingBag`."""

    def forward_cpu(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        table, padding, has_last = self.weight, self.padding_idx, self.include_last_offset
        if isinstance(table, PackedTensor):  # unless one is swapped in, as by `torch.func`
            check_tensor("input", input, beside=table.packed_data)
            if input.is_nested:
                input, offsets, has_last = input.values(), input.offsets(), True  # type: ignore[attr-defined]
                if per_sample_weights is not None:
                    per_sample_weights = per_sample_weights.values()
            if _may_reduce_natively(input, table, per_sample_weights):
                options = table.dtype, self.mode, -1 if padding is None else padding, has_last
                return call(_bags, input, offsets, per_sample_weights, *table.matrix, *options)
            input, table, padding = self._with_own_rows(input)
        return F.embedding_bag(
            input,
            table,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=has_last,
            padding_idx=padding,
        )

    def _with_own_rows(self, indices: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Indices, a dense table and its padding index, which give the same bags."""
        count, padding = indices.numel(), self.padding_idx
        like: dict[str, Any] = {"dtype": indices.dtype, "device": indices.device}
        if not torch.compiler.is_compiling() and count > self.num_embeddings:
            return indices, self._look_up(torch.arange(self.num_embeddings, **like)), padding
        places = torch.arange(count, **like).view(indices.shape)
        if padding is None:
            return places, self._look_up(indices.flatten()), None
        rows = self._look_up(F.pad(indices.flatten(), (1, 0), value=padding))
        return (places + 1).masked_fill(indices == padding, 0), rows, 0

    def extra_repr(self) -> str:
        return nn.EmbeddingBag.extra_repr(self) + self._packing_repr()


def _may_reduce_natively(indices: Tensor, table: PackedTensor, weights: Tensor | None) -> bool:
    """That op gives no gradient and is not for graphs, which expand the rows that a call names."""
    if not has_values(indices) or torch.jit.is_tracing():
        return False
    learns = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    return uses_kernel(table, weights) and table.signs is None and not learns


@register
class EmbeddingBagKind(EmbeddingKind):
    dense, packed = nn.EmbeddingBag, PackedEmbeddingBag
