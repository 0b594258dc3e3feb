"""The packed products as PyTorch calls, and their fakes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.utils.checkpoint import checkpoint

from .._core.checks import (
    check_choice,
    check_float,
    check_has_last_axis,
    check_integer,
    check_shape,
)
from .._core.composite import fake_gradients, register_fake, widen, without_autocast
from . import r8
from .formats import R8
from .matrix import PackedMatrix, check_header, check_size, dense_rows, factors_of, row_slices
from .rotation import check_rotation, hadamard

_GROUP = 32


def linear(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    activations: str,
    signs: Tensor | None,
    block_size: int,
) -> Tensor:
    _check_product(x, matrix, bias, activations, signs, block_size)
    check_header(matrix)
    x, bias = as_autocast_does(x), None if bias is None else as_autocast_does(bias)
    with without_autocast(x):
        inputs = widen(x)
        if signs is not None:
            inputs = hadamard(inputs * signs.to(x.device), block_size)
        if matrix.format == R8:
            inputs = r8.rotate(inputs, factors_of(matrix).to(inputs.dtype))
        if activations == "int8":
            inputs = round_straight_through(inputs, matrix.format == R8)
        parts = [
            _product(inputs, matrix, rows) for rows in row_slices(matrix.out_features, x.shape[-1])
        ]
        out = torch.cat(parts, dim=-1)
        return (out if bias is None else out + bias).to(x.dtype).contiguous()


def embedding(
    indices: Tensor, matrix: PackedMatrix, dtype: torch.dtype, signs: Tensor | None, block_size: int
) -> Tensor:
    check_integer("indices", indices)
    # The padding rows of the packed matrix must not be reachable, nor may indices wrap around.
    row_numbers = torch.arange(matrix.out_features, device=indices.device)
    rows = dense_rows(matrix, row_numbers.index_select(0, indices.flatten()))
    if matrix.format == R8:
        with without_autocast(rows):
            rows = r8.rotate_transposed(rows, factors_of(matrix))
    if signs is not None:
        rows = hadamard(rows, block_size) * signs
    return rows.reshape(*indices.shape, matrix.in_features).to(dtype)


def as_autocast_does(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if device == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


def round_to_int8(x: Tensor, whole_rows: bool = False) -> Tensor:
    """With a scale for each group, or for each row if they are `whole_rows` or have no groups."""
    if x.shape[-1] == 0:
        return x
    size = x.shape[-1] if whole_rows or x.shape[-1] % _GROUP else _GROUP
    groups = x.unflatten(-1, (x.shape[-1] // size, size))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    steps = (groups / torch.where(scales > 0, scales, 1)).round().clamp(-127, 127)
    return (steps * scales).flatten(-2)


def round_straight_through(x: Tensor, whole_rows: bool = False) -> Tensor:
    """`round_to_int8`, with the gradient of the identity."""
    return round_to_int8(x.detach(), whole_rows) + (x - x.detach())


def _product(x: Tensor, matrix: PackedMatrix, rows: slice) -> Tensor:
    def multiply(x: Tensor) -> Tensor:
        indices = torch.arange(rows.start, rows.stop, device=x.device)
        return F.linear(x, dense_rows(matrix, indices).to(x.dtype))

    # Otherwise autograd would keep every slice, and so the whole matrix, expanded.
    if x.requires_grad and not _are_functorch_transforms_active():
        return checkpoint(multiply, x, use_reentrant=False, preserve_rng_state=False)
    return multiply(x)


def check_activations(activations: str) -> None:
    check_choice("activations", activations, "int8", "float")


def _check_product(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    activations: str,
    signs: Tensor | None,
    block_size: int,
) -> None:
    check_float("x", x)
    check_has_last_axis("x", x)
    check_size(matrix, beside=x)
    if x.shape[-1] != matrix.in_features:
        raise ValueError(
            f"x must have the weight's {matrix.in_features} features in its last axis, "
            f"got {list(x.shape)}"
        )
    if bias is not None:
        check_float("bias", bias, beside=x)
        check_shape("bias", bias, [matrix.out_features], "[N]")
    check_activations(activations)
    check_rotation(signs, block_size, matrix.in_features)


@register_fake("cpuops::packed_linear")
def _fake(
    x: Tensor,
    data: Tensor,
    format: str,
    out_features: int,
    bias: Tensor | None = None,
    activations: str = "int8",
    signs: Tensor | None = None,
    block_size: int = 0,
) -> Tensor:
    matrix = PackedMatrix(data, format, out_features)
    _check_product(x, matrix, bias, activations, signs, block_size)
    return x.new_empty(*x.shape[:-1], out_features)


@register_fake("cpuops::packed_linear_backward")
def _fake_backward(
    grad: Tensor, data: Tensor, format: str, out_features: int, bias: Tensor | None, *_: object
) -> tuple[Tensor, ...]:
    in_features = PackedMatrix(data, format, out_features).in_features
    return fake_gradients(grad.new_empty(*grad.shape[:-1], in_features), bias)


@register_fake("cpuops::packed_project")
def _fake_project(
    x: Tensor, data: list[Tensor], formats: list[str], out_features: list[int], *_: object
) -> list[Tensor]:
    return [_fake(x, *matrix) for matrix in zip(data, formats, out_features, strict=True)]


@register_fake("cpuops::packed_outputs")
def _fake_outputs(
    x: Tensor, data: Tensor, format: str, out_features: int, first: int, last: int, *options: Any
) -> Tensor:
    _fake(x, data, format, out_features, *options)
    if not 0 <= first <= last <= out_features:
        raise ValueError(
            f"first and last must be in order between 0 and {out_features}, got {first} and {last}"
        )
    return x.new_empty(*x.shape[:-1], last - first)


@register_fake("cpuops::packed_outputs_backward")
def _fake_outputs_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    data, format, out_features, _, _, bias = arguments
    return _fake_backward(grad, data, format, out_features, bias)


@register_fake("cpuops::packed_embedding")
def _fake_embedding(
    indices: Tensor, data: Tensor, format: str, num_embeddings: int, dtype: torch.dtype, *_: object
) -> Tensor:
    matrix = PackedMatrix(data, format, num_embeddings)
    check_size(matrix, beside=indices)
    return data.new_empty((*indices.shape, matrix.in_features), dtype=dtype)


@register_fake("cpuops::packed_mlp")
def _fake_mlp(x: Tensor, gate_data: Tensor, *arguments: Any) -> Tensor:
    gate_format, _, _, hidden_features, out_features = arguments[2:7]
    _fake(x, gate_data, gate_format, hidden_features)
    return x.new_empty(*x.shape[:-1], out_features)


@register_fake("cpuops::packed_mlp_backward")
def _fake_mlp_backward(_grad: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    gate_bias, up_bias, down_bias = arguments[8:11]
    return fake_gradients(x, gate_bias, up_bias, down_bias)
