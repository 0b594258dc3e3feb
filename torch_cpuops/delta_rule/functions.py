"""The gated delta rule: the linear attention of Qwen3.5, and Kimi Delta Attention."""

from torch import Tensor

from .._checks import check_number
from .._dispatch import call, runs_native
from .._library import ops
from ..custom_op import CustomOp
from . import composite

_rule = ops.gated_delta_rule.default
_update = ops.gated_delta_rule_update.default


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
    if scale is not None:
        check_number("scale", scale)
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    if runs_native(q, k, v, g, beta, initial_state):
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
    if scale is not None:
        check_number("scale", scale)
    options = (state_indices, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    if runs_native(q, k, v, g, beta, state):
        return call(_update, q, k, v, g, beta, state, *options)
    return composite.gated_delta_rule_update(q, k, v, g, beta, state, *options)


class GatedDeltaRule(CustomOp):
    """See `gated_delta_rule`."""

    def __init__(self, scale: float | None = None, use_qk_l2norm_in_kernel: bool = False) -> None:
        super().__init__()
        self.scale = scale
        self.use_qk_l2norm_in_kernel = use_qk_l2norm_in_kernel

    def forward_cpu(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return gated_delta_rule(
            q,
            k,
            v,
            g,
            beta,
            scale=self.scale,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=self.use_qk_l2norm_in_kernel,
            cu_seqlens=cu_seqlens,
        )

    def extra_repr(self) -> str:
        return f"scale={self.scale}, use_qk_l2norm_in_kernel={self.use_qk_l2norm_in_kernel}"
