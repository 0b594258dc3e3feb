"""A drop-in `nn.Linear` with ternary weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .._checks import check_float, check_shape
from .._dispatch import call, runs_native
from .._library import ops
from .blocks import quantize
from .gemm import check_activations, gemm
from .module import PackedModule, zero_matrix
from .packing import PackedWeight, pack
from .rotation import Rotation

_project = ops.pq2_project.default


class PQ2Linear(PackedModule):
    """See `pq2_gemm`. The weights are frozen and start at zero; `dtype` is the bias's."""

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> None:
        super().__init__(zero_matrix(out_features, in_features, device), rotation)
        check_activations(activations)
        self.in_features = in_features
        self.out_features = out_features
        self.activations = activations
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_packed(
        cls,
        packed: PackedWeight,
        bias: Tensor | None = None,
        *,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> "PQ2Linear":
        """A layer that shares `packed`, as a head tied to an embedding does. `bias` is copied."""
        layer = cls(0, 0, bias=False, device="meta", activations=activations)
        layer._hold(packed, rotation)
        layer.in_features, layer.out_features = packed.in_features, packed.out_features
        if bias is not None:
            check_float("bias", bias, beside=packed.data)
            check_shape("bias", bias, [packed.out_features], "[N]")
            trainable = bias.requires_grad or not isinstance(bias, nn.Parameter)
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=trainable)
        return layer

    @classmethod
    def from_blocks(
        cls,
        blocks: Tensor,
        bias: Tensor | None = None,
        *,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> "PQ2Linear":
        """A layer from PQ2_0 blocks."""
        return cls.from_packed(pack(blocks), bias, activations=activations, rotation=rotation)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        lossy: bool = False,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> "PQ2Linear":
        """A layer from one whose weights are ternary; see `quantize`."""
        blocks = quantize(linear.weight, lossy=lossy)
        layer = cls.from_blocks(blocks, linear.bias, activations=activations, rotation=rotation)
        return layer.train(linear.training)

    def forward_cpu(self, x: Tensor) -> Tensor:
        options = (self.activations, self.signs, self.block_size)
        return gemm(x, self.packed_data, self.out_features, self.bias, *options)

    def extra_repr(self) -> str:
        rotation = f", rotation_block_size={self.block_size}" if self.block_size else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activations={self.activations!r}{rotation}"
        )


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether `module` is a `kind` that nothing wraps, overrides or watches, so may be fused."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def can_share_input(x: Tensor, layers: Sequence[PQ2Linear]) -> bool:
    """Whether one kernel call, with one quantization of `x`, can stand for calling each layer."""
    first = layers[0]
    for layer in layers:
        if not (
            is_plain(layer, PQ2Linear)
            and layer.activations == first.activations
            and layer._rotation_key == first._rotation_key
        ):
            return False
    return x is not None and runs_native(x, first.bias) and first.packed_data.is_cpu


def project(x: Tensor, layers: Sequence[PQ2Linear]) -> tuple[Tensor, ...]:
    """`tuple(layer(x) for layer in layers)`, in one call of the kernel where that is the same."""
    if layers and can_share_input(x, layers):
        biases = [layer.bias for layer in layers]
        if not (
            torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *biases))
        ):
            first = layers[0]
            data = [layer.packed_data for layer in layers]
            sizes = [layer.out_features for layer in layers]
            options = (first.activations, first.signs, first.block_size)
            return tuple(call(_project, x, data, sizes, biases, *options))
    return tuple(layer(x) for layer in layers)
