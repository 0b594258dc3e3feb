"""The steps of an LSTM or a GRU as a function, and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import recurrence_composite
from .recurrence_composite import Results

_recurrence = ops.packed_recurrence.default
_TENSORS = {"x": 0, "hidden": 1, "cell": 2, "data": 3, "bias": 5, "projection_data": 6}


def packed_recurrence(
    x: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    data: Tensor,
    format: str,
    bias: Tensor | None = None,
    projection_data: Tensor | None = None,
    projection_format: str = "",
    batch_sizes: Sequence[int] | None = None,
    reverse: bool = False,
    activations: str = "int8",
) -> Results:
    """Each step's hidden state, and the last hidden state and cell, of one layer and direction.

    Args:
        x: the products with the inputs: `[T, B, gates]`, or a `PackedSequence`'s `[tokens, gates]`
            with its `batch_sizes`.
        hidden, cell: the first states, `[B, P]` and `[B, H]`. A GRU has no cell.
        data, format, bias: of the packed `weight_hh`.
        projection_data, projection_format: of an LSTM's packed `weight_hr`.
    """
    layer = data, format, bias, projection_data, projection_format
    arguments = x, hidden, cell, *layer, batch_sizes, reverse, activations
    if uses_kernel(x, hidden, cell, bias) and data.is_cpu:
        return call(_recurrence, *arguments)
    if is_traced(x, hidden, cell, bias):
        return record(packed_recurrence, *arguments)
    return recurrence_composite.recurrence(*arguments)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.save_for_backward(*(inputs[place] for place in _TENSORS.values()))
    ctx.options = [None if isinstance(value, Tensor) else value for value in inputs]


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    """Runs the composite now, so that a call whose gradients nobody asks for has cost nothing."""
    arguments, needs = list(ctx.options), ctx.needs_input_grad
    wanted = [place for place, is_needed in enumerate(needs) if is_needed]
    for place, tensor in zip(_TENSORS.values(), ctx.saved_tensors, strict=True):
        arguments[place] = tensor.detach().requires_grad_() if place in wanted else tensor
    with torch.enable_grad():
        results = recurrence_composite.recurrence(*arguments)
    pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
    outputs, upstream = [result for result, _ in pairs], [grad for _, grad in pairs]
    leaves = [arguments[place] for place in wanted]
    found = iter(torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True))
    return tuple(next(found) if is_needed else None for is_needed in needs)


torch.library.register_autograd("cpuops::packed_recurrence", _backward, setup_context=_save)
