"""Swaps a model's dense layers for packed ones, wherever that loses nothing but precision."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, cast

from torch import nn

from .._core.fusing import may_fuse
from .module import PackedModule
from .ties import tie_shared_matrices

_SUBSCRIPT = r"\[[^][]*\]"
_WEIGHT_READ = re.compile(rf"self\.(\w+(?:\.\w+|{_SUBSCRIPT})*)\.weight\b")


def replace_layers(
    model: nn.Module,
    kinds: tuple[type, ...],
    packed_copy: Callable[[Any], nn.Module],
    skip: Sequence[str],
) -> tuple[list[str], dict[str, str]]:
    """Replaces each layer of those kinds with its `packed_copy`, which may refuse by raising.

    Nothing changes until every layer has been examined. A layer that appears under several names
    stays one layer. Returns the names that were replaced, and why each other one was left.
    """
    patterns = skip_patterns(skip)
    names: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, kinds) and not isinstance(module, PackedModule):
            names.setdefault(module, []).append(name)

    packed: dict[str, nn.Module] = {}
    left: dict[str, str] = {}
    for layer, aliases in names.items():
        try:
            _check_replaceable(layer, kinds)
            for name in aliases:
                _check_place(model, name, patterns)
            packed |= dict.fromkeys(aliases, packed_copy(layer).train(layer.training))
        except (TypeError, ValueError) as refusal:
            left |= dict.fromkeys(aliases, str(refusal))
    for name, layer in packed.items():
        model.set_submodule(name, layer)
        for part in layer.modules():
            if isinstance(part, PackedModule):
                part.replaces_dense = True
    tie_shared_matrices(model)
    return list(packed), left


def skip_patterns(skip: Iterable[str]) -> tuple[str, ...]:
    is_many = isinstance(skip, Iterable) and not isinstance(skip, str)
    patterns = tuple(skip) if is_many else (skip,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold patterns of names, such as '*.wo', got {pattern!r}")
    return cast(tuple[str, ...], patterns)


def _check_replaceable(layer: Any, kinds: tuple[type, ...]) -> None:
    if type(layer) not in kinds:
        raise ValueError(f"it is a {type(layer).__name__}, which may compute something else")
    if not may_fuse(layer, for_good=True):
        raise ValueError("it has hooks or a replaced forward, which would be lost")
    if any(weight.is_meta for weight in layer.parameters()):
        raise ValueError("its weights are on the meta device")


def _check_place(model: nn.Module, name: str, skipped: Sequence[str]) -> None:
    if any(fnmatchcase(name, pattern) for pattern in skipped):
        raise ValueError("it was skipped")
    steps = name.split(".")
    for depth in range(len(steps)):
        owner, path = model.get_submodule(".".join(steps[:depth])), ".".join(steps[depth:])
        reads = (read for kind in type(owner).__mro__ for read in _weights_read_by(kind))
        if any(re.fullmatch(read, path) for read in reads):
            reader = "its parent" if depth == len(steps) - 1 else type(owner).__name__
            raise ValueError(f"{reader} reads its weight directly")


@cache
def _weights_read_by(kind: type) -> set[str]:
    """Expressions for the descendants whose `weight` a class names, as T5's and Mamba's do."""
    paths: set[str] = set()
    for name, method in vars(kind).items():
        if not inspect.isfunction(method) or "init" in name:
            continue
        try:
            paths.update(_WEIGHT_READ.findall(inspect.getsource(method)))
        except OSError:  # Without a source file, any attribute that it names may be the one.
            names = inspect.unwrap(method).__code__.co_names
            paths.update(names if "weight" in names else ())
    return {re.sub(_SUBSCRIPT, "[.][^.]+", path) for path in paths}
