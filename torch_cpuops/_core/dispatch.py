"""The choice, made for each call, between a kernel and its composite."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

KERNEL_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})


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


def uses_kernel(*tensors: Tensor | None) -> bool:
    """Whether a call on these floating-point tensors, some of which may be None, uses a kernel."""
    for tensor in tensors:
        if tensor is not None and not (
            isinstance(tensor, Tensor) and tensor.is_cpu and tensor.dtype in KERNEL_DTYPES
        ):
            return False
    return not (_switch.off or forward_ad._current_level >= 0 or _are_functorch_transforms_active())


def for_kernels(weight: Tensor) -> Tensor:
    """For an op that has no composite: on the CPU and in a kernel's dtype, copied only if not."""
    weight = weight.detach() if weight.is_meta else weight.detach().cpu()
    return weight if weight.dtype in KERNEL_DTYPES else weight.float()


def is_dense_on_cpu(x: Any) -> TypeGuard[Tensor]:
    """Anything else, such as a nested or sparse tensor, is for a model's own code."""
    return isinstance(x, Tensor) and x.is_cpu and x.layout is torch.strided and not x.is_nested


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
