"""Our ops behind the signatures of the functions that transformers' delta-net layers call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..conv import causal_conv1d, causal_conv1d_update
from ..delta_rule import gated_delta_rule, gated_delta_rule_update


@dataclass
class Call:
    """What the functions need to know of a layer's call. It travels in the layer's `**kwargs`."""

    cu_seqlens: Tensor | None = None
    spent_state: Tensor | None = None  # a cached state that nothing will read again
    kept_apart_by: list[str] = field(default_factory=list)

    def boundaries(self, op: str) -> Tensor | None:
        if self.cu_seqlens is not None:
            self.kept_apart_by.append(op)
        return self.cu_seqlens


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cpuops_call: Call | None = None,
    **model_kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The chunked and the recurrent form, of the gated delta rule and of Kimi Delta Attention."""
    call = cpuops_call or Call()
    if initial_state is not None and initial_state is call.spent_state:
        out = gated_delta_rule_update(
            query,
            key,
            value,
            g,
            beta,
            initial_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )
        return out, initial_state
    return gated_delta_rule(
        query,
        key,
        value,
        g,
        beta,
        initial_state=None if initial_state is None else initial_state.float(),
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=call.boundaries("gated_delta_rule"),
    )


def cached_conv(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    *,
    cpuops_call: Call | None = None,
    **model_kwargs: Any,
) -> Tensor:
    """The causal convolution of `[B, C, T]`, which reads and advances its history in `cache`."""
    weight, bias = conv1d.weight.squeeze(1), conv1d.bias
    if cache is None:
        cu_seqlens = cpuops_call.boundaries("causal_conv1d") if cpuops_call else None
        return causal_conv1d(
            hidden_states, weight, bias, activation=activation, cu_seqlens=cu_seqlens
        )[0]

    tokens, width = hidden_states.size(2), weight.size(1)
    state = cache.get_conv_state(layer_idx, state_idx=state_idx)
    # The cache counts in-place tokens one by one: cheaper than its own concatenation, until traced.
    countable = tokens == 1 or not torch.compiler.is_compiling()
    if countable and may_overwrite(state, cache, layer_idx) and state.dtype is hidden_states.dtype:
        for _ in range(tokens):
            cache.increase_count(layer_idx, state_idx)
        return causal_conv1d_update(hidden_states, state, weight, bias, activation=activation)

    seen = cache.update_conv_state(
        hidden_states, layer_idx, state_idx=state_idx, conv_kernel_size=width
    )
    history = None
    if state is not None:
        history = seen[:, :, : seen.size(2) - tokens].to(hidden_states.dtype)
        # Negative padding crops: the cache holds W inputs, or any number while it records.
        history = F.pad(history, (width - 1 - history.size(2), 0))
    return causal_conv1d(hidden_states, weight, bias, activation=activation, initial_state=history)[
        0
    ]


def dilated_conv(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    *,
    cpuops_call: Call | None = None,
    **model_kwargs: Any,
) -> Tensor:
    """The convolution of Qwen4's n-gram layers, as an undilated one with zeros between its taps."""
    taps = weight.new_zeros(weight.size(0), (weight.size(1) - 1) * dilation + 1)
    taps[:, ::dilation] = weight
    cu_seqlens = cpuops_call.boundaries("causal_conv1d") if cpuops_call else None
    return causal_conv1d(hidden_states, taps, bias, activation=activation, cu_seqlens=cu_seqlens)[0]


def may_overwrite(state: Tensor | None, cache: Any, layer_idx: int) -> bool:
    """Whether neither a rollback nor a backward pass can need this cached state again."""
    if state is None or state.requires_grad or torch.is_grad_enabled():
        return False
    return not cache.is_recording_past(layer_idx)


RULES = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)
BY_STOCK_NAME: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RULES, delta_rule),
    "causal_conv1d_forward": cached_conv,
    "causal_conv1d_fn": dilated_conv,
}
