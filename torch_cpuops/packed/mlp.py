"""A gated MLP of three packed matrices, each in any format, fused into one op."""

from typing import Any

from torch import Tensor, nn

from .._core.custom_op import OWN_FORWARD, CustomOp
from .._core.dispatch import call, uses_kernel
from .._core.fusing import may_fuse
from .._core.library import ops
from ..activations import GeluAndMul, SiluAndMul, SituGLU
from .linear import PackedLinear, can_share_input, is_plain

_mlp = ops.packed_mlp.default


class PackedMLP(CustomOp):
    """`down_proj(activation(gate_proj(x), up_proj(x)))`.

    The input is quantized once, and the hidden values go from float32 straight to the down
    projection's int8. If a part has hooks or is wrapped, say by a LoRA adapter, the parts are
    called one by one instead.
    """

    _part_type: type = PackedLinear

    def __init__(
        self,
        gate_proj: PackedLinear,
        up_proj: PackedLinear,
        down_proj: PackedLinear,
        activation: nn.Module,
    ) -> None:
        super().__init__()
        parts = {"gate_proj": gate_proj, "up_proj": up_proj, "down_proj": down_proj}
        for name, part in parts.items():
            if not isinstance(part, self._part_type):
                expected = self._part_type.__name__
                raise TypeError(f"{name} must be a {expected}, got {type(part).__name__}")
        if not isinstance(activation, SiluAndMul | SituGLU | GeluAndMul):
            raise TypeError(
                "activation must be a SiluAndMul, SituGLU or GeluAndMul, "
                f"got {type(activation).__name__}"
            )
        gate, up, down = ([part.out_features, part.in_features] for part in parts.values())
        if up != gate or down[1] != gate[0]:
            raise ValueError(
                "gate_proj and up_proj must have one shape [H, K] and down_proj [N, H], "
                f"got {gate}, {up} and {down}"
            )
        self.gate_proj = gate_proj
        self.up_proj = up_proj
        self.down_proj = down_proj
        self.activation = activation

    def forward_cpu(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        activation = activation_arguments(self.activation)
        if activation and (out := fused_mlp(x, gate, up, down, activation)) is not None:
            return out
        return down(self.activation(gate(x), up(x)))


def fused_mlp(
    x: Tensor, gate: Any, up: Any, down: Any, activation: tuple[str, float, float | None]
) -> Tensor | None:
    """One op for three layers of any kind. None if they must be called one by one."""
    if not (
        can_share_input(x, (gate, up))
        and is_plain(down)
        and gate.out_features == up.out_features
        and down.activations == gate.activations
        and uses_kernel(down.bias)
    ):
        return None
    first, second, last = gate.packed_weight(), up.packed_weight(), down.packed_weight()
    data = (first.packed_data, second.packed_data, last.packed_data)
    formats = (first.contents.format, second.contents.format, last.contents.format)
    rest = (
        *(gate.out_features, down.out_features),
        *(gate.bias, up.bias, down.bias),
        *activation,
        gate.activations,
        *(first.signs, first.contents.block_size, last.signs, last.contents.block_size),
    )
    return call(_mlp, x, *data, *formats, *rest)


def activation_arguments(layer: Any) -> tuple[str, float, float | None] | None:
    """The op's `activation`, `beta` and `linear_beta`, or None if the layer cannot be fused."""
    if type(layer).forward is not OWN_FORWARD:
        return None
    if may_fuse(layer, SiluAndMul):
        return "silu", 1.0, None
    if may_fuse(layer, SituGLU):
        return "situ", layer.beta, layer.linear_beta
    if may_fuse(layer, GeluAndMul):
        return f"gelu_{layer.approximate}", 1.0, None
    return None
