"""The rotary embedding's cosines and sines, from the model's own module."""

from typing import Any

import torch
from torch import Tensor

from ..._core.fusing import may_fuse
from ..families import has_stock_method, is_stock

_STEPS_AHEAD = 64


class Angles:
    """The module makes a dozen small calls, so where it can, it runs for many steps at once."""

    def __init__(self, rotary: Any) -> None:
        self._rotary = rotary
        self.are_fixed = _are_fixed(rotary)  # by the position alone
        self._ahead: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, positions: Tensor | None, past: int) -> tuple[Tensor, Tensor]:
        """Without `positions`, the tokens of `x` follow `past` others."""
        if not self.are_fixed or x.size(1) != 1:
            following = torch.arange(past, past + x.size(1))[None]
            return self._rotary(x, following if positions is None else positions)
        now = (past,) if positions is None else tuple(row[0] for row in positions.tolist())
        if now not in self._ahead:
            cos, sin = self._rotary(x, torch.tensor(now)[:, None] + torch.arange(_STEPS_AHEAD))
            steps = enumerate(zip(cos.split(1, dim=1), sin.split(1, dim=1), strict=True))
            self._ahead = {tuple(position + i for position in now): both for i, both in steps}
        return self._ahead[now]


def _are_fixed(rotary: Any) -> bool:
    is_known = is_stock(rotary, "RotaryEmbedding", "TextRotaryEmbedding")
    if not (is_known and has_stock_method(rotary) and may_fuse(rotary)):
        return False
    rope = rotary.config.rope_parameters
    return "dynamic" not in rotary.rope_type and rope.get("short_factor") == rope.get("long_factor")
