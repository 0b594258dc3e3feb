"""The product with a packed matrix: the function, its composite and its fakes."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.utils.checkpoint import checkpoint

from .._checks import check_choice, check_float, check_has_last_axis, check_shape
from .._composite import fake_gradients, register_fake, widen, without_autocast
from .._dispatch import call, runs_native
from .._library import ops
from .blocks import row_slices
from .packing import PackedWeight, check_header, check_is_packed, check_size, dense_rows
from .rotation import Rotation, check_rotation, hadamard, rotation_arguments

_gemm = ops.pq2_gemm.default
_GROUP = 32


def pq2_gemm(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None = None,
    *,
    activations: str = "int8",
    rotation: Rotation | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for `x` of shape `[..., K]`, rotated first if `rotation` is given.

    `activations="int8"` rounds each run of 32 inputs to int8 with its own scale, and gradients pass
    straight through that. `"float"` is slower and matches the dense product to rounding.
    """
    if type(packed) is not PackedWeight:
        check_is_packed(packed)
    data, out_features = packed
    signs, block_size = (None, 0) if rotation is None else rotation_arguments(rotation)
    return gemm(x, data, out_features, bias, activations, signs, block_size)


def gemm(
    x: Tensor,
    data: Tensor,
    out_features: int,
    bias: Tensor | None,
    activations: str,
    signs: Tensor | None,
    block_size: int,
) -> Tensor:
    """`pq2_gemm` with the op's own arguments."""
    if runs_native(x, bias) and data.is_cpu:
        # torch fills in defaults faster than it parses them.
        if bias is None and signs is None and activations == "int8":
            return call(_gemm, x, data, out_features)
        return call(_gemm, x, data, out_features, bias, activations, signs, block_size)

    packed = PackedWeight(data, out_features)
    check_product(x, packed, bias, activations, signs, block_size)
    check_header(packed)
    x, bias = _autocast(x), None if bias is None else _autocast(bias)
    with without_autocast(x):
        inputs = widen(x)
        if signs is not None:
            inputs = hadamard(inputs * signs.to(x.device), block_size)
        if activations == "int8":
            inputs = _round_to_int8(inputs.detach()) + (inputs - inputs.detach())
        parts = [_product(inputs, packed, rows) for rows in row_slices(out_features, x.shape[-1])]
        out = torch.cat(parts, dim=-1)
        return (out if bias is None else out + bias).to(x.dtype).contiguous()


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if device == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


def _round_to_int8(x: Tensor) -> Tensor:
    groups = x.unflatten(-1, (x.shape[-1] // _GROUP, _GROUP))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    steps = (groups / torch.where(scales > 0, scales, 1)).round().clamp(-127, 127)
    return (steps * scales).flatten(-2)


def _product(x: Tensor, packed: PackedWeight, rows: slice) -> Tensor:
    def multiply(x: Tensor) -> Tensor:
        indices = torch.arange(rows.start, rows.stop, device=x.device)
        return F.linear(x, dense_rows(packed, indices).to(x.dtype))

    # Otherwise autograd would keep every slice, and so the whole matrix, expanded.
    if x.requires_grad and not _are_functorch_transforms_active():
        return checkpoint(multiply, x, use_reentrant=False, preserve_rng_state=False)
    return multiply(x)


def check_activations(activations: str) -> None:
    check_choice("activations", activations, "int8", "float")


def check_product(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None,
    activations: str,
    signs: Tensor | None,
    block_size: int,
) -> None:
    check_float("x", x)
    check_has_last_axis("x", x)
    check_size(packed, beside=x)
    if x.shape[-1] != packed.in_features:
        raise ValueError(
            f"x must have the weight's {packed.in_features} features in its last axis, "
            f"got {list(x.shape)}"
        )
    if bias is not None:
        check_float("bias", bias, beside=x)
        check_shape("bias", bias, [packed.out_features], "[N]")
    check_activations(activations)
    check_rotation(signs, block_size, packed.in_features)


@register_fake("cpuops::pq2_gemm")
def _fake(
    x: Tensor,
    data: Tensor,
    out_features: int,
    bias: Tensor | None = None,
    activations: str = "int8",
    signs: Tensor | None = None,
    block_size: int = 0,
) -> Tensor:
    check_product(x, PackedWeight(data, out_features), bias, activations, signs, block_size)
    return x.new_empty(*x.shape[:-1], out_features)


@register_fake("cpuops::pq2_project")
def _fake_project(
    x: Tensor, data: list[Tensor], out_features: list[int], *_: object
) -> list[Tensor]:
    return [_fake(x, *matrix) for matrix in zip(data, out_features, strict=True)]


@register_fake("cpuops::pq2_gemm_backward")
def _fake_backward(
    grad: Tensor, data: Tensor, out_features: int, bias: Tensor | None, *_: object
) -> tuple[Tensor, ...]:
    in_features = PackedWeight(data, out_features).in_features
    return fake_gradients(grad.new_empty(*grad.shape[:-1], in_features), bias)
