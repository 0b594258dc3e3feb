"""A drop-in `nn.Linear` with packed weights, and several of them on one input."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import check_float, check_shape, has_values
from .._core.custom_op import OWN_FORWARD
from .._core.dispatch import call, uses_kernel
from .._core.fusing import may_fuse
from .._core.library import ops
from . import functions
from .composite import check_activations, round_straight_through
from .contents import Contents
from .crowding import is_slightly_changed
from .kinds import Kind, register
from .matrix import PackedMatrix, pack
from .module import WeightedModule, zero_matrix
from .nested import is_ragged, nested_like, rows_of
from .quantizers import check_quantizable
from .rotation import Rotation
from .rounding import rounded
from .weight import PackedTensor

_linear, _project = ops.packed_linear.default, ops.packed_project.default

TRANSPOSED = "its parent may read its weight, which a packed layer holds transposed"

Self = TypeVar("Self", bound="PackedLinear")


class PackedLinear(WeightedModule, nn.Linear):
    """See `packed_linear`. The weights are frozen and start at zero."""

    bias: nn.Parameter | None  # type: ignore[assignment]
    settings = ("activations",)
    reorders_input: ClassVar[bool] = False  # if so, its matrix alone does not say what it computes
    is_transposed = False  # the layer that it stands for has a `[K, N]` weight, as GPT-2's have

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "Q8_0",
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> None:
        super().__init__()
        matrix = zero_matrix(out_features, in_features, format, device)
        self._hold_matrix(matrix, rotation, dtype)
        check_activations(activations)
        self.in_features = in_features
        self.out_features = out_features
        self.activations = activations
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_matrix(
        cls: type[Self],
        matrix: PackedMatrix,
        bias: Tensor | None = None,
        *,
        activations: str = "int8",
        rotation: Rotation | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """A layer that shares `matrix`. `bias` is copied, and gives the default `dtype`."""
        layer = cls(0, 0, bias=False, device="meta", activations=activations)
        if dtype is None and isinstance(bias, Tensor) and bias.is_floating_point():
            dtype = bias.dtype
        layer._hold_matrix(matrix, rotation, dtype)
        layer.in_features, layer.out_features = matrix.in_features, matrix.out_features
        if bias is not None:
            check_float("bias", bias, beside=matrix.data)
            check_shape("bias", bias, [matrix.out_features], "[N]")
            trainable = bias.requires_grad or not isinstance(bias, nn.Parameter)
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=trainable)
        return layer

    @classmethod
    def from_blocks(
        cls: type[Self],
        blocks: Tensor,
        format: str,
        bias: Tensor | None = None,
        *,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> Self:
        """A layer from GGUF's blocks."""
        matrix = pack(blocks, format)
        return cls.from_matrix(matrix, bias, activations=activations, rotation=rotation)

    @classmethod
    def from_linear(
        cls: type[Self],
        linear: nn.Linear,
        format: str,
        *,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> Self:
        """A layer with the weights of `linear`, rounded but not rotated; see `quantize`."""
        check_is_linear(linear)
        check_quantizable(format)
        weight = linear.weight
        matrix = rounded(weight, format, is_slightly_changed(weight, format))
        layer = cls.from_matrix(
            matrix, linear.bias, activations=activations, rotation=rotation, dtype=weight.dtype
        )
        return layer.train(linear.training)

    def forward_cpu(self, x: Tensor) -> Tensor:
        if is_ragged(x):
            return nested_like(x, PackedLinear.forward_cpu(self, rows_of(x)))
        weight = self._parameters.get("weight")  # `self.weight` would take a microsecond more
        bias = _bias_of(self)
        if not isinstance(weight, PackedTensor):  # swapped in, as by `torch.func`
            if self.activations == "int8":
                x = round_straight_through(x)
            return F.linear(x, self.weight, bias)
        held, data = weight.contents, weight.packed_data
        if not held.block_size and data.is_cpu and uses_kernel(x, bias):
            return call(_linear, x, data, held.format, held.out_features, bias, self.activations)
        options = self.activations, weight.signs, held.block_size
        return functions.linear(x, weight.matrix, bias, *options)

    def _with_dense(self, contents: Contents, values: Tensor) -> Contents:
        return super()._with_dense(contents, values.t() if self.is_transposed else values)

    def extra_repr(self) -> str:
        format, size = (
            self._packing_repr(),
            isinstance(self.weight, PackedTensor) and self.block_size,
        )
        rotation = f", rotation_block_size={size}" if size else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}{format}, activations={self.activations!r}{rotation}"
        )


