"""Finds, in a model as its user has it, the values for each of a file's tensors."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._core.text import quoted
from ...models import TileValueHeads
from ...packed import PackedExperts, PackedTensor, are_equal
from ..architectures import EMBEDDING, HEAD, Architecture
from ..names import gguf_name, stored_views
from ..stacks import is_stack
from .adapters import merged_copy, unwrapped


class Layer(NamedTuple):
    """A module as the stock model has it, without what is wrapped around it."""

    path: str
    module: nn.Module
    adapter: Any  # peft's layer, if it is still to be merged
    is_tiled: bool  # it takes its input in the file's order of value heads


@dataclass(frozen=True)
class Weight:
    role: str  # its tensor's name, less `blk.N.`
    held: Tensor  # dense or packed
    merged: Callable[[], Tensor] | None = None  # computes it with its adapter, in float32
    is_matrix: bool = False  # or a stack of them
    is_tiled: bool = False


def layers_of(module: nn.Module, path: str = "") -> Iterator[Layer]:
    is_tiled = type(module) is nn.Sequential and isinstance(module[0], TileValueHeads)
    module, adapter = unwrapped(module[1] if is_tiled else module)  # type: ignore[index]
    yield Layer(path, module, adapter, is_tiled)
    for name, child in module.named_children():
        if adapter is not None and any(True for _ in child.parameters()):
            raise ValueError(f"the adapter on {quoted(path)} spans several layers")
        yield from layers_of(child, f"{path}.{name}" if path else name)


def weights_of(layers: list[Layer], architecture: Architecture) -> dict[str, Weight]:
    """By the names of their tensors. A head that is the embedding is left out."""
    merge = lru_cache(1)(merged_copy)  # A layer's tensors follow one another.

    def merged(layer: Layer, name: str) -> Tensor:
        return _tensors(merge(layer.adapter), layer.path, architecture)[name]

    weights = {}
    for layer in layers:
        is_table = isinstance(layer.module, nn.Linear | nn.Embedding)
        for name, tensor in _tensors(layer.module, layer.path, architecture).items():
            if (found := _tensor_name(name, architecture)) is None:
                raise ValueError(f"a {architecture.name} file has no place for {quoted(name)}")
            weights["".join(found)] = Weight(
                found[1],
                tensor,
                None if layer.adapter is None else partial(merged, layer, name),
                is_stack(name) or (is_table and name.endswith(".weight")),
                layer.is_tiled,
            )
    # An adapter of a kind that cannot be merged shows before anything is written.
    for adapter in {type(x.adapter): x.adapter for x in layers if x.adapter is not None}.values():
        merge(adapter)
    if {HEAD, EMBEDDING} <= weights.keys() and _are_tied(weights[HEAD], weights[EMBEDDING]):
        del weights[HEAD]
    return weights


def _tensors(module: nn.Module, path: str, architecture: Architecture) -> dict[str, Tensor]:
    """A module's own, as the table names and shapes them. Other buffers follow from the config."""
    own: dict[str, Tensor] = dict(module.named_parameters(path, recurse=False))
    buffers = module.named_buffers(path, recurse=False)
    own |= {name: buffer for name, buffer in buffers if _tensor_name(name, architecture)}
    for name, tensor in own.items():
        if tensor.is_meta:
            raise ValueError(f"{quoted(name)} is on the meta device, so it has no values")
        if type(tensor) not in (Tensor, nn.Parameter, PackedTensor):
            raise ValueError(f"{quoted(name)} is a {type(tensor).__name__}, not a plain tensor")
        if not tensor.is_floating_point():
            raise ValueError(f"{quoted(name)} is of {tensor.dtype}; expected floats")
    if isinstance(module, PackedExperts):
        return {re.sub("weight$", "proj", name): tensor for name, tensor in own.items()}
    return dict(each for item in own.items() for each in stored_views(*item, architecture))


def _tensor_name(parameter_name: str, architecture: Architecture) -> tuple[str, str] | None:
    try:
        return gguf_name(parameter_name, architecture)
    except KeyError:
        return None


def _are_tied(head: Weight, embedding: Weight) -> bool:
    if head.merged or embedding.merged:
        return False
    return head.held is embedding.held or are_equal(head.held, embedding.held)
