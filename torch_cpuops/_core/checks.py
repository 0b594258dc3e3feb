"""Argument checks for the composites and fakes. The kernels make the same ones in C++."""

from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch._subclasses.fake_tensor import is_fake


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_values(tensor: Tensor) -> bool:
    """Whether a check may read the tensor."""
    return not (
        torch.compiler.is_compiling()
        or tensor.is_meta
        or is_batchedtensor(tensor)
        or is_fake(tensor)
    )


def check_tensor(name: str, tensor: object, beside: Tensor | None = None) -> None:
    """`beside` is the tensor whose device this one must share."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device}, got {tensor.device}")


def check_float(name: str, tensor: Tensor, beside: Tensor | None = None) -> None:
    check_tensor(name, tensor, beside)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {dtype_name(tensor.dtype)}")


def check_dtype(
    name: str, tensor: Tensor, *dtypes: torch.dtype, beside: Tensor | None = None
) -> None:
    check_tensor(name, tensor, beside)
    if tensor.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys(dtype_name(dtype) for dtype in dtypes))
        raise TypeError(f"{name} must be {expected}, got {dtype_name(tensor.dtype)}")


def check_integer(name: str, tensor: Tensor) -> None:
    check_dtype(name, tensor, torch.int32, torch.int64)


def check_rank(name: str, tensor: Tensor, rank: int, layout: str) -> None:
    if tensor.dim() != rank:
        raise ValueError(f"{name} must have shape {layout}, got {list(tensor.shape)}")


def check_shape(name: str, tensor: Tensor, expected: Sequence[int], layout: str) -> None:
    if tuple(tensor.shape) != tuple(expected):
        raise ValueError(
            f"{name} must have shape {layout} = {list(expected)}, got {list(tensor.shape)}"
        )


def check_has_last_axis(name: str, tensor: Tensor) -> None:
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar")


def check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_number(name: str, value: object) -> None:
    """Also before a kernel: torch would read a tensor as a float, and lose its gradient."""
    if type(value) is not float and not isinstance(value, Real | torch.SymFloat):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def check_between(name: str, value: float, low: float, high: float) -> None:
    check_number(name, value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value:g}")


def check_eps(eps: float) -> None:
    check_between("eps", eps, 0, 1e30)


def check_no_gradients(**tensors: Tensor | None) -> None:
    """For calls that write in place."""
    for name, tensor in tensors.items():
        if torch.is_grad_enabled() and tensor is not None and tensor.requires_grad:
            raise ValueError(
                f"{name} requires a gradient, which an in-place call does not give; "
                "call it under torch.no_grad(), or use the functional op"
            )
