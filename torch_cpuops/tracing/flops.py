"""What `FlopCounterMode` counts for each op: the products of the stock computation, as torch does.

So activations, norms and lookups count nothing, and nor does what a backward pass computes again.
"""

from collections.abc import Callable
from math import prod
from typing import Any

from torch import Size
from torch.utils.flop_counter import register_flop_formula

from .._core.library import ops

Formula = Callable[..., int]


def _counts(*names: str, times: int = 1) -> Callable[[Formula], Formula]:
    """The formula gets the op's arguments by name, with shapes for tensors."""

    def register(formula: Formula) -> Formula:
        for name in names:
            op = getattr(ops, name)
            parameters = [argument.name for argument in op.default._schema.arguments]

            def count(*args: Any, parameters: list[str] = parameters, **kwargs: Any) -> int:
                return times * formula(**dict(zip(parameters, args, strict=False)), **kwargs)

            register_flop_formula(op)(count)
        return formula

    return register


@_counts("widened_linear")
def _dense(x: Size, weight: Size, **_: Any) -> int:
    return 2 * prod(x) * weight[0]


@_counts("packed_linear", "_packed_linear_by_channel")
def _linear(x: Size, out_features: int, **_: Any) -> int:
    return 2 * prod(x) * out_features


# Packed weights are frozen, so a backward pass has one product for each, not two.
@_counts("packed_linear_backward")
def _linear_backward(out_shape: tuple[Size, Size], out_features: int, **_: Any) -> int:
    return _linear(out_shape[0], out_features)


@_counts("packed_project")
def _project(x: Size, out_features: list[int], **_: Any) -> int:
    return _linear(x, sum(out_features))


@_counts("packed_outputs")
def _outputs(x: Size, first: int, last: int, **_: Any) -> int:
    return _linear(x, last - first)


@_counts("packed_outputs_backward")
def _outputs_backward(out_shape: tuple[Size, Size], first: int, last: int, **_: Any) -> int:
    return _linear(out_shape[0], last - first)


@_counts("packed_recurrence", "packed_recurrence_backward")
def _recurrence(
    x: Size, hidden: Size, cell: Size | None, projection_data: Size | None = None, **_: Any
) -> int:
    narrowed = 0 if projection_data is None or cell is None else cell[1]
    return 2 * prod(x[:-1]) * hidden[1] * (x[-1] + narrowed)


@_counts("packed_mlp", "packed_mlp_backward")
def _mlp(x: Size, hidden_features: int, out_features: int, **_: Any) -> int:
    return 2 * prod(x[:-1]) * hidden_features * (2 * x[-1] + out_features)


@_counts("packed_experts", "packed_experts_backward")
def _experts(
    x: Size,
    gate_data: Size | None,
    hidden_features: int,
    out_features: int,
    indices: Size,
    **_: Any,
) -> int:
    inputs = x[-1] if gate_data is None else 2 * x[-1]
    return 2 * prod(indices) * hidden_features * (inputs + out_features)


@_counts("causal_conv1d", "causal_conv1d_update")
@_counts("causal_conv1d_backward", times=2)
def _conv(x: Size, weight: Size, **_: Any) -> int:
    return 2 * prod(x) * weight[-1]


@_counts("gated_delta_rule", "gated_delta_rule_update")
@_counts("gated_delta_rule_backward", times=2)
def _delta_rule(k: Size, v: Size, **_: Any) -> int:
    """A token reads the state with its key, adds an outer product, and reads it with its query."""
    return 3 * 2 * prod(v) * k[-1]


@_counts("delta_net_step")
def _step(x: Size, qkv: Size, state: Size, conv_weight: Size, a_weight: Size, **_: Any) -> int:
    return 2 * _dense(x, a_weight) + _conv(qkv, conv_weight) + 3 * 2 * prod(state)


@_counts("decode_attention", "encoder_attention")
@_counts("decode_attention_backward", "encoder_attention_backward", times=2)
def _attention(q: Size, v: Size, **_: Any) -> int:
    return 2 * prod(q[:-1]) * v[2] * (q[-1] + v[-1])
