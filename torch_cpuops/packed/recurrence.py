"""The steps of an LSTM or a GRU as a function."""

from collections.abc import Sequence

from torch import Tensor

from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import recurrence_composite
from .recurrence_composite import Results

_recurrence = ops.packed_recurrence.default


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
