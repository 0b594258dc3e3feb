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

    def __call__(self, like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if not self.are_fixed or positions.size(1) != 1:
            return self._rotary(like, positions)
        now = tuple(row[0] for row in positions.tolist())
        if now not in self._ahead:
            cos, sin = self._rotary(like, positions + torch.arange(_STEPS_AHEAD))
            steps = enumerate(zip(cos.split(1, dim=1), sin.split(1, dim=1), strict=True))
            self._ahead = {tuple(position + i for position in now): both for i, both in steps}
        return self._ahead[now]


def _are_fixed(rotary: Any) -> bool:
    is_known = is_stock(rotary, "RotaryEmbedding", "TextRotaryEmbedding")
    if not (is_known and has_stock_method(rotary) and may_fuse(rotary)):
        return False
    rope = rotary.config.rope_parameters
    return "dynamic" not in rotary.rope_type and rope.get("short_factor") == rope.get("long_factor")
