"""A gated MLP of three packed matrices, fused into one op."""

from typing import Any

from torch import Tensor, nn

from .._composite import fake_gradients, register_fake
from .._dispatch import call, runs_native
from .._library import ops
from ..activations import GeluAndMul, SiluAndMul, SituGLU
from ..custom_op import CustomOp
from .gemm import check_product
from .linear import PQ2Linear, can_share_input, is_plain
from .packing import PackedWeight

_mlp = ops.pq2_mlp.default


class PQ2MLP(CustomOp):
    """`down_proj(activation(gate_proj(x), up_proj(x)))`.

    The input is quantized once, and the hidden values go from float32 straight to the down
    projection's int8. If a part has hooks or is wrapped, say by a LoRA adapter, the parts are
    called one by one instead.
    """

    def __init__(
        self, gate_proj: PQ2Linear, up_proj: PQ2Linear, down_proj: PQ2Linear, activation: nn.Module
    ) -> None:
        super().__init__()
        parts = {"gate_proj": gate_proj, "up_proj": up_proj, "down_proj": down_proj}
        for name, part in parts.items():
            if not isinstance(part, PQ2Linear):
                raise TypeError(f"{name} must be a PQ2Linear, got {type(part).__name__}")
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
        arguments = fused_arguments(self, x)
        if arguments is None:
            return self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x)))
        return call(_mlp, x, *arguments)


def fused_arguments(mlp: PQ2MLP, x: Tensor) -> tuple[Any, ...] | None:
    """Those of `pq2_mlp` that follow `x`, or None if the parts must be called one by one."""
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    activation = _activation_arguments(mlp.activation)
    if not (
        activation
        and can_share_input(x, (gate, up))
        and is_plain(down, PQ2Linear)
        and down.activations == gate.activations
        and runs_native(down.bias)
    ):
        return None
    return (
        *(gate.packed_data, up.packed_data, down.packed_data),
        *(gate.out_features, down.out_features),
        *(gate.bias, up.bias, down.bias),
        *activation,
        gate.activations,
        *(gate.signs, gate.block_size, down.signs, down.block_size),
    )


def _activation_arguments(layer: Any) -> tuple[str, float, float | None] | None:
    """The op's `activation`, `beta` and `linear_beta`, or None if the layer cannot be fused."""
    if is_plain(layer, SiluAndMul):
        return "silu", 1.0, None
    if is_plain(layer, SituGLU):
        return "situ", layer.beta, layer.linear_beta
    if is_plain(layer, GeluAndMul):
        return f"gelu_{layer.approximate}", 1.0, None
    return None


@register_fake("cpuops::pq2_mlp")
def _fake(
    x: Tensor,
    gate_data: Tensor,
    _up_data: Tensor,
    _down_data: Tensor,
    hidden_features: int,
    out_features: int,
    *_: object,
) -> Tensor:
    check_product(x, PackedWeight(gate_data, hidden_features), None, "int8", None, 0)
    return x.new_empty(*x.shape[:-1], out_features)


@register_fake("cpuops::pq2_mlp_backward")
def _fake_backward(_grad: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    gate_bias, up_bias, down_bias = arguments[5:8]
    return fake_gradients(x, gate_bias, up_bias, down_bias)
