"""Reads a layer's three stacks of experts, one expert at a time, so that none exists twice."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..packed import PackedExperts, PackedMatrix, pack_stack
from .layout import StoredTensor
from .reader import Read, readable_type

_STACKS = "gate_proj", "up_proj", "down_proj"


def is_stack(parameter_name: str) -> bool:
    return is_of_experts(parameter_name) and parameter_name.endswith(_STACKS)


def is_of_experts(parameter_name: str) -> bool:
    """A stack, or its bias."""
    return parameter_name.rpartition(".")[0].endswith(".experts")


def stacks_by_module(parameter_names: Iterable[str]) -> dict[str, list[str]]:
    """For the path of each experts module, the names of its gate, up and down."""
    paths = [name.rpartition(".")[0] for name in parameter_names if is_stack(name)]
    return {path: [f"{path}.{stack}" for stack in _STACKS] for path in paths}


def read_packed_experts(
    read: Read, tensors: Mapping[str, StoredTensor], dtype: torch.dtype, **options: Any
) -> PackedExperts:
    """`tensors` are one module's, by its own names for them."""
    for name in tensors.keys() - _STACKS:
        options[name] = read(tensors[name], False, dtype).data
    return PackedExperts(*(_packed(read, tensors[name]) for name in _STACKS), **options).to(dtype)


def fill_dense_experts(read: Read, stack: StoredTensor, values: Tensor) -> None:
    for expert, matrix in zip(_experts_of(stack), values, strict=True):
        matrix.copy_(read(expert, False, values.dtype).data)


def _packed(read: Read, stack: StoredTensor) -> PackedMatrix:
    format = readable_type(stack).format
    assert format is not None
    blocks = (read(expert, True, torch.float32).data for expert in _experts_of(stack))
    return pack_stack(blocks, stack.shape[0], format)


def _experts_of(stack: StoredTensor) -> Iterator[StoredTensor]:
    count, nbytes = stack.shape[0], stack.nbytes // stack.shape[0]
    for index in range(count):
        start = stack.start + index * (nbytes + stack.gap)
        expert = replace(stack, shape=stack.shape[1:], start=start, nbytes=nbytes, gap=0)
        yield replace(expert, scales=stack.scales[index : index + 1])
