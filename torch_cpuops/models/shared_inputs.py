"""One product for the packed layers that a module gives the same input, such as q, k and v.

The module runs its own code, and its first call shows which layers get the same tensor with the
same values. From then on, the first of those also computes the others' results. Each of them takes
its result only if it gets that tensor, unwritten, so a wrong guess costs some time, once.

No version counts a write through `.data` or NumPy, and comparing the values on every call takes all
the gain. So this is only for a library's own code, where that is known not to write its inputs so.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import changes
from .._core.dispatch import KERNEL_DTYPES, call, is_dense_on_cpu, uses_kernel
from ..packed import PackedLinear, project_call, running_parent
from .replacement import Replacement
from .watching import CodeWatch

_FEWEST_INPUTS = 1 << 18  # Fewer are prepared again in less time than the checks take.

# The `data` of each is a new tensor with a version of its own, even in inference mode.
with torch.inference_mode(False):
    _ORDINARY: dict[torch.dtype, Any] = {
        dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in KERNEL_DTYPES
    }


class SharedInputs(Replacement):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "one call for layers that share an input")
        # For each child that has run, the later ones that get its input.
        self.followers: dict[str, tuple[str, ...]] = {}
        self.code = CodeWatch(type(module), self.method)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "code": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"followers": {}, **state})
        self.code = CodeWatch(type(state["module"]), self.method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            for value in (*args, *kwargs.values()) if kwargs else args:
                if type(value) is Tensor and _is_large(value) and self.code.holds(module):
                    return self._share(args, kwargs)
        return type(module).forward(module, *args, **kwargs)

    def _share(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        aliases = _aliases([*args, *kwargs.values()]) if torch.is_inference_mode_enabled() else {}
        this_call = _Call(self.module()._modules, self.followers)
        outer, running_parent.answer = running_parent.answer, this_call.answer
        try:
            result = self.stock(
                *[aliases.get(id(value), value) for value in args],
                **{name: aliases.get(id(value), value) for name, value in kwargs.items()},
            )
        finally:
            running_parent.answer = outer
        this_call.learn()
        for value in (*args, *kwargs.values()):
            if (alias := aliases.get(id(value))) is not None and not value.is_set_to(alias):
                value.set_(alias)  # its shape was changed in place
        return result


def _is_large(x: Tensor) -> bool:
    count = x.numel()  # a tensor under torch.jit.trace
    return type(count) is int and count >= _FEWEST_INPUTS and is_dense_on_cpu(x) and uses_kernel(x)


def _aliases(arguments: list[Any]) -> dict[int, Tensor]:
    """An inference tensor counts no writes, so the module gets an ordinary one on its memory."""
    tensors = {id(x): x for x in arguments if type(x) is Tensor and is_dense_on_cpu(x)}
    if 1 < len(tensors) > len({x.untyped_storage().data_ptr() for x in tensors.values()}):
        return {}  # A write through one would not show in another.
    return {
        key: _ORDINARY[x.dtype].data.set_(x)
        for key, x in tensors.items()
        if _is_large(x) and x.is_inference() and not x.is_neg()
    }


class _Early(NamedTuple):
    """A result that waits for its layer's call, and what it was computed from."""

    out: Tensor
    x: Tensor
    conditions: tuple[Any, ...]
    leader: str


class _Call:
    """One call of the module, on one thread."""

    def __init__(self, children: dict[str, Any], followers: dict[str, tuple[str, ...]]) -> None:
        self.children, self.followers = children, followers
        self.names = {id(child): name for name, child in children.items()}
        self.waiting: dict[str, _Early] = {}
        # While learning: a tensor, a copy of it, and the layers that got it.
        self.groups: list[tuple[Tensor, Tensor, list[str]]] = []

    def answer(self, layer: PackedLinear, x: Tensor) -> Tensor | None:
        """None if the layer must compute its own result."""
        if (name := self.names.get(id(layer))) is None:
            return None
        if early := self.waiting.pop(name, None):
            if x is early.x and _conditions(layer, x) == early.conditions:
                return early.out
            self._forget(name, early)
        elif (followers := self.followers.get(name)) != () and _can_be_shared(x):
            if followers:
                return self._project(name, followers, layer, x)
            self._note(name, x)
        return None

    def learn(self) -> None:
        for name, early in self.waiting.items():
            self._forget(name, early)
        for _, _, (leader, *others) in self.groups:
            self.followers.update({leader: tuple(others), **dict.fromkeys(others, ())})

    def _note(self, name: str, x: Tensor) -> None:
        if any(name in names for _, _, names in self.groups):
            return
        for tensor, copy, names in self.groups:
            # Values also show the writes that no version counts, as through `.data` or NumPy.
            if tensor is x and torch.equal(x, copy):
                names.append(name)
                return
        self.groups.append((x, x.clone(), [name]))

    def _project(
        self, leader: str, followers: tuple[str, ...], layer: PackedLinear, x: Tensor
    ) -> Tensor | None:
        others: list[Any] = [self.children.get(name) for name in followers]
        for other in others:
            if not isinstance(other, PackedLinear) or other.in_features != layer.in_features:
                return None
        if (shared := project_call(x, (layer, *others))) is None:
            return None
        conditions = [_conditions(other, x) for other in others]
        own, *results = call(shared[0], x, *shared[1])
        for name, out, held in zip(followers, results, conditions, strict=True):
            if unused := self.waiting.get(name):
                self._forget(name, unused)
            self.waiting[name] = _Early(out, x, held, leader)
        return own

    def _forget(self, name: str, early: _Early) -> None:
        self.followers[early.leader] = tuple(n for n in self.followers[early.leader] if n != name)


def _can_be_shared(x: Tensor) -> bool:
    return type(x) is Tensor and _is_large(x) and not x.is_inference()


def _conditions(layer: PackedLinear, x: Tensor) -> tuple[Any, ...]:
    """All that may change a layer's result for one tensor."""
    bias = layer._parameters.get("bias")
    return (
        x._version,
        x.data_ptr(),
        None if bias is None or bias.is_inference() else bias._version,
        changes.stamp(),
        layer.activations,
        uses_kernel(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )
