"""fla-core 0.6.2's four delta-rule functions.

Arguments that only tune its GPU kernels are accepted and unused. Unknown keywords are ignored where
it ignores them, since models pass their own `**kwargs` along.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_float, check_rank, check_shape
from .._core.composite import widen
from .._core.sequences import count_sequences
from ..delta_rule import gated_delta_rule
from .gates import channel_decay, head_decay, write_strength


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gated_delta_rule` with one decay for each head. The output has `q`'s dtype."""
    _refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    g = head_decay(v, g, use_gate_in_kernel, A_log, dt_bias)
    beta = write_strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    out, state = _rule(q, k, v, g, beta, *options, _is_v_first(state_v_first, kwargs))
    return out.to(q.dtype), state


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gated_delta_rule`, where `gk` adds a decay for each key channel and `beta` defaults to 1."""
    _refuse(gv=gv)
    if unknown := [name for name in kwargs if name != "transpose_state_layout"]:
        raise TypeError(f"unexpected keyword arguments: {', '.join(unknown)}")
    g = head_decay(v, g, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        check_float("gk", gk, beside=g)
        check_float("k", k)
        check_shape("gk", gk, [*g.shape, *k.shape[-1:]], "[B, T, HV, K]")
        g = widen(g).unsqueeze(-1) + gk
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    beta = write_strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    return _rule(q, k, v, g, beta, *options, _is_v_first(state_v_first, kwargs))


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gated_delta_rule` with one decay for each key channel. The output has `q`'s dtype."""
    _refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate=True with use_gate_in_kernel=True needs a lower_bound")
    g = channel_decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    beta = write_strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    out, state = _rule(q, k, v, g, beta, *options, _is_v_first(state_v_first, kwargs))
    return out.to(q.dtype), state


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As `chunk_kda`, but the output has `v`'s dtype."""
    g = channel_decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    beta = write_strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    return _rule(q, k, v, g, beta, *options, _is_v_first(state_v_first, kwargs))


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is not supported by torch_cpuops.fla")


def _is_v_first(state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    """Also reads the two layout options that FLA once had, which must not pass as unknown."""
    _refuse(head_first=kwargs.get("head_first"))
    if state_v_first and "transpose_state_layout" in kwargs:
        raise ValueError("pass state_v_first or its old name, transpose_state_layout, not both")
    return kwargs.get("transpose_state_layout", state_v_first)


def _rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    state: Tensor | None,
    output_final_state: bool,
    normalize: bool,
    cu_seqlens: Tensor | None,
    v_first: bool,
) -> tuple[Tensor, Tensor | None]:
    if state is not None:
        check_float("initial_state", state)
        if v_first:
            _check_v_first(state, q, v, cu_seqlens)
            state = state.mT
        state = widen(state) if v.dtype is torch.float64 else state.float()
    out, state = gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        initial_state=state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=normalize,
        cu_seqlens=cu_seqlens,
    )
    return out, state.mT.contiguous() if v_first and state is not None else state


def _check_v_first(state: Tensor, q: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> None:
    """The op's own error would describe the transposed state."""
    check_rank("q", q, 4, "[B, T, H, K]")
    check_rank("v", v, 4, "[B, T, HV, V]")
    shape = [count_sequences(q.shape[0], cu_seqlens), *v.shape[2:], q.shape[3]]
    check_shape("initial_state", state, shape, "[N, HV, V, K]")
