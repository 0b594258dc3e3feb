"""Half-precision `nn.Linear` on CPUs where PyTorch has no fast product for that dtype.

There, PyTorch multiplies one row at a time, and its backward pass is a scalar loop. It accumulates
in float32 and rounds once, so widening the operands for the float32 GEMM changes only the speed.
"""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_cpuops._dispatch import runs_native

from ._replacement import Replacement

# Below either of these, widening takes longer than PyTorch's whole forward product.
_FEWEST_ROWS = 8
_FEWEST_MULTIPLIES = 1 << 21
_PANEL_ELEMENTS = 1 << 19  # weights widened at a time: bounds the extra memory, and stays in cache


class WidenedLinear(Replacement):
    def __call__(self, input: Tensor) -> Tensor:
        module = self.module()
        weight, bias, size = module.weight, module.bias, input.numel()
        small = _surely(size < _FEWEST_ROWS * module.in_features) or _surely(
            size * module.out_features < _FEWEST_MULTIPLIES
        )
        if (not small or input.requires_grad) and _gains(input, weight, bias):
            return _Product.apply(input, weight, bias)
        return F.linear(input, weight, bias)


def _surely(condition: bool) -> bool:
    """A compiled graph must not be specialised on a length that is meant to vary."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def recognise(module: nn.Module) -> Replacement | None:
    if type(module) is not nn.Linear or module.weight.dtype not in _SLOW_DTYPES:
        return None
    return WidenedLinear(module, "float32 GEMM: this CPU has no fast one for half precision")


def _find_slow_dtypes() -> tuple[torch.dtype, ...]:
    # Measured on x86. Elsewhere PyTorch may reach a fast product by another road than oneDNN.
    if (
        platform.machine().lower() not in ("x86_64", "amd64")
        or not torch.backends.mkldnn.is_available()
    ):
        return ()
    fast = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return tuple(dtype for dtype, supported in fast.items() if not supported)


_SLOW_DTYPES = _find_slow_dtypes()


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        x.dtype in _SLOW_DTYPES
        and weight.dtype is x.dtype
        and (bias is None or bias.dtype is x.dtype)
        and type(weight) is nn.Parameter  # not a quantized or sharded subclass
        and weight.numel() > 0
        and x.size(-1) == weight.size(1)
        and not torch.is_autocast_enabled("cpu")
        and runs_native(x, weight)
    )


def _panels(weight: Tensor) -> list[slice]:
    rows = max(256, _PANEL_ELEMENTS // weight.size(1))
    return [slice(start, start + rows) for start in range(0, weight.size(0), rows)]


class _Product(torch.autograd.Function):
    """Saves the half-precision operands for the backward pass, not their widened copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        wide = x.float()
        out = x.new_empty(*x.shape[:-1], weight.size(0))
        for panel in _panels(weight):
            wide_bias = None if bias is None else bias[panel].float()
            out[..., panel] = F.linear(wide, weight[panel].float(), wide_bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, weight.size(0))
        grad_x = grad_weight = None
        if needs_x:
            grad_x = rows.new_zeros(rows.size(0), weight.size(1), dtype=torch.float32)
        if needs_weight:
            grad_weight = rows.new_empty(weight.shape)
            wide = x.reshape(-1, weight.size(1)).float()
        for panel in _panels(weight):
            wide_grad = rows[:, panel].float()
            if grad_x is not None:
                grad_x.addmm_(wide_grad, weight[panel].float())
            if grad_weight is not None:
                grad_weight[panel] = wide_grad.T @ wide
        if grad_x is not None:
            grad_x = grad_x.to(grad.dtype).view(*grad.shape[:-1], weight.size(1))
        return grad_x, grad_weight, rows.sum(0) if needs_bias else None
