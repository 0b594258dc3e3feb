"""Packs diffusers' `GGUFLinear`, which expands its weight on every call, on the same blocks."""

from typing import Any

import torch
from torch import Tensor, nn

from ...packed import FORMATS, Blocks, Kind, PackedLinear, PackedTensor, register


@register
class GGUFLinearKind(Kind):
    dense = "diffusers.quantizers.gguf.utils.GGUFLinear"
    packed = PackedLinear

    def examine(self, layer: Any) -> dict[str, Any]:
        if type(layer) is not self.dense_class(layer):
            raise ValueError(f"it is a {type(layer).__name__}, which may compute something else")
        if _format(layer) not in (*FORMATS, "BF16", None):
            raise ValueError(f"its blocks are {_format(layer)}, which has no kernel")
        if layer.bias is not None and not layer.bias.is_floating_point():
            raise ValueError("its bias is in blocks too")
        return {}

    def matrices(self, layer: Any) -> dict[str, Tensor | Blocks]:
        format = _format(layer)
        data = layer.weight if format is None else layer.weight.as_tensor()
        if format in FORMATS:
            return {"weight": Blocks(data, format, layer.compute_dtype)}
        # Floats are rounded to the format that was asked for, like those of any other layer.
        values = data.view(torch.bfloat16) if format == "BF16" else data
        return {"weight": values.to(layer.compute_dtype)}

    def build(self, layer: Any, weights: dict[str, PackedTensor], **settings: Any) -> nn.Module:
        packed = super().build(layer, weights, **settings)
        for name in ("compute_dtype", "device", "source_cls"):
            vars(packed).pop(name, None)
        if (bias := layer.bias) is not None and bias.dtype is not layer.compute_dtype:
            packed.bias = nn.Parameter(bias.detach().to(layer.compute_dtype), bias.requires_grad)
        return packed


def _format(layer: Any) -> Any:
    """GGUF's name for the type of its weight, or None for a plain tensor."""
    return layer.weight.quant_type.name if hasattr(layer.weight, "quant_type") else None
