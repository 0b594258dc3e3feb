"""The choice, made for each call, between a kernel and its composite."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

NATIVE_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})


class _Switch(threading.local):  # torch.compile traces this, unlike a ContextVar
    def __init__(self) -> None:
        self.off = os.environ.get("CPUOPS_DISABLE", "") not in ("", "0")


_switch = _Switch()


@contextmanager
def disabled() -> Iterator[None]:
    """Run the composites instead of the kernels, on this thread."""
    was_off = _switch.off
    _switch.off = True
    try:
        yield
    finally:
        _switch.off = was_off


def runs_native(*tensors: Tensor | None) -> bool:
    """Whether a call on these floating-point tensors, some of which may be None, uses a kernel."""
    for tensor in tensors:
        if tensor is not None and not (
            isinstance(tensor, Tensor) and tensor.is_cpu and tensor.dtype in NATIVE_DTYPES
        ):
            return False
    return not (_switch.off or forward_ad._current_level >= 0 or _are_functorch_transforms_active())


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs more than its `forward`, which a fused kernel would skip."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def call(op: torch._ops.OpOverload, *args: Any) -> Any:
    """Call `op`. Arguments of the wrong Python type raise TypeError, not torch's RuntimeError."""
    try:
        return op(*args)
    except RuntimeError as error:
        if "Expected a value of type" in str(error):
            raise TypeError(str(error).partition("\n")[0]) from None
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if value is None and isinstance(argument.type, torch.TensorType):
                raise TypeError(f"{argument.name} must be a tensor, got None") from None
        raise
