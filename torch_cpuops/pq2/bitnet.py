"""transformers' BitNet layers as `PQ2Linear`."""

import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import quantize
from .layers import PQ2Linear

# Two ways of rounding the activations differ by about 1%; a wrong scale or order, by far more.
_MOST_PROBE_ERROR = 0.05


def bitnet_kinds() -> tuple[type, ...]:
    """Importing them is slow, and no model can hold one before somebody has."""
    module = sys.modules.get("transformers.integrations.bitnet")
    return () if module is None else (module.BitLinear, module.AutoBitLinear)


@torch.no_grad()
def from_bitnet(layer: Any, activations: str) -> nn.Module:
    """A `PQ2Linear` with the matrix that `layer` multiplies by, after its norm if it has one."""
    if layer.weight.is_meta:
        raise ValueError("its weights are on the meta device")
    weight, bias = _auto_terms(layer) if isinstance(layer, nn.Linear) else _packed_terms(layer)
    if bias is not None:
        bias = nn.Parameter(bias.to(layer.bias.dtype), layer.bias.requires_grad)
    packed: nn.Module = PQ2Linear.from_blocks(quantize(weight), bias, activations=activations)
    if layer.rms_norm is not None:
        packed = nn.Sequential(OrderedDict(rms_norm=layer.rms_norm, linear=packed))
    _check_agrees(packed, layer)
    return packed


def _packed_terms(layer: Any) -> tuple[Tensor, Tensor | None]:
    """A byte of `BitLinear` holds one code from each quarter of the rows. Its scale divides."""
    if layer.weight.dtype is not torch.uint8:
        raise ValueError(f"its weight is {layer.weight.dtype}, not packed uint8")
    codes = torch.cat([(layer.weight >> shift) & 3 for shift in (0, 2, 4, 6)])
    return (codes.float() - 1) / layer.weight_scale.float().reshape(-1, 1), layer.bias


def _auto_terms(layer: Any) -> tuple[Tensor, Tensor | None]:
    """`AutoBitLinear` either rounds its weights at each call, or scales its whole result."""
    weight = layer.weight.float()
    if layer.online_quant:
        inverse = weight.abs().mean().clamp(min=1e-5).reciprocal()
        return ((weight * inverse).round().clamp(-1, 1) / inverse).to(
            layer.weight.dtype
        ), layer.bias
    scale = layer.weight_scale.float()
    return weight * scale.reshape(-1, 1), None if layer.bias is None else layer.bias * scale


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
