"""Reads a layer's three stacks of experts, one expert at a time, so that none exists twice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..packed import PackedExperts, PackedMatrix, pack_stack
from .architectures import STACK_NAMES
from .layout import StoredTensor
from .reader import Read, readable_type


def is_stack(parameter_name: str) -> bool:
    return parameter_name.endswith(tuple(STACK_NAMES))


def stacks_by_module(parameter_names: Iterable[str]) -> dict[str, list[str]]:
    """For the path of each experts module, the names of its gate, up and down."""
    paths = [name.rpartition(".")[0] for name in parameter_names if is_stack(name)]
    return {path: [f"{path}.{part}_proj" for part in ("gate", "up", "down")] for path in paths}


def read_packed_experts(
    read: Read, stacks: Sequence[StoredTensor], activations: str
) -> PackedExperts:
    return PackedExperts(*(_packed(read, stack) for stack in stacks), activations=activations)


def fill_dense_experts(
    read: Read, stacks: Sequence[StoredTensor], views: Sequence[Tensor], dtype: torch.dtype
) -> None:
    for stack, values in zip(stacks, views, strict=True):
        for expert, matrix in zip(_experts_of(stack), values, strict=True):
            matrix.copy_(read(expert, False, dtype).data)


def _packed(read: Read, stack: StoredTensor) -> PackedMatrix:
    format = readable_type(stack).format
    assert format is not None
    blocks = (read(expert, True, torch.float32).data for expert in _experts_of(stack))
    return pack_stack(blocks, stack.shape[0], format)


def _experts_of(stack: StoredTensor) -> Iterator[StoredTensor]:
    count, nbytes = stack.shape[0], stack.nbytes // stack.shape[0]
    for index in range(count):
        start = stack.start + index * (nbytes + stack.gap)
        yield replace(stack, shape=stack.shape[1:], start=start, nbytes=nbytes, gap=0)
