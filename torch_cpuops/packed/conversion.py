"""Swaps a model's dense layers for packed ones, wherever that loses nothing but precision."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from torch import nn

from .._core.fusing import may_fuse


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
    patterns = [skip] if isinstance(skip, str) else skip
    names: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, kinds):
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
    _forget_ties(model, packed)
    return list(packed), left


def _check_replaceable(layer: Any, kinds: tuple[type, ...]) -> None:
    if type(layer) not in kinds:
        raise ValueError(f"it is a {type(layer).__name__}, which may compute something else")
    if not may_fuse(layer):
        raise ValueError("it has hooks or a replaced forward, which would be lost")
    if any(weight.is_meta for weight in layer.parameters()):
        raise ValueError("its weights are on the meta device")


def _check_place(model: nn.Module, name: str, skipped: Sequence[str]) -> None:
    if any(fnmatchcase(name, pattern) for pattern in skipped):
        raise ValueError("it was skipped")
    parent_name, _, child = name.rpartition(".")
    if any(
        child in _weights_read_by(kind) for kind in type(model.get_submodule(parent_name)).__mro__
    ):
        raise ValueError("its parent reads its weight directly")


@cache
def _weights_read_by(kind: type) -> set[str]:
    """The children whose `weight` a class names in its methods, as T5's and Mamba's do."""
    children: set[str] = set()
    for name, method in vars(kind).items():
        if inspect.isfunction(method) and "init" not in name:
            with suppress(OSError):  # it has no source file
                children.update(re.findall(r"self\.(\w+)\.weight\b", inspect.getsource(method)))
    return children


def _forget_ties(model: nn.Module, converted: Collection[str]) -> None:
    """Or transformers' `tie_weights` would give a packed head a dense `weight` again."""
    gone = {f"{name}.weight" for name in converted}
    for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
        if isinstance(ties := getattr(model, attribute, None), dict):
            setattr(model, attribute, {k: v for k, v in ties.items() if not {k, v} & gone})
