"""Keeps the memory of the modules that a plan calls, as a program keeps that of its own."""

import torch
from torch import Tensor, nn

from ..packed import PackedTensor


def hold_memory(*modules: nn.Module) -> object:
    """While the result lives, another thread's `share_memory()` frees nothing under their ops."""
    tensors: list[Tensor] = []
    for module in modules:
        tensors += [*module.parameters(), *module.buffers()]
    for weight in [each for each in tensors if isinstance(each, PackedTensor)]:
        tensors += [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    return torch.classes.cpuops._HeldMemory([*filter(_has_own_memory, tensors)])


def _has_own_memory(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout is torch.strided
