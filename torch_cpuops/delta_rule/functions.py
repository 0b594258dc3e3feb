"""The gated delta rule as functions."""

from torch import Tensor

from .._core.checks import check_number
from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record, record_write
from .._core.library import ops
from . import composite, step_composite

_rule = ops.gated_delta_rule.default
_update = ops.gated_delta_rule_update.default
_step = ops.delta_net_step.default


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For each token: `S = exp(g)·S; S += k·(beta·(v − Sᵀk))ᵀ; out = scale·Sᵀq`.

    Args:
        q, k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`. Value head `j` uses key head `j // (HV / H)`.
        g: the log of the decay, `[B, T, HV]`, or `[B, T, HV, K]` for one decay per key channel.
        beta: `[B, T, HV]`.
        scale: defaults to `K ** -0.5`.
        initial_state: `[N, HV, K, V]` float32, never written. `N` is the number of sequences.
        use_qk_l2norm_in_kernel: first divide `q` and `k` by `sqrt(sum(x²) + 1e-6)`.
        cu_seqlens: `[N + 1]` boundaries of sequences packed into a batch of 1.

    Returns:
        `out`, shaped and typed like `v`, and the final state if asked for.
    """
    has_kernel = uses_kernel(q, k, v, g, beta, initial_state)
    if not has_kernel and is_traced(q, k, v, g, beta, initial_state):
        return record(
            gated_delta_rule,
            *(q, k, v, g, beta),
            scale=scale,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            cu_seqlens=cu_seqlens,
        )
    if scale is not None:
        check_number("scale", scale)
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    if has_kernel:
        out, state = call(_rule, q, k, v, g, beta, *options)
    else:
        out, state = composite.gated_delta_rule(q, k, v, g, beta, *options)
    return out, state if output_final_state else None


def gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    state_indices: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`gated_delta_rule` that advances `state` in place, and gives no gradients.

    With `state_indices` (`[N]`), `state` is a pool `[slots, HV, K, V]`. A negative index marks a
    padding sequence: its output is zero and nothing is written for it.
    """
    has_kernel = uses_kernel(q, k, v, g, beta, state)
    if not has_kernel and is_traced(q, k, v, g, beta, state):
        return record_write(
            gated_delta_rule_update,
            *(q, k, v, g, beta, state),
            state_indices=state_indices,
            scale=scale,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            cu_seqlens=cu_seqlens,
        )
    if scale is not None:
        check_number("scale", scale)
    options = (state_indices, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    if has_kernel:
        return call(_update, q, k, v, g, beta, state, *options)
    return composite.gated_delta_rule_update(q, k, v, g, beta, state, *options)


def delta_net_step(
    x: Tensor,
    qkv: Tensor,
    z: Tensor,
    conv_state: Tensor,
    state: Tensor,
    conv_weight: Tensor,
    a_weight: Tensor,
    b_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
) -> Tensor:
    """One token through all of Qwen3.5's delta-net layer between its large projections.

    That is the gates, convolution, rule and gated norm. It advances both states in place.

    Args:
        x: the layer's input, `[B, 1, D]`.
        qkv, z: its projections, `[B, 1, C]` and `[B, 1, HV·V]`, where `C = 2·H·K + HV·V`.
        conv_state: the last `W` values of `qkv`, `[B, C, W]`.
        state: `[B, HV, K, V]` float32.
        conv_weight, a_weight, b_weight, A_log, dt_bias, norm_weight: as transformers holds them.

    Returns:
        The input of the output projection, shaped and typed like `z`.
    """
    weights = (conv_weight, a_weight, b_weight, A_log, dt_bias, norm_weight)
    check_number("eps", eps)
    if uses_kernel(x, qkv, z, conv_state, state, *weights):
        return call(_step, x, qkv, z, conv_state, state, *weights, eps)
    if is_traced(x, qkv, z, conv_state, state, *weights):
        return record_write(delta_net_step, x, qkv, z, conv_state, state, *weights, eps)
    return step_composite.delta_net_step(x, qkv, z, conv_state, state, *weights, eps)
