"""Runs a long packed row through the text model a few sequences at a time.

The attention layers keep packed sequences apart with a dense mask, whose memory and time grow with
the square of the row. Sequences do not read one another, so the results are the same.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import check_integer
from ..._core.sequences import spans

_MOST_TOKENS = 1024  # of a group, unless one sequence has more
_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "seq_idx": 1}
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k")


def run_in_groups(forward: Callable[..., Any], config: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or not _can_cut(config, kwargs):
        return forward(**kwargs)
    groups = _groups(kwargs["cu_seq_lens_q"], kwargs["seq_idx"].size(1))
    return _joined([forward(**_part(kwargs, bounds)) for bounds in groups])


def _can_cut(config: Any, kwargs: dict[str, Any]) -> bool:
    """Not if it wants attention maps, or has inputs whose token axis is unknown."""
    others = (v for name, v in kwargs.items() if name not in (*_TOKEN_AXES, *_BOUNDARIES))
    return (
        kwargs["seq_idx"].size(1) > _MOST_TOKENS
        and not (kwargs.get("output_attentions") or getattr(config, "output_attentions", False))
        and all(v.dim() == 0 if isinstance(v, Tensor) else _is_setting(v) for v in others)
    )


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


def _part(kwargs: dict[str, Any], bounds: list[int]) -> dict[str, Any]:
    part, start = dict(kwargs), bounds[0]
    for name, axis in _TOKEN_AXES.items():
        if kwargs.get(name) is not None:
            part[name] = kwargs[name].narrow(axis, start, bounds[-1] - start)
    part["seq_idx"] = part["seq_idx"] - part["seq_idx"][0, 0]
    for name in _BOUNDARIES:
        if kwargs.get(name) is not None:
            part[name] = kwargs[name].new_tensor(bounds) - start
    return part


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
