"""The kinds of layer that can be packed. Packing, `dequantize` and saving all read this table.

To add one, subclass `Kind`, name the two classes, override what differs, and `register` it.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .module import PackedModule
from .subclasses import check_may_derive, derived_class, recast
from .weight import PackedTensor


class Blocks(NamedTuple):
    """A matrix that is in one of GGUF's formats already, and stays in it."""

    blocks: Tensor
    format: str
    dtype: torch.dtype


class Kind:
    """How one class of dense layer is packed. `layer` is the dense one, except in `restore`."""

    dense: Any  # the class, or its full name if its library may not be imported
    packed: Any  # the `PackedModule`
    is_table = False  # its rows are looked up
    format: str | None = None  # if it is only for matrices in this one
    read_children: tuple[str, ...] = ()  # the dense layer uses their weights, and never calls them

    def recognises(self, layer: nn.Module) -> bool:
        return self.dense_class(layer) is not None

    def weight_names(self, layer: Any) -> Sequence[str]:
        """The parameters that the packed weights replace."""
        return ("weight",)

    def check_owner(self, owner: nn.Module) -> None:
        """Raises a ValueError that says why, if a layer of this module is to be left."""

    def examine(self, layer: Any) -> dict[str, Any]:
        """Gives settings for `build`, or raises a ValueError that says why the layer is left."""
        if type(layer) is not (base := self.dense_class(layer)):
            # A table's own code expands only the rows that it reads. Any other's might expand all.
            check_may_derive(layer, base, self.packed, may_override=self.is_table)
        for name in self.weight_names(layer):
            if type(weight := getattr(layer, name)) is not nn.Parameter:
                raise ValueError(f"its {name} is a {type(weight).__name__}, not a plain parameter")
        return {}

    def matrices(self, layer: Any) -> dict[str, Tensor | Blocks]:
        """`[N, K]` matrices, or stacks of them, by the packed layer's names. Best as views."""
        return {name: getattr(layer, name) for name in self.weight_names(layer)}

    def renamed(self, layer: Any) -> dict[str, Tensor]:
        """Those of `weight_names` that stay dense, by the packed layer's names for them.

        A saved folder's values are loaded into `layer` under these names, before `build`.
        """
        return {}

    def build(self, layer: Any, weights: dict[str, PackedTensor], **settings: Any) -> nn.Module:
        """The packed layer, with `layer`'s other parameters, children and attributes.

        It must not fail or change `layer`, whose weights may be on the meta device. `settings` are
        those of `examine` and `activations`, or those that were saved: see `PackedModule.settings`.
        """
        packed: Any = recast(layer, self.packed_class(layer), weights)
        if packed.weight_prefixes.keys() != weights.keys():
            packed.weight_prefixes = {name: self.key_prefix(name) for name in weights}
        vars(packed).update(settings)
        return packed

    def restore(self, layer: Any) -> nn.Module | None:
        """The dense layer for a packed one, frozen. None if this kind stays packed."""
        weights = {
            name: nn.Parameter(getattr(layer, name).clone(), requires_grad=False)
            for name in layer.weight_prefixes
        }
        dense = recast(layer, layer.dense_subclass or self.dense, weights)
        for name in ("activations", "replaces_dense", "weight_prefixes"):
            vars(dense).pop(name, None)
        return dense

    def packed_class(self, layer: Any) -> type:
        own: type = type(layer)
        return self.packed if own is self.dense_class(layer) else derived_class(own, self.packed)

    def dense_class(self, layer: nn.Module) -> Any:
        """The one that `dense` names, if `layer` is an instance of it."""
        for each in type(layer).__mro__:
            if self.dense in (each, f"{each.__module__}.{each.__qualname__}"):
                return each
        return None

    def key_prefix(self, name: str) -> str:
        """What the keys of this matrix start with in a state dict."""
        return self.packed.weight_prefixes.get(name, f"{name}.")


KINDS: list[Kind] = []

_KindClass = TypeVar("_KindClass", bound=type[Kind])


def register(kind: _KindClass) -> _KindClass:
    """A later kind goes before an earlier one, so it can take a subclass of that one's layer."""
    KINDS.insert(0, kind())
    return kind


def kinds_for(format: str | None) -> list[Kind]:
    return [kind for kind in KINDS if kind.format in (None, format)]


def kind_of_dense(layer: nn.Module, kinds: Iterable[Kind]) -> Kind | None:
    if isinstance(layer, PackedModule):
        return None
    return next((kind for kind in kinds if kind.recognises(layer)), None)


def kind_of_packed(layer: nn.Module) -> Kind | None:
    """The first that was registered for the nearest of its classes."""
    classes = type(layer).__mro__
    return next((kind for each in classes for kind in KINDS[::-1] if kind.packed is each), None)
