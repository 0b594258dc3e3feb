"""The rows of a decoding loop, and which of them have ended. This imports transformers.

After a step has swept the caches, each kind of torch call costs as much as a small layer. So the
tokens are joined only for whoever reads them, and a stock criterion is asked only if it may act.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import transformers as t
from torch import Tensor

from .call import is_stock


class Texts:
    def __init__(self, prompts: Tensor, criteria: Any, pad: Any) -> None:
        self._parts, self._length = [prompts], prompts.size(1)
        self._criteria = [(each, _may_act(each)) for each in criteria]
        pads = pad is not None and any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = torch.as_tensor(pad).flatten()[0] if pads else None
        self._is_done = torch.zeros(len(prompts), dtype=torch.bool)
        self._ended = 0

    @property
    def have_ended(self) -> bool:
        return self._ended == self._is_done.size(0)

    def joined(self) -> Tensor:
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts, dim=1)]
        return self._parts[0]

    def append(self, tokens: Tensor, scores: Any) -> Tensor:
        """Returns the tokens as a column, with padding for the rows that had ended."""
        if self._ended and self._pad is not None:
            tokens = tokens.masked_fill(self._is_done, self._pad)
        self._parts.append(column := tokens[:, None])
        self._length += 1
        latest = tokens.tolist()
        for criterion, may_act in self._criteria:
            if may_act(self._length, latest):
                self._is_done |= criterion(self.joined(), scores)
                self._ended = int(self._is_done.sum())
        return column


def _may_act(criterion: Any) -> Callable[[int, list[int]], bool]:
    """A test of the rows' length and their latest tokens."""
    kind = type(criterion)
    if kind is t.MaxLengthCriteria and is_stock(kind.__call__):
        warns_after = criterion.max_position_embeddings or math.inf
        return lambda length, _: length >= criterion.max_length or length > warns_after
    if kind is t.EosTokenCriteria and is_stock(kind.__call__):
        return lambda _, latest: _may_hold(criterion.eos_token_id, latest)
    return lambda *_: True


def _may_hold(ends: Tensor, tokens: list[int]) -> bool:
    return ends.dim() != 1 or not set(tokens).isdisjoint(ends.tolist())
