"""Convolutions whose windows do not overlap, as packed products: 1x1 ones, and patch embeddings."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._core.composite import register_fake
from .._core.dispatch import call, uses_kernel
from .._core.library import ops
from . import functions
from .kinds import Kind, register
from .module import WeightedModule
from .weight import PackedTensor

_by_channel = ops._packed_linear_by_channel.default

# Up to either, rounding each position's inputs costs more than it saves.
_FEW_OUTPUTS, _FEW_WEIGHTS = 64, 1 << 13
_FEWEST_CHANNELS = 16  # of an input that is no raw signal
_FEWEST_POSITIONS = 16  # of an image, for a product of its own


class PackedConv(WeightedModule):
    """What `quantize` makes of such a convolution. Its `weight` has the dense shape."""

    settings = ("activations",)
    activations = "int8"
    bias: Any
    _conv_forward: Any
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """peft builds an adapter's own convolutions by calling its base layer's class."""
        if not (args or kwargs):  # as when it is copied
            return super().__new__(cls)
        dense = next(each for each in (nn.Conv1d, nn.Conv2d, nn.Conv3d) if issubclass(cls, each))
        return (cls.dense_subclass or dense)(*args, **kwargs)

    def forward_cpu(self, input: Tensor) -> Tensor:
        weight, bias, rank = self.weight, self.bias, len(self.kernel_size)
        if not isinstance(weight, PackedTensor):  # swapped in, as by `torch.func`
            return self._conv_forward(input, weight, bias)
        if self._is_small:
            return self._conv_forward(input, self._expanded(weight), bias)
        self._check(input)
        if input.dim() == rank + 1:
            return self.forward_cpu(input[None])[0].contiguous()
        windows, stays_channels_last = self._windows(input), _is_channels_last(input)
        options = bias, self.activations, weight.signs, weight.contents.block_size
        if not stays_channels_last and _may_write_by_channel(windows, weight, bias):
            result = call(_by_channel, windows.flatten(1, -2).mT, *weight.matrix, *options)
            return result.unflatten(2, windows.shape[1:-1])
        result = functions.linear(windows.contiguous(), weight.matrix, *options).movedim(-1, 1)
        return result if stays_channels_last else result.contiguous()

    @property
    def _is_small(self) -> bool:
        return self.out_channels <= _FEW_OUTPUTS or self.weight.numel() <= _FEW_WEIGHTS

    def expanded_bytes(self) -> int:
        return 4 * self.weight.numel() * self._is_small

    def _expanded(self, weight: PackedTensor) -> Tensor:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not uses_kernel(weight):
            rows = self._look_up(torch.arange(self.out_channels, device=weight.device))
            return rows.view(weight.shape)
        return weight.contents.kept_dense().to(weight.dtype)

    def _windows(self, input: Tensor) -> Tensor:
        """`[batch, *positions, inputs]`. A view, if they are 1x1."""
        rank = len(self.kernel_size)
        if max(self.kernel_size) == 1:
            steps: Any = (..., *(slice(None, None, step) for step in self.stride))
            return input[steps].movedim(1, -1)
        for axis, (size, step) in enumerate(zip(self.kernel_size, self.stride, strict=True), 2):
            input = input.unfold(axis, size, step)
        return input.movedim(1, rank + 1).flatten(rank + 1)

    def _check(self, input: Tensor) -> None:
        """With the type of error that torch's own layer raises."""
        rank = len(self.kernel_size)
        if not isinstance(input, Tensor):
            raise TypeError(f"input must be a tensor, got {type(input).__name__}")
        if (
            input.dim() - rank not in (1, 2)
            or input.shape[-rank - 1] != self.in_channels
            or any(n < size for n, size in zip(input.shape[-rank:], self.kernel_size, strict=True))
        ):
            raise RuntimeError(
                f"input must have {self.in_channels} channels, each of at least "
                f"{list(self.kernel_size)}, with or without a batch axis, got {list(input.shape)}"
            )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}{self._packing_repr()}, activations={self.activations!r}"


class PackedConv1d(PackedConv, nn.Conv1d):
    pass


class PackedConv2d(PackedConv, nn.Conv2d):
    pass


class PackedConv3d(PackedConv, nn.Conv3d):
    pass


def _is_channels_last(x: Tensor) -> bool:
    """Whether torch would give such a result, which it never does in one dimension."""
    return x.dim() > 3 and x.stride(1) == 1 and x.shape[1] > 1 and not x.is_contiguous()


def _may_write_by_channel(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> bool:
    """That op gives no gradient, and a compiler can fuse the transpositions that it saves."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    if math.prod(x.shape[1:-1]) < _FEWEST_POSITIONS:
        return False
    learns = x.requires_grad or (bias is not None and bias.requires_grad)
    return uses_kernel(x, bias, weight) and not (learns and torch.is_grad_enabled())


@register_fake("cpuops::_packed_linear_by_channel")
def _fake_by_channel(x: Tensor, data: Tensor, format: str, out_features: int, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], out_features, x.shape[2])


class ConvKind(Kind):
    def recognises(self, layer: Any) -> bool:
        return super().recognises(layer) and layer.groups == 1  # or it has no one matrix

    def examine(self, layer: Any) -> dict[str, Any]:
        axes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
        is_tiled = all(size == 1 or (step, gap) == (size, 1) for size, step, gap in axes)
        padded_by_name = {"valid": False, "same": max(layer.kernel_size) > 1}
        if not is_tiled or padded_by_name.get(layer.padding, any(layer.padding)):
            raise ValueError("only 1x1 and patch convolutions without padding are packed")
        # Rounding gives an image's flat patches a texture, which doubles a ViT's error.
        takes_pixels = layer.in_channels < _FEWEST_CHANNELS and max(layer.kernel_size) > 1
        return super().examine(layer) | ({"activations": "float"} if takes_pixels else {})

    def matrices(self, layer: Any) -> dict[str, Any]:
        return {"weight": layer.weight.flatten(1)}

    def build(self, layer: Any, weights: dict[str, PackedTensor], **settings: Any) -> nn.Module:
        contents = replace(weights["weight"].contents, kernel_size=tuple(layer.kernel_size))
        weight = PackedTensor.parameter(contents, weights["weight"].dtype)
        return super().build(layer, {"weight": weight}, **settings)


@register
class Conv1dKind(ConvKind):
    dense, packed = nn.Conv1d, PackedConv1d


@register
class Conv2dKind(ConvKind):
    dense, packed = nn.Conv2d, PackedConv2d


@register
class Conv3dKind(ConvKind):
    dense, packed = nn.Conv3d, PackedConv3d
