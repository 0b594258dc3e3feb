"""A drop-in `nn.Linear` with ternary weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_float, check_shape, has_values
from .._dispatch import call, has_hooks, runs_native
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
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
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
    return type(module) is kind and "forward" not in module.__dict__ and not has_hooks(module)


def can_share_input(x: Tensor, layers: Sequence[PQ2Linear]) -> bool:
    """Whether one kernel call, with one quantization of `x`, can stand for calling each layer."""
    first = layers[0]
    for layer in layers:
        if not (
            is_plain(layer, PQ2Linear)
            and layer.activations == first.activations
            and runs_native(x, layer.bias)
            and (layer is first or _rotate_alike(layer, first))
        ):
            return False
    return first.packed_data.is_cpu


def _rotate_alike(a: PQ2Linear, b: PQ2Linear) -> bool:
    if a.block_size != b.block_size:
        return False
    ours, theirs = a.signs, b.signs
    if ours is None or theirs is None or ours is theirs:
        return ours is theirs
    return has_values(ours) and torch.equal(ours, theirs)


def project_arguments(layers: Sequence[PQ2Linear]) -> tuple[Any, ...]:
    """Those of `pq2_project` that follow `x`, for layers that can share their input."""
    first = layers[0]
    data = [layer.packed_data for layer in layers]
    sizes = [layer.out_features for layer in layers]
    biases = [layer.bias for layer in layers]
    return data, sizes, biases, first.activations, first.signs, first.block_size


def project(x: Tensor, layers: Sequence[PQ2Linear]) -> tuple[Tensor, ...]:
    """`tuple(layer(x) for layer in layers)`, in one call of the kernel where that is the same."""
    # The shared call gives no gradients, and an exported program may be asked for them later.
    if layers and not torch.compiler.is_exporting() and can_share_input(x, layers):
        needs_gradient = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (x, *(layer.bias for layer in layers))
        )
        if not needs_gradient:
            return tuple(call(_project, x, *project_arguments(layers)))
    return tuple(layer(x) for layer in layers)
