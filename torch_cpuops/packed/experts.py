"""The routed experts of a mixture, as one op on three packed stacks."""

from typing import Any

from torch import Tensor

from .._core.checks import check_number
from .._core.custom_op import CustomOp
from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import experts_composite
from .composite import check_activations
from .matrix import PackedMatrix, check_is_packed, first_expert, pack
from .module import PackedModule

_experts = ops.packed_experts.default


def packed_experts(
    x: Tensor,
    gate: PackedMatrix,
    up: PackedMatrix,
    down: PackedMatrix,
    indices: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    beta: float = 4.0,
    linear_beta: float | None = 25.0,
    activations: str = "int8",
) -> Tensor:
    """For each token, `Σ weight * down(activation(gate(x), up(x)))` over its experts, in order.

    Args:
        x: `[T, K]`.
        gate, up, down: stacks from `packed.pack`, `[E, H, K]` twice and `[E, N, H]`; any formats.
        indices, weights: each token's experts and their weights, `[T, top_k]`.
        activation: `"silu"`, `"situ"` with its two caps, `"gelu"`, `"gelu_tanh"` or `"gelu_quick"`.
        activations: as in `packed_linear`.
    """
    for stack in (gate, up, down):
        check_is_packed(stack)
    check_number("beta", beta)
    if linear_beta is not None:
        check_number("linear_beta", linear_beta)
    options = ("gelu_none" if activation == "gelu" else activation, beta, linear_beta, activations)
    if not (uses_kernel(x, weights) and gate.data.is_cpu):
        if is_traced(x, weights):
            return record(
                packed_experts,
                *(x, gate, up, down, indices, weights),
                activation=activation,
                beta=beta,
                linear_beta=linear_beta,
                activations=activations,
            )
        return experts_composite.experts(x, (gate, up, down), indices, weights, *options)
    stacks = (gate.data, up.data, down.data, gate.format, up.format, down.format)
    sizes = (gate.out_features, down.out_features)
    return call(_experts, x, *stacks, *sizes, indices, weights, *options)


class PackedStack(PackedModule):
    """Holds one projection of every expert. Only `PackedExperts` runs it."""

    def __init__(self, stack: PackedMatrix) -> None:
        super().__init__(stack, None)

    def _one_of(self, matrix: PackedMatrix) -> PackedMatrix:
        return first_expert("data", matrix)

    def _stored_rotation(self, blocks: Any, signs: Any, block_size: Any) -> None:
        if signs is not None or block_size is not None:
            raise ValueError("experts take no rotation")

    def extra_repr(self) -> str:
        data, format, outputs = stack = self.matrix
        return f"{len(data)} x {outputs} x {stack.in_features}, format={format!r}"


class PackedExperts(CustomOp):
    """See `packed_experts`. It takes the place of transformers' experts module, and is frozen."""

    def __init__(
        self,
        gate: PackedMatrix,
        up: PackedMatrix,
        down: PackedMatrix,
        *,
        activation: str = "silu",
        beta: float = 4.0,
        linear_beta: float | None = 25.0,
        activations: str = "int8",
    ) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = map(PackedStack, (gate, up, down))
        experts_composite.check_stacks(gate, up, down)
        experts_composite.check_activation("gelu_none" if activation == "gelu" else activation)
        check_activations(activations)
        self.num_experts = len(gate.data)
        self.activation, self.beta, self.linear_beta = activation, beta, linear_beta
        self.activations = activations

    @classmethod
    def from_blocks(
        cls,
        gate: tuple[Tensor, str],
        up: tuple[Tensor, str],
        down: tuple[Tensor, str],
        **options: Any,
    ) -> "PackedExperts":
        """From three pairs of GGUF's blocks, `[E, rows, bytes of a row]`, and their format."""
        return cls(pack(*gate), pack(*up), pack(*down), **options)

    def forward_cpu(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        return packed_experts(
            hidden_states,
            self.gate_proj.matrix,
            self.up_proj.matrix,
            self.down_proj.matrix,
            top_k_index,
            top_k_weights,
            activation=self.activation,
            beta=self.beta,
            linear_beta=self.linear_beta,
            activations=self.activations,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, activations={self.activations!r}"
