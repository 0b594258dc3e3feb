"""Runs a program on caches, which it advances in place."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import KeyValues, Part, Program, States
from .rooms import Rooms

TOKENS_PER_STEP = 1024  # bounds the activations, and how long answers and Ctrl-C wait for a prompt


class Rectangle(NamedTuple):
    """Some tokens of the sequences that one cache holds."""

    layers: Sequence[Any]  # of the cache
    batch: int
    tokens: int
    past: int
    starts: Tensor | None  # each sequence's first position after its padding
    kept: int  # last tokens whose result is wanted


def can_advance(program: Program, call: Rectangle) -> bool:
    layers, past = call.layers, call.past
    for cache in program.caches:
        layer: Any = layers[cache.layer] if cache.layer < len(layers) else None
        if type(cache) is KeyValues:
            fits = isinstance(layer, Rooms) and layer.length == past and _keeps(layer, cache.window)
        else:
            fits = hasattr(layer, "recurrent_states")
        if not fits:
            return False
    return True


def _keeps(layer: Rooms, window: int | None) -> bool:
    return layer.window is None or (window is not None and window <= layer.window)


def advance_in_pieces(
    program: Program,
    tokens: Tensor | None,
    inputs: Sequence[Tensor],
    whole: Rectangle,
    dtypes: tuple[torch.dtype, torch.dtype],
) -> Tensor:
    """From `[B, T]` tokens and `[B, T, width]` inputs to `[B, kept, width]`."""
    batch, length = whole.batch, max(TOKENS_PER_STEP // whole.batch, 1)
    if length < whole.tokens and any(getattr(x, "record_past", False) for x in whole.layers):
        length = whole.tokens  # A rollback counts from the call's end.
    results = []
    for first in range(0, whole.tokens, length):
        count = min(length, whole.tokens - first)
        kept = min(max(first + count - (whole.tokens - whole.kept), 0), count)
        piece = Rectangle(whole.layers, batch, count, whole.past + first, whole.starts, kept)
        own_tokens = None if tokens is None else tokens[:, first : first + count].flatten()
        own_inputs = [x[:, first : first + count].flatten(0, 1) for x in inputs]
        out = advance(program, own_tokens, own_inputs, [piece], dtypes)
        results.append(out.view(batch, kept, out.size(1)))
    return results[0] if len(results) == 1 else torch.cat(results, dim=1)


def advance(
    program: Program,
    tokens: Tensor | None,
    inputs: Sequence[Tensor],
    rectangles: Sequence[Rectangle],
    dtypes: tuple[torch.dtype, torch.dtype],
) -> Tensor:
    """As `Program.run`. `dtypes` are those of new caches and of the result."""
    parts = [_part(program, each, dtypes[0]) for each in rectangles]
    out = program.run(tokens, inputs, parts, dtypes[1])
    for each, part in zip(rectangles, parts, strict=True):
        layers, count, records = each.layers, each.tokens, iter(part.records)
        for cache in program.caches:
            if type(cache) is KeyValues:
                layers[cache.layer].length += count
            elif part.records:
                layer = layers[cache.layer]
                layer.conv_states[0] = torch.cat([layer.conv_states[0], next(records).mT], dim=2)
                layer.recurrent_states_history[0] += next(records).unbind()
    return out


def _part(program: Program, rectangle: Rectangle, dtype: torch.dtype) -> Part:
    layers, batch, tokens, *_ = rectangle
    part = Part(*rectangle[1:], [], [], [], [])
    like, caches, firsts = _like(batch, dtype), part.caches, part.firsts
    for cache in program.caches:
        layer = layers[cache.layer]
        if type(cache) is KeyValues:
            caches += layer.reserve(like, cache.heads, cache.sizes, tokens)
            firsts.append(layer.first)
        else:
            _add_states(part, layer, cache, like)  # type: ignore[arg-type]
    return part


@lru_cache(64)
def _like(batch: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(batch, 0, dtype=dtype, device="cpu")


def _add_states(part: Part, layer: Any, cache: States, like: Tensor) -> None:
    if not layer.has_previous_state[0]:
        state = like.new_empty(part.batch, *cache.state_shape, dtype=torch.float32)
        layer.lazy_initialization(like.new_empty(part.batch, *cache.conv_shape), state)
        layer.has_previous_state[0] = True
    if layer.recurrent_states[0].dtype is not torch.float32:
        layer.recurrent_states[0] = layer.recurrent_states[0].float()
    conv_state, state = layer.conv_states[0], layer.recurrent_states[0]
    if layer.record_past:
        channels, taps = cache.conv_shape
        conv_state = F.pad(conv_state, (taps - conv_state.size(2), 0))  # a copy
        count = min(max(getattr(layer, "recurrent_states_to_keep", 0), 1), part.tokens)
        part.records.append(conv_state.new_empty(part.batch, part.tokens, channels))
        part.records.append(state.new_empty(count, *state.shape))
    part.caches.extend((conv_state, state))
    part.firsts.append(0)
    part.counts.append(layer.cumulative_length_linear)


def padding_ends(mask: Any, batch: int, positions: int) -> Tensor | None:
    """Each sequence's first position, or None unless the mask is left padding."""
    if not isinstance(mask, Tensor) or mask.shape != (batch, positions):
        return None
    is_real = mask != 0
    starts = positions - is_real.sum(1)
    return starts if torch.equal(is_real, torch.arange(positions) >= starts[:, None]) else None
