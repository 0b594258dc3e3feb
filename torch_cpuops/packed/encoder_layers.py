"""Makes an `nn.TransformerEncoderLayer` call its packed parts.

In eval mode it would hand their weights to one fused op, which would expand them on every call.
It does so only if `activation_relu_or_gelu` is set. An encoder that is built later reads that too,
and then computes its padding.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from .._core.custom_op import CustomOp, forward_like
from .._core.fusing import may_fuse
from .module import PackedModule
from .multihead import PackedMultiheadAttention
from .nested import is_ragged, lengths_of, nested_like, rows_of

_FUSED = "activation_relu_or_gelu"
_FUSED_WHEN_DENSE = "_activation_when_dense"
_FORWARD = nn.TransformerEncoderLayer.forward
_BLOCKS = {name: getattr(nn.TransformerEncoderLayer, name) for name in ("_sa_block", "_ff_block")}


class PackedEncoderLayer(CustomOp, nn.TransformerEncoderLayer):
    """Stands in for that op, with fewer calls and copies than torch's other path makes."""

    forward = forward_like(nn.TransformerEncoderLayer)

    def forward_cpu(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        parts: dict[str, Any] = self._modules
        attention, is_nested = parts["self_attn"], is_ragged(src)
        is_masked = src_mask is not None or src_key_padding_mask is not None
        if (is_nested and is_masked) or not self._may_take_short_cuts():
            masks = src_mask, src_key_padding_mask, is_causal
            return nn.TransformerEncoderLayer.forward(self, src, *masks)

        def attend(x: Tensor) -> Tensor:
            if is_nested:
                return attention.attend_rows(x, lengths_of(src))
            options = src_key_padding_mask, False, src_mask, False, is_causal
            return attention.forward_cpu(x, x, x, *options)[0]

        def feed(x: Tensor) -> Tensor:
            hidden = parts["linear1"](x)
            is_relu = self.activation is F.relu or type(self.activation) is nn.ReLU
            return parts["linear2"](hidden.relu_() if is_relu else self.activation(hidden))

        x = rows_of(src) if is_nested else src
        for block, norm in ((attend, parts["norm1"]), (feed, parts["norm2"])):
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return nested_like(src, x) if is_nested else x

    def _may_take_short_cuts(self) -> bool:
        parts: dict[str, Any] = self._modules
        if nn.TransformerEncoderLayer.forward is not _FORWARD:
            return False
        for name, stock in _BLOCKS.items():
            if name in self.__dict__ or getattr(type(self), name) is not stock:
                return False
        for name in ("dropout", "dropout1", "dropout2"):
            if type(parts[name]) is not nn.Dropout or parts[name].training:
                return False
        return type(parts["self_attn"]) is PackedMultiheadAttention and may_fuse(self)


def _on_new_part(layer: nn.Module, name: str, new: nn.Module | None) -> None:
    """As a hook, this follows `quantize`, `dequantize`, loading and a swap by hand alike."""
    if not isinstance(layer, nn.TransformerEncoderLayer):
        return
    own = vars(layer)
    parts = [part for part in (layer._modules | {name: new}).values() if part is not None]
    is_packed = any(isinstance(each, PackedModule) for part in parts for each in part.modules())
    if is_packed:
        own.setdefault(_FUSED_WHEN_DENSE, own.get(_FUSED, 0))
        own[_FUSED] = 0
    elif _FUSED_WHEN_DENSE in own:
        own[_FUSED] = own.pop(_FUSED_WHEN_DENSE)
    if type(layer) in (nn.TransformerEncoderLayer, PackedEncoderLayer):  # a subclass stays itself
        layer.__class__ = PackedEncoderLayer if is_packed else nn.TransformerEncoderLayer


register_module_module_registration_hook(_on_new_part)
