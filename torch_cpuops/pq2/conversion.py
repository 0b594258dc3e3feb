"""Packs the ternary layers of a model whose checkpoint stores them as floats."""

import inspect
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from torch import nn

from .gemm import check_activations
from .linear import PQ2Linear, is_plain


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """The names of the layers that were converted, and why each other linear layer was left."""

    converted: tuple[str, ...]
    left: dict[str, str]

    def __repr__(self) -> str:
        total = len(self.converted) + len(self.left)
        lines = [f"converted {len(self.converted)} of {total} linear layers"]
        return "\n".join(lines + [f"left {name}: {reason}" for name, reason in self.left.items()])


def convert(
    model: nn.Module, *, activations: str = "int8", skip: Sequence[str] = ()
) -> ConversionReport:
    """Replaces, in place, each `nn.Linear` that `quantize` accepts with a `PQ2Linear`.

    Nothing changes until every layer has been examined. A layer that appears under several names
    stays one layer. `skip` holds patterns of names to leave, such as `"*.wo"`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise ValueError(
            "model is one layer, which cannot replace itself: use PQ2Linear.from_linear"
        )
    check_activations(activations)
    patterns = [skip] if isinstance(skip, str) else skip

    names: dict[nn.Linear, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            names.setdefault(module, []).append(name)

    packed: dict[str, PQ2Linear] = {}
    left: dict[str, str] = {}
    for linear, aliases in names.items():
        try:
            _check_replaceable(linear)
            for name in aliases:
                _check_place(model, name, patterns)
            packed |= dict.fromkeys(aliases, PQ2Linear.from_linear(linear, activations=activations))
        except (TypeError, ValueError) as refusal:
            reason = str(refusal).partition(". Pass lossy")[0]  # advice for callers of `quantize`
            left |= dict.fromkeys(aliases, reason)
    for name, layer in packed.items():
        model.set_submodule(name, layer)
    _forget_ties(model, packed)
    return ConversionReport(tuple(packed), left)


def _check_replaceable(linear: nn.Linear) -> None:
    if type(linear) is not nn.Linear:
        raise ValueError(f"it is a {type(linear).__name__}, which may compute something else")
    if not is_plain(linear, nn.Linear):
        raise ValueError("it has hooks or a replaced forward, which would be lost")
    if linear.weight.is_meta:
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
