"""Shallow copies of a model, which can be changed for a call while other threads use the model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .._core.fusing import EquivalentForward, runs_own_code
from .._core.watching import comes_from_library
from .recorder import Recorder
from .seams import Seams
from .snapshot import Code
from .tape import Source

_NO_HOOKS = {name: value for name, value in vars(nn.Module()).items() if "hook" in name}


def shallow(module: nn.Module) -> Any:
    """Shares the weights, the children and the hooks, but not the lists of the first two."""
    copy, own = object.__new__(type(module)), vars(module)
    vars(copy).update(own)
    for name in ("_parameters", "_buffers", "_modules"):
        vars(copy)[name] = own[name].copy()
    return copy


def without_hooks(module: nn.Module) -> Any:
    copy = shallow(module)
    vars(copy).update(_NO_HOOKS, _compiled_call_impl=None)
    return copy


def with_forwards(module: nn.Module, forwards: Mapping[str, Callable[..., Any]]) -> Any:
    """A copy in which the modules of these names have another `forward`."""
    copy, by_child = shallow(module), dict[str, dict[str, Any]]()
    for name, forward in forwards.items():
        child, _, rest = name.partition(".")
        by_child.setdefault(child, {})[rest] = forward
    vars(copy).pop("forward", None)  # An equivalent one is bound to the original.
    for child, own in by_child.items():
        if child:
            copy._modules[child] = with_forwards(copy._modules[child], own)
        else:
            vars(copy)["forward"] = own[""]
    return copy


class RecordedTwin:
    """Its layers, the members of a `ModuleList`, record as regions. So do modules of the positions.

    Nobody's hook or own `forward` runs on the probes: what has one is refused when it is called.
    """

    recorder: Recorder

    def __init__(self, model: nn.Module, seams: Seams, is_wary: bool) -> None:
        self._adjust, self._is_idle, self._is_wary = seams.adjust, seams.is_idle, is_wary
        self._copies: list[nn.Module] = []
        self._trusted: dict[type, bool] = {}
        self.model, _ = self._outer(model, "")

    def close(self) -> None:
        """Its cycles would keep the weights alive."""
        for copy in self._copies:
            vars(copy).clear()

    def _copy(self, module: nn.Module) -> tuple[Any, str | None]:
        """Also why it is refused."""
        copy, fault = without_hooks(module), None
        own = vars(copy)
        if not runs_own_code(module, self._is_idle) or module._compiled_call_impl is not None:
            fault = f"a hook or another forward is on its {type(module).__name__}"
            own.pop("forward", None)
        self._adjust(copy)
        if self._is_wary:
            own["forward"] = partial(self._call_watching, own, self._is_trusted(copy), copy.forward)
        self._copies.append(copy)
        return copy, fault

    def _inner(self, module: nn.Module) -> Any:
        copy, fault = self._copy(module)
        for name, child in module._modules.items():
            copy._modules[name] = None if child is None else self._inner(child)
        if fault:
            vars(copy)["forward"] = lambda *_, **__: self.recorder.abort(fault)
        return copy

    def _outer(self, module: nn.Module, path: str) -> tuple[Any, bool]:
        """Also whether it has layers."""
        copy, fault = self._copy(module)
        is_list = has_layers = isinstance(module, nn.ModuleList)
        for name, child in module._modules.items():
            own = f"{path}.{name}" if path else name
            if child is None:
                continue
            if is_list and not isinstance(child, nn.ModuleList):
                layer = copy._modules[name] = self._inner(child)
                vars(layer)["forward"] = partial(self._call_layer, own, layer.forward)
            else:
                copy._modules[name], has_own = self._outer(child, own)
                has_layers |= has_own
        if fault and isinstance(module, nn.Embedding):  # A split one needs its hooks to run.
            rows = torch.empty(0, module.embedding_dim, dtype=module.weight.dtype)
            vars(copy)["forward"] = lambda indices, *_, **__: F.embedding(indices, rows)
        vars(copy)["forward"] = partial(self._call_outer, path, copy.forward, fault, has_layers)
        return copy, has_layers

    def _is_trusted(self, module: nn.Module) -> bool:
        kind, own = type(module), vars(module).values()
        if kind not in self._trusted:
            self._trusted[kind] = Code({kind}, ()).holds()
        functions = (x for x in own if callable(x) and not isinstance(x, EquivalentForward))
        return self._trusted[kind] and all(map(comes_from_library, functions))

    def _call_watching(
        self, own: dict[str, Any], is_trusted: bool, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        def state() -> dict[str, Any]:
            return {k: (id(v), type(v) in (list, set, dict) and len(v), v) for k, v in own.items()}

        before = state()
        with self.recorder.trusting(is_trusted):
            result = forward(*args, **kwargs)
        if state() != before:  # which compares no value, unless it is the same object
            self.recorder.take_liberty("it changes its own attributes")
        return result

    def _call_layer(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.is_in_region:
            return forward(*args, **kwargs)
        return self.recorder.region(name, forward, args, kwargs)

    def _call_outer(
        self, name: str, forward: Any, fault: Any, has_layers: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        recorder = self.recorder
        if fault:  # Above the layers, it would be given a copy that skips them.
            (recorder.abort if has_layers else recorder.refuse)(fault)
        sources = map(recorder.source, (*args, *kwargs.values()))
        if has_layers or recorder.is_in_region or Source.POSITIONS not in sources:
            return forward(*args, **kwargs)
        return recorder.region(name, forward, args, kwargs)
