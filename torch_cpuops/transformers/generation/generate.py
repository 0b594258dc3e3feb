"""transformers' own `generate`, run on a shallow copy of the model whose `forward` is the plan."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...graph import NotEquivalent, without_hooks
from ...models import Entry, Replacement, Report, installed
from ...runtime import void, voiding
from .caches import give_back, is_known, lend
from .call import Call, is_stock
from .plan import Plan

# What `decode` does in their place.
_LOOP = ("_sample", "_prefill", "_update_model_kwargs_for_generation")

# Each cache's own layers. One that nobody keeps is dropped, and so never copied back.
_Loans = weakref.WeakKeyDictionary[Any, dict[int, Any]]


class PlannedGenerate(Replacement):
    __name__ = "generate"
    method = "generate"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "a native plan for generate")
        self._attach(module)

    def _attach(self, module: nn.Module) -> None:
        # As a bound method does, this outlives the name of its model: `load(...).generate(...)`.
        # The cycle through the attributes is cut when the model goes, so that frees its weights.
        self._kind, self._attributes = type(module), vars(module)
        self.module = weakref.ref(module, functools.partial(self._detach, vars(module)))

    @classmethod
    def _detach(cls, attributes: dict[str, Any], _: object) -> None:
        """It may run while Python exits, when this module's names are gone."""
        if isinstance(attributes.get("generate"), cls):
            del attributes["generate"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module() or _with_attributes(self._kind, self._attributes)
        runs_stock = torch.compiler.is_compiling() or Call(model, args, kwargs).obstacle()
        return generate_with(model, None if runs_stock else plan_of(model, self), *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module(), "description": self.description}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(state["module"])


def _with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    module: Any = object.__new__(kind)
    vars(module).update(attributes)
    return module


def plan_of(model: Any, replacement: Replacement | None = None) -> Plan | None:
    """None if the model must run its own code."""
    try:
        plan = _plan_of(model, replacement)
    except NotEquivalent:
        return None
    return plan if plan.has_programs else None


def _plan_of(model: Any, replacement: Replacement | None = None) -> Plan:
    if not isinstance(replacement or installed(model), PlannedGenerate):
        raise NotEquivalent("its generate is not ours: call fuse on a causal LM, as quantize does")
    return Plan(model)


def describe_plan(model: nn.Module, **arguments: Any) -> Report:
    """Which layers `model.generate(**arguments)` would now run natively, and why not the others."""
    model = getattr(model, "get_base_model", lambda: model)()  # inside peft's wrapper
    try:
        report = _plan_of(model).report
        if obstacle := Call(model, (), arguments).obstacle():
            raise NotEquivalent(obstacle)
    except NotEquivalent as reason:
        return Report((Entry("", type(model).__name__, False, str(reason)),))
    return report


def generate_with(model: Any, plan: Plan | None, /, *args: Any, **kwargs: Any) -> Any:
    call, loans = Call(model, args, kwargs), _Loans()
    try:
        if plan is None:
            return type(model).generate(model, *args, **kwargs)
        with _twin(model, _Steps(plan, call, loans)) as twin:
            return type(model).generate(twin, *args, **kwargs | _for_our_loop(call, args, kwargs))
    except KeyboardInterrupt:  # Even between two steps, the cache has tokens that nobody got.
        if is_known(call.cache):
            void(call.cache)
        raise
    finally:
        for cache, originals in list(loans.items()):
            give_back(cache, originals)


@contextmanager
def _twin(model: Any, forward: "_Steps") -> Iterator[Any]:
    """It has no hooks, since the plan calls the model itself if that has any."""
    from .decoding import with_our_sampler

    twin = without_hooks(model)
    twin.forward = forward
    if processors := getattr(twin, "_get_logits_processor", None):  # beams and drafts use it too
        twin._get_logits_processor = lambda *a, **k: with_our_sampler(processors(*a, **k))
    try:
        yield twin
    finally:
        vars(twin).pop("_get_logits_processor", None)  # whose cycle would keep the weights


def _for_our_loop(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make `decode` the loop, if it does what transformers' would."""
    from transformers import StopStringCriteria

    from .decoding import decode

    methods = type(call.model).generate, *(getattr(call.model, name, None) for name in _LOOP)
    if not (call.is_plain() and all(map(is_stock, methods))) or call["prefill_chunk_size"]:
        return {}
    ours: dict[str, Any] = {"custom_generate": functools.partial(decode, call["streamer"])}
    if call["stop_strings"] is None:
        return ours
    if kwargs.get("tokenizer") is None or len(args) > 3:
        return {}
    # With a `custom_generate`, `generate` drops the tokenizer before it has made this criterion.
    stops = StopStringCriteria(kwargs["tokenizer"], call["stop_strings"])
    criteria = [stops, *(call["stopping_criteria"] or ())]
    return ours | {"stop_strings": None, "stopping_criteria": criteria}


class _Steps:
    """Calls the plan, and lends it each cache that it meets."""

    def __init__(self, plan: Plan, call: Call, loans: _Loans) -> None:
        self._plan, self.__wrapped__ = plan, plan.model.forward  # whose signature `generate` reads
        length, new = [*getattr(call.prompt, "shape", ()), 1, 1][1], call["max_new_tokens"]
        self._loans, self._limit = loans, (length + new if new else call["max_length"] or 1) - 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache: Any = kwargs.get("cache")
        if cache is None or not (cache in self._loans or self._borrow(cache)):
            return self._plan(*args, **kwargs)
        with voiding([cache]):
            return self._plan(*args, **kwargs)

    def _borrow(self, cache: Any) -> bool:
        if not is_known(cache):
            return False
        if kind := cache.layer_class_to_replicate:
            count = self._plan.model.config.get_text_config(decoder=True).num_hidden_layers
            cache.layers += [kind() for _ in range(len(cache), count)]
        lend(cache, self._loans.setdefault(cache, {}))
        for index in self._loans[cache]:
            cache.layers[index].limit = self._limit
        return True
