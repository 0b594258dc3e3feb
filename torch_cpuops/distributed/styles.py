"""Lets torch's `ColwiseParallel` and `RowwiseParallel` split packed layers.

Left alone they would expand the weight to cut it up.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.tensor import DeviceMesh, Shard
from torch.distributed.tensor.parallel.style import ColwiseParallel, RowwiseParallel

from ..packed import PackedEmbedding, PackedLinear
from .layers import SplitLayer, split

Apply = Callable[[Any, nn.Module, DeviceMesh], nn.Module]


def extend() -> None:
    for style in (ColwiseParallel, RowwiseParallel):
        style._apply = _also_for_packed_layers(style._apply)  # type: ignore[assignment]


def _also_for_packed_layers(stock: Apply) -> Apply:
    @functools.wraps(stock)
    def apply(style: Any, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, PackedLinear | PackedEmbedding):
            return stock(style, module, device_mesh)
        if isinstance(module, SplitLayer):
            raise ValueError(f"this layer has been split already: {module}")
        # The style works on an empty dense layer, and the packed one takes over the outcome.
        dense: Any = stock(style, _stand_in(module), device_mesh)
        (placement,) = dense.weight.placements
        if type(placement) is not Shard:
            raise ValueError(f"a packed matrix is split by Shard(0) or Shard(1), got {placement}")
        split(module, device_mesh, placement.dim, style.src_data_rank)
        if isinstance(module, PackedLinear):
            module.bias = dense.bias
        for hook in dense._forward_pre_hooks.values():
            module.register_forward_pre_hook(hook)
        for hook in dense._forward_hooks.values():
            module.register_forward_hook(hook)
        return module

    return apply


def _stand_in(layer: PackedLinear | PackedEmbedding) -> nn.Module:
    if isinstance(layer, PackedEmbedding):
        return nn.Embedding(layer.num_embeddings, layer.embedding_dim, device="meta")
    dense = nn.Linear(layer.in_features, layer.out_features, device="meta")
    dense.register_parameter("bias", layer.bias)
    return dense
