"""The gated delta rule as a layer."""

from torch import Tensor

from .._core.custom_op import CustomOp
from .functions import gated_delta_rule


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
