"""transformers' own `generate`, run on a stand-in for the model whose calls go to a plan."""

import functools
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ...graph import NotEquivalent
from ...models import Entry, Replacement, Report, installed, rebind
from ..families import has_stock_method
from .caches import growing
from .choosing import QuickerTorch, has_top_k_first, with_top_k_first
from .plan import Plan


class PlannedGenerate(Replacement):
    __name__ = "generate"
    method, is_reported = "generate", False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "a native plan for generate")
        self._attach(module)

    def _attach(self, module: nn.Module) -> None:
        # As a bound method does, this outlives the name of its model: `load(...).generate(...)`.
        # The cycle through the attributes is cut when the model goes, so that frees its weights.
        self._kind, self._attributes = type(module), vars(module)
        self.module = weakref.ref(module, functools.partial(_detach, vars(module)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module() or _with_attributes(self._kind, self._attributes)
        plan = None if torch.compiler.is_compiling() else plan_of(model, self)
        return generate_with(model, plan, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module(), "description": self.description, "bypassed": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(state["module"])


def _detach(attributes: dict[str, Any], _: object) -> None:
    if isinstance(attributes.get("generate"), PlannedGenerate):
        del attributes["generate"]


def _with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    module: Any = object.__new__(kind)
    vars(module).update(attributes)
    return module


def plan_of(model: Any, replacement: Replacement | None = None) -> Plan | None:
    """None if the model must run its own code."""
    try:
        return _plan_of(model, replacement)
    except NotEquivalent:
        return None


def _plan_of(model: Any, replacement: Replacement | None = None) -> Plan:
    if not isinstance(replacement or installed(model), PlannedGenerate):
        raise NotEquivalent("it is no Llama or Qwen causal LM from load_gguf, quantize or fuse")
    return Plan(model)


def describe_plan(model: nn.Module) -> Report:
    """Which layers `model.generate` would now run in the native plan, and why not the others."""
    try:
        return _plan_of(model).report
    except NotEquivalent as reason:
        return Report((Entry("", type(model).__name__, False, str(reason)),))


def generate_with(model: Any, plan: Plan | None, /, *args: Any, **kwargs: Any) -> Any:
    if plan is None or _is_special(model, args, kwargs):
        return type(model).generate(model, *args, **kwargs)
    kind: type = type(model)
    stand_in = _with_attributes(_stand_in_class(kind), vars(model))
    with ExitStack() as loans:
        vars(stand_in).update(_plan=plan, _loans=loans)
        return type(model).generate(stand_in, *args, **kwargs)


def _is_special(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Other kinds of cache and other people's loops need the model itself."""
    configs = (model.generation_config, kwargs.get("generation_config"), *args[1:2])
    return bool(
        kwargs.get("custom_generate")
        or kwargs.get("cache_implementation")
        or any(getattr(config, "cache_implementation", None) for config in configs)
        or not has_stock_method(model, "_sample")
    )


@functools.cache
def _sampling_loop(kind: Any, draws_among_few: bool) -> Any:
    quicker: Any = QuickerTorch(draws_among_few)
    return rebind(kind._sample, {"torch": quicker})


@functools.cache
def _stand_in_class(kind: Any) -> type:
    class StandIn(kind):
        device = torch.device("cpu")  # or each step would search the parameters for it
        _has_own_positions = False

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self._plan(*args, **kwargs)

        def _prepare_cache_for_generation(
            self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
        ) -> None:
            is_seen = "cache" in model_kwargs or generation_config.return_dict_in_generate
            super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)
            self._loans.enter_context(growing(model_kwargs.get("cache"), self.config, is_seen))

        def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> Any:
            self._has_own_positions = True
            return super()._prepare_position_ids_for_generation(*args, **kwargs)

        def _sample(self, input_ids: Any, logits_processor: Any, **kwargs: Any) -> Any:
            if self._has_own_positions and kwargs.get("attention_mask") is None:
                del kwargs["position_ids"]  # They follow from the cache, with no upkeep.
            loop = _sampling_loop(kind, has_top_k_first(logits_processor))
            return loop(self, input_ids, logits_processor=logits_processor, **kwargs)

        def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
            return with_top_k_first(super()._get_logits_processor(*args, **kwargs))

    StandIn.__name__, StandIn.__module__ = kind.__name__, kind.__module__
    return StandIn
