"""Attention as layers."""

from torch import Tensor

from .._core.custom_op import CustomOp
from .composite import check_scale
from .functions import decode_attention, encoder_attention


class _Attention(CustomOp):
    def __init__(self, scale: float | None = None) -> None:
        super().__init__()
        check_scale(scale)
        self.scale = scale

    def extra_repr(self) -> str:
        return f"scale={self.scale}"


class DecodeAttention(_Attention):
    """See `decode_attention`."""

    def forward_cpu(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        starts: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        return decode_attention(q, k, v, scale=self.scale, starts=starts, gate=gate)


class EncoderAttention(_Attention):
    """See `encoder_attention`."""

    def forward_cpu(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return encoder_attention(q, k, v, mask, scale=self.scale)
