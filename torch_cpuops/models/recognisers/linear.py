"""Half-precision `nn.Linear` on CPUs where PyTorch has no fast product for that dtype.

There, PyTorch multiplies one row at a time, or oneDNN emulates the instructions. Both accumulate in
float32 and round once, so widening the operands for a float32 product changes only the speed.
"""

import os
import platform

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.dispatch import is_dense_on_cpu, uses_kernel
from ...widened import widened_linear
from ..shortcut import Shortcut

# Below either of these, widening takes longer than PyTorch's whole forward product.
_FEWEST_ROWS = 4
_FEWEST_MULTIPLIES = 1 << 17


class WidenedLinear(Shortcut):
    def __call__(self, input: Tensor) -> Tensor:
        module = self.module()
        if not is_dense_on_cpu(input) or input.dim() == 0 or not self.has_probed_code(module):
            return self.stock(input)
        weight, bias, size = module.weight, module.bias, input.numel()
        small = _surely(size < _FEWEST_ROWS * module.in_features) or _surely(
            size * module.out_features < _FEWEST_MULTIPLIES
        )
        if (not small or input.requires_grad) and _gains(input, weight, bias):
            return widened_linear(input, weight, bias)
        return F.linear(input, weight, bias)


def _surely(condition: bool) -> bool:
    """A compiled graph must not be specialised on a length that is meant to vary."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def recognise(module: nn.Module) -> Shortcut | None:
    if type(module) is not nn.Linear or not is_slow_in_torch(module.weight.dtype):
        return None
    return WidenedLinear(module, "widened_linear: PyTorch has no fast product for its dtype here")


def _has_bfloat16_instructions() -> bool:
    """oneDNN claims bfloat16 wherever there is AVX-512, and emulates it if it has to."""
    features = torch.cpu.get_capabilities()
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return limit.upper() not in ("AVX512_CORE", "AVX512_CORE_VNNI") and bool(
        features.get("avx512_bf16") or features.get("avx_ne_convert")
    )


def _find_onednn_dtypes() -> tuple[torch.dtype, ...]:
    if not torch.backends.mkldnn.is_available():
        return ()
    mkldnn = torch.ops.mkldnn
    fast = {
        torch.bfloat16: mkldnn._is_mkldnn_bf16_supported() and _has_bfloat16_instructions(),
        torch.float16: mkldnn._is_mkldnn_fp16_supported(),
    }
    return tuple(dtype for dtype, is_fast in fast.items() if is_fast)


# Measured on x86. Elsewhere PyTorch may reach a fast product by another road than oneDNN.
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_HALF_DTYPES = (torch.bfloat16, torch.float16) if _IS_X86 else ()
_ONEDNN_DTYPES = _find_onednn_dtypes()


def is_slow_in_torch(dtype: torch.dtype) -> bool:
    return dtype in _HALF_DTYPES and not (dtype in _ONEDNN_DTYPES and torch.backends.mkldnn.enabled)


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        is_slow_in_torch(x.dtype)
        and weight.dtype is x.dtype
        and (bias is None or bias.dtype is x.dtype)
        and type(weight) is nn.Parameter  # not a quantized or sharded subclass
        and is_dense_on_cpu(weight)
        and weight.numel() > 0
        and x.size(-1) == weight.size(1)
        and not torch.is_autocast_enabled("cpu")
        and uses_kernel(x, weight)
    )
