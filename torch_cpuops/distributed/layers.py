"""Packed layers of which each rank holds a part. They take and return DTensors.

`matrix` and `rotation` are the rank's own. The sizes, `blocks` and state dicts are the whole's.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.utils.weak import WeakIdKeyDictionary

from .._core.checks import check_integer, has_values
from ..packed import (
    Contents,
    PackedEmbedding,
    PackedLinear,
    Rotation,
    WeightedModule,
    are_equal,
    pack,
    packed_linear,
    unpack,
)
from .share import Share

# For each whole matrix that is still alive, its part: tied layers that are split alike stay tied.
_parts = WeakIdKeyDictionary()


def split(layer: Any, mesh: DeviceMesh, axis: int, source_rank: int | None) -> None:
    """In place, since `parallelize_module` cannot replace a layer."""
    if axis == 1 and getattr(layer, "reorders_input", False):
        raise ValueError(
            "this layer reorders its input, so its inputs cannot be split: "
            "use ColwiseParallel(output_layouts=Replicate())"
        )

    def from_source(x: Tensor) -> Tensor:
        return distribute_tensor(x, mesh, src_data_rank=source_rank).to_local()

    whole, blocks, rotation = layer.weight, from_source(layer.blocks), layer.rotation
    if rotation is not None:
        rotation = replace(rotation, signs=from_source(rotation.signs.clone()))
    kind: type = type(layer)
    layer.__class__ = _split_class(kind)
    layer.share = Share(mesh, axis, tuple(whole.shape), layer.format, layer.block_size)
    layer._keep_share(blocks, whole.contents.format, rotation)
    part = _parts.setdefault(whole.packed_data, {}).setdefault(layer.share, layer.weight)
    if not has_values(part.packed_data) or are_equal(part, layer.weight):
        layer.weight = part


@dataclass(frozen=True)
class _Part(Contents):
    """A rank's part of a matrix, in a weight of the whole's shape."""

    whole_shape: tuple[int, int] = (0, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole_shape

    def rows(self, indices: Tensor, dtype: torch.dtype) -> NoReturn:
        raise RuntimeError(
            "a split packed layer's weight has no values on any one rank: "
            "call packed.dequantize(layer.blocks.full_tensor(), layer.format) on all of them"
        )


@functools.cache
def _split_class(kind: type) -> type:
    """A subclass's own `forward` stays outermost, and sees the whole layer's DTensors."""
    base: type = SplitLinear if issubclass(kind, PackedLinear) else SplitEmbedding
    return base if issubclass(base, kind) else type(f"Split{kind.__name__}", (kind, base), {})


class SplitLayer(WeightedModule):
    share: Share
    whole_signs: Tensor | None

    def _keep_share(self, blocks: Tensor, format: str, rotation: Rotation | None) -> None:
        size, signs = (0, None) if rotation is None else (rotation.block_size, rotation.signs)
        self.share = replace(self.share, format=format, rotation_block_size=size)
        self.whole_signs = signs
        held = self.share.held if self.share.axis == 1 else range(self.share.shape[1])
        own = None if signs is None else Rotation(size, signs[held.start : held.stop])
        blocks = blocks.index_select(self.share.axis, self.share.places(blocks.device))
        matrix, grid = pack(blocks, format), self.weight.contents.column_grid
        part = _Part(*matrix, column_grid=grid, whole_shape=self.share.shape)
        self._hold(part.rotated(own), self.weight.dtype)

    def _stored_blocks(self, name: str) -> DTensor:
        return self.share.join(super()._stored_blocks(name))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.whole_signs is not None:
            destination[prefix + "rotation_signs"] = self.whole_signs.clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Is whole for a moment, so that it checks and loads as any packed layer does."""
        key = prefix + "blocks"
        state_dict = {name: x for name, x in state_dict.items() if x is not self.weight}
        if not any(prefix + each in state_dict for each in ("blocks", "rotation_signs", "weight")):
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        if isinstance(blocks := state_dict.get(key), DTensor):
            state_dict = {**state_dict, key: blocks.full_tensor()}
        before, signs = self.weight, self.whole_signs
        rotation = None if signs is None else Rotation(self.block_size, signs)
        if blocks is None:  # a new rotation may need blocks that the neighbours hold
            old = self._stored_blocks("weight").full_tensor()
        else:  # only what a failed load leaves in place
            old = self.packed_data.new_zeros(self.blocks.shape)
            old.index_copy_(self.share.axis, self.share.places(old.device), unpack(self.matrix))
        whole = Contents(*pack(old, self.format), column_grid=before.contents.column_grid)
        self._hold(whole.rotated(rotation), before.dtype)
        try:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            self._keep_share(unpack(self.matrix), self.format, self.rotation)
            before.hold(self.weight.contents)  # so that tied layers stay tied
            self.weight = before

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {Shard(self.share.axis)!r} of {self.share.mesh.size()}"


class SplitLinear(SplitLayer, PackedLinear):
    bias: Any  # a DTensor or None

    def forward_cpu(self, x: Any) -> Tensor:
        share, margins, bias = self.share, self.share.margins, self.bias
        if x.size(-1) != self.in_features:
            raise ValueError(
                f"x must have the weight's {self.in_features} features in its last axis, "
                f"over all ranks, got {list(x.shape)}"
            )
        if share.axis == 0:
            x = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
            out = self._product(x, None if bias is None else F.pad(bias.to_local(), margins))
            out = out.narrow(-1, margins[0], len(share.own)).contiguous()
            return share.as_shard(out, -1, self.out_features)

        x = x.redistribute(placements=[Shard(-1)]).to_local()
        if any(margins):  # zeros stand for the inputs that the neighbours multiply
            x = F.pad(x, margins)
        if bias is not None:  # only one term of the sum has it
            bias = bias.to_local(grad_placements=[Partial()]) * (share.mesh.get_local_rank() == 0)
        return DTensor.from_local(self._product(x, bias), share.mesh, [Partial()])

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return packed_linear(
            x, self.matrix, bias, activations=self.activations, rotation=self.rotation
        )


class SplitEmbedding(SplitLayer, PackedEmbedding):
    def forward_cpu(self, indices: Any) -> Tensor:
        share, own = self.share, self.share.own
        indices = indices.full_tensor()
        if share.axis == 1:
            rows = super().forward_cpu(indices)
            rows = rows.narrow(-1, share.margins[0], len(own))
            return share.as_shard(rows.contiguous(), -1, self.embedding_dim)

        check_integer("indices", indices)
        is_outside = (indices < 0) | (indices >= self.num_embeddings)
        if has_values(indices) and is_outside.any():
            raise IndexError(
                f"indices must be in [0, {self.num_embeddings}), got {indices[is_outside][0]}"
            )
        is_own = (indices >= own.start) & (indices < own.stop)
        rows = indices.new_zeros(*indices.shape, self.embedding_dim, dtype=self.weight.dtype)
        rows[is_own] = super().forward_cpu(indices[is_own] - share.held.start)
        return DTensor.from_local(rows, share.mesh, [Partial()])
