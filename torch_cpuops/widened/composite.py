"""The widened product as PyTorch calls, and its fake."""

import torch.nn.functional as F
from torch import Tensor

from .._core.checks import check_float, check_shape
from .._core.composite import register_fake, widen, without_autocast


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
