"""What a recording holds: calls of torch's functions on values, in regions such as layers.

It holds no tensor of the model, so keeping it keeps no weights alive.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

Path = tuple[Any, ...]  # the indices and keys that lead into nested arguments


class Source(IntEnum):
    """What a value depends on. A result has the greatest of its inputs'."""

    CONSTANT = 0
    POSITIONS = 1
    TOKENS = 2


class CacheLayer(int):
    """Recorded as a constant, like a weight, so that layers which do the same are equal."""


@dataclass(eq=False, slots=True)
class Value:
    index: int  # in its region
    source: Source
    kind: type
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    node: "Node | None" = field(default=None, repr=False)  # None if it comes from outside


@dataclass(eq=False, slots=True)
class Node:
    function: Any  # or the `Region` that it calls
    args: tuple[Any, ...]  # with values in place of tensors
    kwargs: dict[str, Any]
    inputs: list[Value] = field(repr=False)
    outputs: list[Value] = field(default_factory=list)
    is_stale: bool = False  # an input was written through another view
    failure: str | None = None
    result: Any = field(default=None, repr=False)  # for a replay, with tensors that have no memory
    returns_input: bool = False

    @property
    def name(self) -> str:
        return name_of(self.function)

    def named(self) -> dict[str, Any]:
        """A call of one of `torch.ops`, with the defaults."""
        return named_arguments(self.function, self.args, self.kwargs)


@dataclass(eq=False)
class Region:
    name: str
    number: int  # in its recording
    nodes: list[Node] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    arguments: dict[Path, Value] = field(default_factory=dict)  # those that are no constants
    results: dict[Path, Value] = field(default_factory=dict)
    refusal: str | None = None
    reads_positions: bool = False  # in Python, so it may do otherwise at other positions
    writes_arguments: bool = False  # as into a dictionary that later layers read

    def key(self) -> str:
        """Equal for regions that do the same, to other constants."""
        return repr((self.nodes, self.arguments, self.results))


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0]


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Tensor):  # the most common, and `Mapping` is slow to test for
        yield path, tree
    elif isinstance(tree, tuple | list):
        for index, item in enumerate(tree):
            yield from leaves(item, (*path, index))
    elif tree is not None and isinstance(tree, Mapping):
        for key, item in tree.items():
            yield from leaves(item, (*path, key))
    else:
        yield path, tree


def at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Arguments with `change` applied to each leaf."""
    if isinstance(tree, tuple | list):
        items = [mapped(item, change) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if type(tree) is dict:
        return {key: mapped(item, change) for key, item in tree.items()}
    return change(tree)
