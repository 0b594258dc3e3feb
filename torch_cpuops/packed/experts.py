"""The routed experts of a mixture, as one op on three packed stacks."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import check_number
from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import experts_composite
from .composite import check_activations
from .contents import Contents
from .matrix import PackedMatrix, check_is_packed, pack
from .module import PackedModule, is_placeholder, weight_from_buffers
from .weight import PackedTensor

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


class PackedStack(nn.Module):
    """What older pickles hold a projection of every expert in."""


class PackedExperts(PackedModule):
    """See `packed_experts`. It takes the place of transformers' experts module, and is frozen."""

    # peft would take a child or a parameter named `up_proj` for one that an adapter can go on.
    weight_prefixes = {f"{p}_weight": f"{p}_proj." for p in ("gate", "up", "down")}  # noqa: RUF012
    settings = ("activation", "beta", "linear_beta", "activations")
    dense_weight_name = "gate_up_proj"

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
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, stack in zip(self.weight_prefixes, (gate, up, down), strict=True):
            contents = Contents.of(stack, is_stack=True)
            self.register_parameter(name, PackedTensor.parameter(contents, dtype))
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

    @property
    def stacks(self) -> tuple[PackedMatrix, PackedMatrix, PackedMatrix]:
        """Gate, up and down themselves, not copies."""
        gate, up, down = (self.packed_weight(name).matrix for name in self.weight_prefixes)
        return gate, up, down

    def forward_cpu(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        return packed_experts(
            hidden_states,
            *self.stacks,
            top_k_index,
            top_k_weights,
            activation=self.activation,
            beta=self.beta,
            linear_beta=self.linear_beta,
            activations=self.activations,
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """peft loads without `strict`, and would drop a dense model's adapters for the experts."""
        *_, error_msgs = rest
        own = tuple(prefix + start for start in self.weight_prefixes.values())

        def is_filler(value: Any) -> bool:
            return is_placeholder(value) or isinstance(value, PackedTensor)

        for key, value in state_dict.items():
            if key.startswith(prefix) and not key.startswith(own) and not is_filler(value):
                error_msgs.append(
                    f"{key}: packed experts take no adapters and no dense weights. Load these "
                    "into a model whose experts are dense, as quantize's skip leaves them"
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, start in self.weight_prefixes.items():
            if stack := self._modules.pop(start.removesuffix("."), None):
                self.register_parameter(name, weight_from_buffers(stack))

    def extra_repr(self) -> str:
        gate, _, down = stacks = self.stacks
        return (
            f"{self.num_experts} x {gate.in_features} -> {gate.out_features} -> "
            f"{down.out_features}, formats={[stack.format for stack in stacks]}, "
            f"activation={self.activation!r}, activations={self.activations!r}"
        )
