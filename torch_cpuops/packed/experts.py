"""The routed experts of a mixture, as one op on packed stacks."""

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
from .curves import Curve
from .dense_experts import DenseExperts
from .matrix import PackedMatrix, check_is_packed, pack
from .module import PackedModule, is_placeholder, weight_from_buffers
from .weight import PackedTensor

_experts = ops.packed_experts.default

BIASES = "gate_bias", "up_bias", "down_bias"
_NUMBERS = Curve._fields[1:]


def packed_experts(
    x: Tensor,
    gate: PackedMatrix | None,
    up: PackedMatrix,
    down: PackedMatrix,
    indices: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    beta: float = 4.0,
    linear_beta: float | None = 25.0,
    activations: str = "int8",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    alpha: float = 1.0,
    gate_limit: float | None = None,
    up_limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """For each token, `Σ weight * down(activation(gate(x)) * up(x))` over its experts, in order.

    Args:
        x: `[T, K]`.
        gate, up, down: stacks from `packed.pack`, `[E, H, K]` twice and `[E, N, H]`; any formats.
            Without a `gate`, an expert is `down(activation(up(x)))`.
        indices, weights: each token's experts and their weights, `[T, top_k]`.
        activation: `"silu"`, `"situ"` with its two caps, `"gelu"`, `"gelu_tanh"`, `"gelu_quick"`,
            `"relu"`, `"relu2"`, `"sigmoid"`, or `"tanh"`, which is `beta * tanh(x / beta)`.
        activations: as in `packed_linear`.
        gate_bias, up_bias, down_bias: `[E, H]` twice and `[E, N]`. They get no gradients.
        alpha, gate_limit, up_limit, up_offset: make `"silu"` compute
            `g * sigmoid(alpha * g) * (u + up_offset)`, where `g` is the gate clamped from above,
            and `u` is `up` clamped on both sides.
    """
    for stack in (up, down) if gate is None else (gate, up, down):
        check_is_packed(stack)
    curve = _curve(activation, beta, linear_beta, alpha, gate_limit, up_limit, up_offset)
    biases = gate_bias, up_bias, down_bias
    if not (uses_kernel(x, weights, *biases) and up.data.is_cpu):
        if is_traced(x, weights, *biases):
            options = curve._asdict() | dict(zip(BIASES, biases, strict=True))
            arguments = x, gate, up, down, indices, weights
            return record(packed_experts, *arguments, activations=activations, **options)
        stacks = gate, up, down
        return experts_composite.experts(x, stacks, biases, indices, weights, curve, activations)
    gate_data, gate_format, hidden = (None, "", up.out_features) if gate is None else gate
    return call(
        _experts,
        *(x, gate_data, up.data, down.data, gate_format, up.format, down.format),
        *(hidden, down.out_features, indices, weights),
        *(curve.activation, beta, linear_beta, activations),
        *(*biases, alpha, gate_limit, up_limit, up_offset),
    )


def _curve(activation: str, *numbers: Any) -> Curve:
    for name, number in zip(_NUMBERS, numbers, strict=True):
        if number is not None or name in ("beta", "alpha", "up_offset"):
            check_number(name, number)
    return Curve("gelu_none" if activation == "gelu" else activation, *numbers)


class PackedStack(nn.Module):
    """What older pickles hold a projection of every expert in."""


class PackedExperts(PackedModule):
    """See `packed_experts`. It takes the place of transformers' experts module, and is frozen."""

    # peft would take a child or a parameter named `up_proj` for one that an adapter can go on.
    weight_prefixes = {f"{p}_weight": f"{p}_proj." for p in ("gate", "up", "down")}  # noqa: RUF012
    settings = (*Curve._fields, "activations")
    dense_layout: DenseExperts | None = None  # of the module that `quantize` made it from

    def __init__(
        self,
        gate: PackedMatrix | None,
        up: PackedMatrix,
        down: PackedMatrix,
        *,
        activation: str = "silu",
        beta: float = 4.0,
        linear_beta: float | None = 25.0,
        activations: str = "int8",
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        alpha: float = 1.0,
        gate_limit: float | None = None,
        up_limit: float | None = None,
        up_offset: float = 0.0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        stacks: dict[str, Any] = dict(zip(self.weight_prefixes, (gate, up, down), strict=True))
        if gate is None:
            del stacks["gate_weight"]
            self.weight_prefixes = {name: self.weight_prefixes[name] for name in stacks}
        for name, stack in stacks.items():
            contents = Contents.of(stack, is_stack=True)
            self.register_parameter(name, PackedTensor.parameter(contents, dtype))
        biases = gate_bias, up_bias, down_bias
        curve = _curve(activation, beta, linear_beta, alpha, gate_limit, up_limit, up_offset)
        experts_composite.check_experts((gate, up, down), biases, curve)
        check_activations(activations)
        for name, bias in zip(BIASES, biases, strict=True):  # Unfreezing a model leaves buffers.
            self.register_buffer(name, None if bias is None else bias.detach().contiguous())
        self.num_experts = len(up.data)
        vars(self).update(curve._asdict(), activation=activation, activations=activations)

    @classmethod
    def from_blocks(
        cls,
        gate: tuple[Tensor, str] | None,
        up: tuple[Tensor, str],
        down: tuple[Tensor, str],
        **options: Any,
    ) -> "PackedExperts":
        """From pairs of GGUF's blocks, `[E, rows, bytes of a row]`, and their format."""
        return cls(None if gate is None else pack(*gate), pack(*up), pack(*down), **options)

    @property
    def has_gate(self) -> bool:
        return "gate_weight" in self.weight_prefixes

    @property
    def dense_weight_name(self) -> str:
        return "gate_up_proj" if self.has_gate else "up_proj"

    @property
    def stacks(self) -> experts_composite.Stacks:
        """Gate, up and down themselves, not copies."""
        *gate, up, down = (self.packed_weight(name).matrix for name in self.weight_prefixes)
        return gate[0] if gate else None, up, down

    def forward_cpu(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        options = {name: getattr(self, name) for name in (*self.settings, *BIASES)}
        return packed_experts(hidden_states, *self.stacks, top_k_index, top_k_weights, **options)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """peft loads without `strict`, and would drop a dense model's adapters for the experts."""
        *_, error_msgs = rest
        if self.dense_layout is not None:
            self.dense_layout.pack_entries(state_dict, prefix)
        own = tuple(prefix + start for start in (*self.weight_prefixes.values(), *BIASES))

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
        super().__setstate__(Curve._field_defaults | state)
        for name in BIASES:
            self._buffers.setdefault(name, None)
        for name, start in self.weight_prefixes.items():
            if stack := self._modules.pop(start.removesuffix("."), None):
                self.register_parameter(name, weight_from_buffers(stack))

    def extra_repr(self) -> str:
        _, up, down = stacks = self.stacks
        formats = [stack.format for stack in stacks if stack is not None]
        changed = [n for n in _NUMBERS if getattr(self, n) != Curve._field_defaults[n]]
        shown = (f"{n}={getattr(self, n)!r}" for n in ("activation", *changed, "activations"))
        return (
            f"{self.num_experts} x {up.in_features} -> {up.out_features} -> "
            f"{down.out_features}, formats={formats}, {', '.join(shown)}"
        )
