"""What the composites and fakes have in common."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    """To the precision of the arithmetic: float32, or float64 if it is that already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    device = tensor.device.type
    return nullcontext() if device == "meta" else torch.autocast(device, enabled=False)


def fake_gradients(*arguments: Tensor | None) -> tuple[Tensor, ...]:
    """What a backward op returns for these arguments. The first is never None."""
    first = arguments[0]
    assert first is not None
    return tuple(
        first.new_empty(0, dtype=torch.float32)
        if tensor is None
        else tensor.new_empty(tensor.shape)
        for tensor in arguments
    )
