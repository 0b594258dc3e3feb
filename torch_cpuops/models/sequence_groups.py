"""Runs a long row of packed sequences through a model a few sequences at a time.

Attention keeps packed sequences apart with a dense mask, whose memory and time grow with the square
of the row. Sequences do not read one another, so the results are the same.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_integer
from .._core.sequences import spans

_MOST_TOKENS = 1024  # of a group, unless one sequence has more


@dataclass(frozen=True)
class PackedRow:
    """The keywords under which a model takes one."""

    indices: str  # `[1, tokens]`: each token's sequence
    boundaries: Sequence[str]  # `[sequences + 1]`, of which the first is always given
    token_axes: Mapping[str, int]  # of the inputs with a value for each token

    def run_in_groups(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        tokens = kwargs[self.indices].size(1)
        if torch.compiler.is_compiling() or tokens <= _MOST_TOKENS or not self._can_cut(kwargs):
            return forward(**kwargs)
        groups = _groups(kwargs[self.boundaries[0]], tokens)
        return _joined([forward(**self._part(kwargs, bounds)) for bounds in groups])

    def _can_cut(self, kwargs: dict[str, Any]) -> bool:
        """Not with inputs whose token axis is unknown."""
        known = self.indices, *self.boundaries, *self.token_axes
        others = (value for name, value in kwargs.items() if name not in known)
        return all(v.dim() == 0 if isinstance(v, Tensor) else _is_setting(v) for v in others)

    def _part(self, kwargs: dict[str, Any], bounds: list[int]) -> dict[str, Any]:
        part, start = dict(kwargs), bounds[0]
        for name, axis in {self.indices: 1, **self.token_axes}.items():
            if kwargs.get(name) is not None:
                part[name] = kwargs[name].narrow(axis, start, bounds[-1] - start)
        part[self.indices] = part[self.indices] - part[self.indices][0, 0]
        for name in self.boundaries:
            if kwargs.get(name) is not None:
                part[name] = kwargs[name].new_tensor(bounds) - start
        return part


def _is_setting(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _groups(cu_seqlens: Tensor, tokens: int) -> list[list[int]]:
    """The boundaries of each group's sequences."""
    check_integer("cu_seqlens", cu_seqlens)
    groups = [[0]]
    for span in spans(cu_seqlens, tokens):
        first = groups[-1][0]
        if span.stop - first > _MOST_TOKENS and first < span.start < span.stop:
            groups.append([span.start])
        groups[-1].append(span.stop)
    return groups


def _joined(parts: list[Any]) -> Any:
    """Hidden states are `[1, tokens, ...]`, and a router's logits `[tokens, experts]`."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(parts, dim=0 if first.dim() == 2 else 1)
    if isinstance(first, dict):
        return type(first)(**{name: _joined([part[name] for part in parts]) for name in first})
    if isinstance(first, tuple | list):
        return type(first)(_joined(list(items)) for items in zip(*parts, strict=True))
    return first
