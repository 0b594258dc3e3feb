"""Packed sequences and state pools, for the composites of the recurrent ops."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from .checks import check_integer, check_shape


def count_sequences(batch: int, cu_seqlens: Tensor | None) -> int:
    if cu_seqlens is None:
        return batch
    check_integer("cu_seqlens", cu_seqlens)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [N + 1], got {list(cu_seqlens.shape)}")
    if batch != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, got {batch}")
    return cu_seqlens.shape[0] - 1


def count_slots(state: Tensor, state_indices: Tensor | None, sequences: int) -> int:
    if state_indices is None:
        return sequences
    check_integer("state_indices", state_indices)
    check_shape("state_indices", state_indices, [sequences], "[N]")
    return state.shape[0]


def spans(cu_seqlens: Tensor | None, tokens: int) -> list[slice]:
    """Where each packed sequence lies along the time axis."""
    assert cu_seqlens is not None
    bounds = cu_seqlens.tolist()
    if bounds[0] != 0 or bounds[-1] != tokens:
        raise ValueError(
            f"cu_seqlens must run from 0 to T = {tokens}, got {bounds[0]} to {bounds[-1]}"
        )
    for start, end in pairwise(bounds):
        if end < start:
            raise ValueError(f"cu_seqlens must not decrease, got {start} then {end}")
    return [slice(start, end) for start, end in pairwise(bounds)]


def run_sequences(
    run: Callable[[slice, Tensor], tuple[Tensor, Tensor]],
    state: Tensor,
    cu_seqlens: Tensor | None,
    tokens: int,
    time_axis: int,
) -> tuple[Tensor, Tensor]:
    """Call `run(span, state) -> (out, state)` on the whole batch, or on each packed sequence."""
    if cu_seqlens is None or cu_seqlens.is_meta:
        out, final_state = run(slice(None), state if cu_seqlens is None else state[:1])
        return out, final_state.expand_as(state).clone(memory_format=torch.contiguous_format)
    results = [run(span, state[i : i + 1]) for i, span in enumerate(spans(cu_seqlens, tokens))]
    if not results:
        return run(slice(0), state.new_zeros(1, *state.shape[1:]))[0], state.clone()
    outs, states = zip(*results, strict=True)
    return torch.cat(outs, time_axis), torch.cat(states).contiguous()


def update_pool(
    run: Callable[[Tensor], tuple[Tensor, Tensor]],
    pool: Tensor,
    state_indices: Tensor | None,
    cu_seqlens: Tensor | None,
    time_axis: int,
) -> Tensor:
    """Advance the chosen slots of `pool` in place with `run(state) -> (out, state)`."""
    if state_indices is None:
        out, state = run(pool)
        pool.copy_(state)
        return out
    state = pool.new_zeros(state_indices.shape[0], *pool.shape[1:])
    if pool.is_meta:
        return run(state)[0]

    slots = state_indices.tolist()
    real = [i for i, slot in enumerate(slots) if slot >= 0]
    used = [slots[i] for i in real]
    if used and max(used) >= pool.shape[0]:
        raise IndexError(
            f"state_indices must be below the {pool.shape[0]} slots of state, got {max(used)}"
        )
    for slot, following in pairwise(sorted(used)):
        if slot == following:
            raise ValueError(f"state_indices must not repeat, got {slot} twice")

    state[real] = pool[used]
    out, state = run(state)
    pool[used] = state[real].to(pool.dtype)
    pieces = (
        out.unbind()
        if cu_seqlens is None
        else [out.movedim(time_axis, 0)[span] for span in spans(cu_seqlens, out.shape[time_axis])]
    )
    for piece, slot in zip(pieces, slots, strict=True):
        if slot < 0:
            piece.zero_()
    return out
