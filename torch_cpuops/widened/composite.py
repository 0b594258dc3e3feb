"""The widened product as PyTorch calls, its fake and its count of operations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._core.checks import check_float, check_shape
from .._core.composite import register_fake, widen, without_autocast
from .._core.library import ops


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_float("x", x)
    check_float("weight", weight)
    check_shape("weight", weight, (weight.size(0), x.size(-1)), "[N, K]")
    if bias is not None:
        check_float("bias", bias)
        check_shape("bias", bias, weight.shape[:1], "[N]")
    wide = widen(x)
    with without_autocast(x):
        out = F.linear(wide, weight.to(wide.dtype), None if bias is None else bias.to(wide.dtype))
    return out.to(x.dtype)


@register_fake("cpuops::widened_linear")
def _fake(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.size(0))


@register_flop_formula(ops.widened_linear)
def _flops(x: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * math.prod(x) * weight[0]