@register
class LinearKind(Kind):
    dense: Any = nn.Linear
    packed: Any = PackedLinear

    def restore(self, layer: Any) -> nn.Module | None:
        if not layer.is_transposed:
            return super().restore(layer)
        from transformers.pytorch_utils import Conv1D

        with torch.device("meta"):
            dense = Conv1D(layer.out_features, layer.in_features)
        dense.weight = nn.Parameter(layer.weight.clone().T.contiguous(), requires_grad=False)
        dense.register_parameter("bias", layer.bias)
        return dense.train(layer.training)


@register
class AttentionOutputKind(LinearKind):
    """torch's subclass for `nn.MultiheadAttention`, which differs only in its name."""

    dense = nn.modules.linear.NonDynamicallyQuantizableLinear


@register
class TransposedLinearKind(LinearKind):
    """GPT-2's `Conv1D`."""

    dense = "transformers.pytorch_utils.Conv1D"

    def check_owner(self, owner: nn.Module) -> None:
        """Its packed `weight` is `[N, K]`, as peft expects of an `nn.Linear`."""
        if not type(owner).forward.__module__.startswith(("transformers.models.", "torch.nn.")):
            raise ValueError(TRANSPOSED)

    def examine(self, layer: Any) -> dict[str, Any]:
        if type(layer) is not self.dense_class(layer):  # It would inherit the dense `forward`.
            raise ValueError(f"it is a {type(layer).__name__}, which may compute something else")
        return super().examine(layer)

    def matrices(self, layer: Any) -> dict[str, Any]:
        return {"weight": layer.weight.T}

    def build(self, layer: Any, weights: dict[str, PackedTensor], **settings: Any) -> nn.Module:
        sizes = {"out_features": layer.nf, "in_features": layer.nx}
        return super().build(layer, weights, is_transposed=True, **sizes, **settings)


def check_is_linear(linear: nn.Linear) -> None:
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")


def is_plain(layer: Any) -> bool:
    """Whether its matrix, rotation and bias say all that it computes."""
    return (
        may_fuse(layer, PackedLinear)
        and type(layer).forward is OWN_FORWARD
        and not layer.reorders_input
        and isinstance(layer._parameters.get("weight"), PackedTensor)
    )


def can_share_input(x: Tensor, layers: Sequence[PackedLinear]) -> bool:
    """Whether one kernel call, with one quantization of `x`, can stand for calling each layer."""
    first = layers[0]
    for layer in layers:
        if not is_plain(layer) or layer.activations != first.activations:
            return False
    weight = first.packed_weight()
    for layer in layers[1:]:
        if not _rotate_alike(layer.packed_weight(), weight):
            return False
    return uses_kernel(x, *map(_bias_of, layers)) and weight.is_cpu


def _bias_of(layer: PackedLinear) -> Tensor | None:
    parameters = layer._parameters  # `layer.bias` takes a microsecond more.
    return parameters["bias"] if "bias" in parameters else layer.bias  # noqa: SIM401


def _rotate_alike(a: PackedTensor, b: PackedTensor) -> bool:
    if a.contents.block_size != b.contents.block_size:
        return False
    ours, theirs = a.signs, b.signs
    if ours is None or theirs is None or ours is theirs:
        return ours is theirs
    return has_values(ours) and torch.equal(ours, theirs)


def project(x: Tensor, layers: Sequence[PackedLinear]) -> tuple[Tensor, ...]:
    """`tuple(layer(x) for layer in layers)`, in one call of the kernel where that is the same."""
    # With gradients the shared call saves nothing, and an exported program may be trained.
    is_shared = layers and not torch.compiler.is_exporting() and can_share_input(x, layers)
    biases = [_bias_of(layer) for layer in layers] if is_shared else []
    if not is_shared or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *biases))
    ):
        return tuple(layer(x) for layer in layers)
    weights = [layer.packed_weight() for layer in layers]
    data, formats = [w.packed_data for w in weights], [w.contents.format for w in weights]
    sizes = [layer.out_features for layer in layers]
    options = layers[0].activations, weights[0].signs, weights[0].contents.block_size
    return tuple(call(_project, x, data, formats, sizes, biases, *options))
