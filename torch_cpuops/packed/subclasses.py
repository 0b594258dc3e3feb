"""Gives a layer's state to a layer of another class, and keeps somebody's subclass outermost."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .weight import PackedTensor

_HARMLESS_METHODS = ("__init__", "reset_parameters", "extra_repr", "__repr__")


def recast(layer: nn.Module, kind: type, weights: Mapping[str, Tensor]) -> Any:
    """A `kind` with these weights, which shares all else that `layer` holds."""
    new: Any = object.__new__(kind)
    bound_to_layer = ("forward", "_compiled_call_impl")
    vars(new).update(
        (name, copy.copy(value) if isinstance(value, dict | set) else value)
        for name, value in vars(layer).items()
        if name not in weights and name not in bound_to_layer
    )
    is_ordered = weights.keys() <= new._parameters.keys()
    new._parameters = {**({} if is_ordered else weights), **new._parameters, **weights}
    rebind_hooks(new)
    return new


def rebind_hooks(layer: nn.Module) -> None:
    """Hooks that run before a load keep a weak reference to the module that they were put on."""
    hooks: Any = layer._load_state_dict_pre_hooks
    hooks.update({key: type(h)(h.hook, layer) for key, h in hooks.items() if h.with_module})


def check_may_derive(layer: nn.Module, dense: type, packed: type, *, may_override: bool) -> None:
    subclass: type = type(layer)
    own = {name for each in subclass.__mro__ if each not in dense.__mro__ for name in vars(each)}
    own -= {*_HARMLESS_METHODS, "__init_subclass__"}
    overrides = any(callable(getattr(dense, name, None)) for name in own)
    held = {*vars(layer), *layer._parameters, *layer._buffers, *layer._modules}
    ours = {*dir(packed), "activations"} - {*dir(dense), *getattr(dense, "__constants__", ())}
    clashes = (own | held) & ours - {"_is_hf_initialized", "_flat_weights"}
    if (overrides and not may_override) or any(not name.startswith("__") for name in clashes):
        raise ValueError(f"it is a {subclass.__name__}, which may compute something else")
    derived_class(subclass, packed)


@functools.cache
def derived_class(subclass: type, packed: type) -> type:
    """`subclass`, whose `super()` is now `packed`."""
    members = {
        "__module__": subclass.__module__,  # so nothing takes it for ours, and fuses its code away
        "dense_subclass": subclass,
        "_packed_class": packed,
    }
    return type(f"Packed{subclass.__name__}", (_Derived, subclass, packed), members)


class _Derived:
    dense_subclass: type
    _packed_class: type

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class has no name to be found under."""
        return new_derived, (self.dense_subclass, self._packed_class), self.__getstate__()

    def reset_parameters(self) -> None:
        """Does nothing, as in any packed layer."""

    def register_parameter(self: Any, name: str, param: Any) -> None:
        """A table of positions may build itself a longer weight. It is then a dense layer again."""
        is_dense = isinstance(param, nn.Parameter) and not isinstance(param, PackedTensor)
        if is_dense and self.weight_prefixes.keys() == {name}:
            self.__class__ = self.dense_subclass
            self.register_parameter(name, param)
        else:
            super().register_parameter(name, param)  # type: ignore[misc]


def new_derived(subclass: type, packed: type) -> Any:
    """Pickles name this."""
    return object.__new__(derived_class(subclass, packed))
