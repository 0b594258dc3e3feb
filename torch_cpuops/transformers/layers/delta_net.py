"""Gated delta-net and Kimi Delta Attention layers: their own `forward`, calling our kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...fla import BY_STOCK_NAME, RULES, Call, may_overwrite
from ...graph import NotEquivalent, close, noise
from ...models import Shortcut, globals_used, rebind, stand_in
from ..releases import is_safe
from .delta_checks import verify
from .packed_sequences import SEPARATED, boundaries_of


class _Rebound(Shortcut):
    """Runs the class's own method on our versions of the functions that it calls."""

    kernel = "gated_delta_rule"  # the convolutions go with it, since packed sequences need all

    def __init__(self, module: nn.Module, description: str) -> None:
        super().__init__(module, description)
        self.rebound = _rebound(getattr(type(module), self.method))

    def run_packed(self, cu_seqlens: Tensor, ops: set[str], *args: Any, **kwargs: Any) -> Tensor:
        if not kwargs.pop(SEPARATED, False):
            raise ValueError(
                "packed sequences would mix in the attention layers: patch the whole model "
                "before other code replaces its forward, and call it, not its layers"
            )
        module, call = self.module(), Call(cu_seqlens)
        if not self.has_probed_code(module):
            raise ValueError(
                f"other code has replaced a part of {type(module).__name__}, which may not keep "
                "packed sequences apart"
            )
        out = self.rebound(module, *args, cpuops_call=call, **kwargs)
        if set(call.kept_apart_by) != ops:
            raise ValueError(f"{type(module).__name__} cannot keep packed sequences apart")
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "rebound": None}  # a copied function cannot be pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.has_probed_code(state["module"]):
            self.rebound = _rebound(getattr(type(state["module"]), self.method))


class DeltaNet(_Rebound):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "gated_delta_rule, causal_conv1d")
        self.in_place = True  # whether the layer is done with its old state once it has the new one

    def has_probed_code(self, module: nn.Module) -> bool:
        return not _runs_hub_kernels(module) and super().has_probed_code(module)

    def __call__(
        self, hidden_states: Tensor, cache: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not isinstance(hidden_states, Tensor):
            return self.fall_back(hidden_states, cache, *args, **kwargs)
        if cache is None:
            cache = kwargs.pop("cache_params", None)  # its name before it was `cache`
        if not hidden_states.is_cpu or not (cache is None or hasattr(cache, "get_conv_state")):
            return self.stock(hidden_states, cache, *args, **kwargs)

        cu_seqlens = boundaries_of(kwargs)
        if cu_seqlens is not None:
            if cache is not None:
                raise ValueError("packed sequences cannot share a cache: pass use_cache=False")
            ops = {"gated_delta_rule", "causal_conv1d"}
            return self.run_packed(cu_seqlens, ops, hidden_states, None, *args, **kwargs)

        module = self.module()
        if not self.has_probed_code(module):
            return self.stock(hidden_states, cache, *args, **kwargs)
        if cache is not None and self.in_place:
            kwargs["cpuops_call"] = Call(spent_state=spent_state(cache, module.layer_idx))
        return self.rebound(module, hidden_states, cache, *args, **kwargs)


class NGramConv(_Rebound):
    """Qwen4 has a second convolution over the tokens, which packing must not cross either."""

    method = "_short_conv"

    def __call__(self, hidden_states: Tensor, cache: Any, **kwargs: Any) -> Tensor:
        if not hidden_states.is_cpu:
            return self.stock(hidden_states, cache, **kwargs)
        cu_seqlens = boundaries_of(kwargs)
        if cu_seqlens is not None:
            return self.run_packed(cu_seqlens, {"causal_conv1d"}, hidden_states, cache, **kwargs)
        if not self.has_probed_code(module := self.module()):
            return self.stock(hidden_states, cache, **kwargs)
        return self.rebound(module, hidden_states, cache, **kwargs)


def recognise(module: nn.Module) -> Shortcut | None:
    kind = type(module)
    if "causal_conv1d_fn" in globals_used(getattr(kind, NGramConv.method, None)):
        _verify_functions(kind, NGramConv.method)
        return NGramConv(module, "causal_conv1d")

    used = globals_used(kind.forward)
    if not any(name in used for name in RULES):
        if is_named_so(kind):
            raise NotEquivalent("it does not call the delta-rule functions of the tested releases")
        return None
    parameters = inspect.signature(kind.forward).parameters
    takes_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    familiar = takes_kwargs and list(parameters)[1:3] == ["hidden_states", "cache"]
    if not (familiar and "causal_conv1d_forward" in used and hasattr(module, "layer_idx")):
        raise NotEquivalent("its forward is not laid out as in the tested releases")
    if getattr(module, "activation", "unknown") not in ("silu", "swish"):
        raise NotEquivalent("its convolution's activation is not SiLU")
    if _runs_hub_kernels(module):
        raise NotEquivalent("it runs kernels from the Hub")
    _verify_functions(kind, "forward")
    replacement = DeltaNet(module)
    replacement.in_place = is_safe(
        functools.partial(_steps_alike_in_place, module),
        f"{kind.__name__} copies its state at each decode step",
    )
    return replacement


def _runs_hub_kernels(module: nn.Module) -> bool:
    return any(
        "forward" in vars(each) for each in module.__dict__.get("_kernel_funcs", {}).values()
    )


def is_named_so(kind: type) -> bool:
    return any(word in kind.__name__ for word in ("DeltaNet", "DeltaAttention"))


def _steps_alike_in_place(module: Any) -> bool:
    """Also false if the state can no longer be overwritten at all."""
    from transformers.cache_utils import Cache, LinearAttentionLayer

    layer = stand_in(module)
    layer.layer_idx = 0
    inputs = [noise(2, tokens, module.hidden_size) for tokens in (3, 1, 2, 1)]

    def run(in_place: bool) -> list[Tensor]:
        forward, cache = DeltaNet(layer), Cache(layers=[LinearAttentionLayer()])
        forward.in_place = in_place
        outs = [forward(x, cache) for x in inputs]
        return [*outs, spent_state(cache, 0)]  # type: ignore[list-item]

    return all(map(close, run(True), run(False)))


def _verify_functions(kind: type[nn.Module], method: str) -> None:
    for name, function in globals_used(getattr(kind, method)).items():
        if name in BY_STOCK_NAME:
            verify(name, function)


def _rebound(method: Callable[..., Any]) -> Any:
    """Layers share a copy, which torch.compile compiles once, until its globals are out of date."""
    return _shared_copy(method, tuple(map(id, globals_used(method).values())))


@functools.cache
def _shared_copy(method: Callable[..., Any], _globals: tuple[int, ...]) -> Any:
    return rebind(method, BY_STOCK_NAME)


def spent_state(cache: Any, layer_idx: int) -> Tensor | None:
    """The cached state, if transformers' own cache is about to copy the new one over it anyway."""
    state = cache.get_recurrent_state(layer_idx)
    if not may_overwrite(state, cache, layer_idx) or state.dtype is not torch.float32:
        return None
    return state if type(cache.layers[layer_idx]).__module__ == "transformers.cache_utils" else None
