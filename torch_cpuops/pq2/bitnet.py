"""transformers' BitNet layers as `PQ2Linear`."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ..packed import TERNARY, Contents, Kind, PackedTensor, pack
from .blocks import quantize
from .layers import PQ2Linear

# Two ways of rounding the activations differ by about 1%; a wrong scale or order, by far more.
_MOST_PROBE_ERROR = 0.05


class BitLinearKind(Kind):
    """A byte holds one code from each quarter of the rows. Its scale divides."""

    dense: Any = "transformers.integrations.bitnet.BitLinear"
    packed = PQ2Linear

    @torch.no_grad()
    def examine(self, layer: Any) -> dict[str, Any]:
        if type(layer) is not self.dense_class(layer):
            raise ValueError(f"it is a {type(layer).__name__}, which may compute something else")
        if layer.weight.is_meta:
            raise ValueError("its weights are on the meta device")
        weight = self._weight(layer)
        trial = PackedTensor.parameter(Contents(*pack(quantize(weight), TERNARY)), weight.dtype)
        _check_agrees(self.build(layer, {"weight": trial}), layer)
        return {}

    @torch.no_grad()
    def matrices(self, layer: Any) -> dict[str, Any]:
        return {"weight": self._weight(layer)}

    @torch.no_grad()
    def build(self, layer: Any, weights: dict[str, PackedTensor], **settings: Any) -> nn.Module:
        """A `PQ2Linear`, after the layer's norm if it has one."""
        if (bias := self._bias(layer)) is not None:
            bias = nn.Parameter(bias.to(layer.bias.dtype), layer.bias.requires_grad)
        packed = PQ2Linear.from_matrix(weights["weight"].matrix, bias, **settings)
        if layer.rms_norm is None:
            return packed
        return nn.Sequential(OrderedDict(rms_norm=layer.rms_norm, linear=packed))

    def _weight(self, layer: Any) -> Tensor:
        if layer.weight.dtype is not torch.uint8:
            raise ValueError(f"its weight is {layer.weight.dtype}, not packed uint8")
        codes = torch.cat([(layer.weight >> shift) & 3 for shift in (0, 2, 4, 6)])
        return (codes.float() - 1) / layer.weight_scale.float().reshape(-1, 1)

    def _bias(self, layer: Any) -> Tensor | None:
        return layer.bias


class AutoBitLinearKind(BitLinearKind):
    """It either rounds its weights at each call, or scales its whole result."""

    dense = "transformers.integrations.bitnet.AutoBitLinear"

    def _weight(self, layer: Any) -> Tensor:
        weight = layer.weight.float()
        if not layer.online_quant:
            return weight * layer.weight_scale.float().reshape(-1, 1)
        inverse = weight.abs().mean().clamp(min=1e-5).reciprocal()
        return ((weight * inverse).round().clamp(-1, 1) / inverse).to(layer.weight.dtype)

    def _bias(self, layer: Any) -> Tensor | None:
        if layer.online_quant or layer.bias is None:
            return layer.bias
        return layer.bias * layer.weight_scale.float()


def _check_agrees(packed: nn.Module, layer: Any) -> None:
    """The reading above relies on transformers' internals, which a release may change."""
    like = layer.weight if layer.weight.is_floating_point() else layer.weight_scale
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, layer.in_features, generator=generator, device="cpu").to(like)
    try:
        with torch.compiler.set_stance("force_eager"):  # its parts would compile, for seconds
            expected = layer.forward(x).float()
    except RuntimeError as error:
        raise ValueError(f"its own forward fails: {error}") from error
    if not (packed(x).float() - expected).norm() <= _MOST_PROBE_ERROR * expected.norm():
        raise ValueError("its results are not those of its ternary weights and scale")
