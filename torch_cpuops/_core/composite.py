"""What the composites and fakes have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import library, lowering, written_views  # noqa: F401 (the library defines the ops)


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


def register_fake(name: str) -> Callable[[Callable], Callable]:
    """As torch's. One meta argument sends a call to its fake, whose results hold no values."""

    def register(fake: Callable) -> Callable:
        op = getattr(torch.ops.cpuops, name.removeprefix("cpuops::")).default

        def checked(*args: Any) -> Any:
            results = fake(*args)
            if not all(result.is_meta for result in _tensors_in(results)):
                for argument, value in zip(op._schema.arguments, args, strict=False):
                    if any(tensor.is_meta for tensor in _tensors_in(value)):
                        raise ValueError(f"{argument.name} must be on cpu, got meta")
            return results

        torch.library.register_fake(name, checked)
        lowering.register_rule(op, written_views.register_twin(op, checked))
        return fake

    return register


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
