"""One product for the packed layers that a module gives the same input, such as q, k and v.

The module runs its own code, and its first call shows which layers get the same tensor. From then
on, the first of those also computes the others' results. Each of them takes its result only if its
input has the same fingerprint, so a wrong guess costs some time, once, and changes nothing.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import changes
from .._core.dispatch import call, is_dense_on_cpu, uses_kernel
from .._core.fusing import is_ours
from .._core.library import ops
from ..packed import PackedLinear, project_call, running_parent
from .replacement import Replacement, install, installed, is_overridden

_fingerprint = ops._fingerprint.default
_FEWEST_INPUTS = 1 << 16  # Fewer are prepared again in less time than the checks take.


class SharedInputs(Replacement):
    is_reported = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "one call for layers that share an input")
        # For each child that has run, the later ones that get its input.
        self.followers: dict[str, tuple[str, ...]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            for value in (*args, *kwargs.values()):
                if _is_worth_sharing(value):
                    return self._share(args, kwargs)
        module = self.module()
        return type(module).forward(module, *args, **kwargs)

    def _share(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        this_call = _Call(self.module()._modules, self.followers)
        outer, running_parent.answer = running_parent.answer, this_call.answer
        try:
            result = self.stock(*args, **kwargs)
        finally:
            running_parent.answer = outer
        this_call.learn()
        return result


def share_inputs(model: nn.Module) -> None:
    for module in model.modules():
        widths = Counter(c.in_features for c in module.children() if isinstance(c, PackedLinear))
        if (
            max(widths.values(), default=0) > 1
            and not isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
            and not (is_ours(type(module)) or installed(module) or is_overridden(module))
        ):
            install(SharedInputs(module))


def _is_worth_sharing(x: Any) -> bool:
    return (
        type(x) is Tensor
        and not torch.jit.is_tracing()
        and x.numel() >= _FEWEST_INPUTS
        and not torch.is_grad_enabled()
        and is_dense_on_cpu(x)
        and uses_kernel(x)
    )


class _Early(NamedTuple):
    """A result that waits for its layer's call, and what it was computed from."""

    out: Tensor
    fingerprint: int
    conditions: tuple[Any, ...]
    leader: str


class _Call:
    """One call of the module, on one thread."""

    def __init__(self, children: dict[str, Any], followers: dict[str, tuple[str, ...]]) -> None:
        self.children, self.followers = children, followers
        self.names = {id(child): name for name, child in children.items()}
        self.first_inputs: dict[str, Tensor] = {}
        self.waiting: dict[str, _Early] = {}

    def answer(self, layer: PackedLinear, x: Tensor) -> Tensor | None:
        """None if the layer must compute its own result."""
        name = self.names.get(id(layer))
        if name is None or not _is_worth_sharing(x):
            return None
        if early := self.waiting.pop(name, None):
            if early.conditions == _conditions(layer) and early.fingerprint == _fingerprint(x):
                return early.out
            self._forget(name, early)
        elif (followers := self.followers.get(name)) is None:
            self.first_inputs.setdefault(name, x)
        elif followers:
            return self._project(name, followers, layer, x)
        return None

    def learn(self) -> None:
        for name, early in self.waiting.items():
            self._forget(name, early)
        groups: dict[int, list[str]] = {}
        for name, x in self.first_inputs.items():
            groups.setdefault(id(x), []).append(name)
        for leader, *others in groups.values():
            self.followers.update({leader: tuple(others), **dict.fromkeys(others, ())})

    def _project(
        self, leader: str, followers: tuple[str, ...], layer: PackedLinear, x: Tensor
    ) -> Tensor | None:
        others: list[Any] = [self.children.get(name) for name in followers]
        for other in others:
            if not isinstance(other, PackedLinear) or other.in_features != layer.in_features:
                return None
        if (shared := project_call(x, (layer, *others))) is None:
            return None
        fingerprint = _fingerprint(x)
        own, *results = call(shared[0], x, *shared[1])
        for name, other, out in zip(followers, others, results, strict=True):
            if unused := self.waiting.get(name):
                self._forget(name, unused)
            self.waiting[name] = _Early(out, fingerprint, _conditions(other), leader)
        return own

    def _forget(self, name: str, early: _Early) -> None:
        self.followers[early.leader] = tuple(n for n in self.followers[early.leader] if n != name)


def _conditions(layer: PackedLinear) -> tuple[Any, ...]:
    """All that a result depends on besides the input."""
    bias = layer._parameters.get("bias")
    return (
        changes.stamp(),
        layer.activations,
        None if bias is None or bias.is_inference() else bias._version,
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )
