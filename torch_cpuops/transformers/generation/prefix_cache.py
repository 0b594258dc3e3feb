"""The prefix cache and the engine, for a model of transformers."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...models import require_module
from ...runtime import Chunk, Engine, Prefixes
from .caches import growing_cache
from .call import Call, is_stock
from .generate import generate_with, plan_of
from .plan import is_only_text, one_by_one


class PrefixCache(Prefixes):
    """Generates as `model.generate` does, but computes only the part of a prompt that is new.

    Args:
        model: from `load_gguf` or `quantize`, with or without LoRA. While it has a layer that the
            plan cannot run, such as one with a hook, every prompt is computed whole.
        max_bytes: the most that is kept between calls. The least recently used goes first.
        dtype: of the attention caches; the model's by default.
    """

    def __init__(
        self, model: Any, max_bytes: int = 2 << 30, *, dtype: torch.dtype | None = None
    ) -> None:
        require_module(model)
        super().__init__(max_bytes, dtype)
        self.model = model

    def generate(
        self, inputs: Tensor | None = None, generation_config: Any = None, **kwargs: Any
    ) -> Any:
        """See `model.generate`. Batches, beams and assisted decoding run, but share nothing."""
        model = _without_lora_wrapper(self.model)
        if is_only_text(kwargs.get("mm_token_type_ids")):
            del kwargs["mm_token_type_ids"]
        call = Call(model, (inputs, generation_config), kwargs)
        if not _is_one_text(call) or call.obstacle() or not (plan := plan_of(model)):
            self.reused = 0
            return self.model.generate(inputs, generation_config, **kwargs)
        if "position_ids" in inspect.signature(model.forward).parameters:
            # With a warm cache, a model that takes images would shift them as for the last image.
            kwargs["position_ids"] = torch.arange(call.prompt.size(1))[None]
        with self.resume(call.prompt[0].tolist(), plan) as turn:
            kwargs |= {"cache": turn.cache, "cache_implementation": None}  # It is a dynamic one.
            out = generate_with(model, plan, inputs, generation_config, **kwargs)
            turn.tokens = (out if isinstance(out, Tensor) else out.sequences)[0].tolist()
            if not isinstance(out, Tensor):
                out.cache = copy.deepcopy(out.cache)  # ours will be overwritten
            return out

    def _new_cache(self, plan: Any, dtype: torch.dtype | None) -> Any:
        from transformers import DynamicCache

        if isinstance(plan, _OwnCode) and dtype in (None, self.model.dtype):
            return DynamicCache(config=self.model.config)
        return growing_cache(self.model.config, dtype)


def engine_on(prefixes: PrefixCache, **options: Any) -> Engine:
    model = prefixes.model
    plan: Any = plan_of(_without_lora_wrapper(model)) or _OwnCode(model)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    suppressed = model.generation_config.suppress_tokens or ()
    return Engine(plan, prefixes, vocabulary, suppressed, **options)


class _OwnCode:
    """The steps of a model that has no plan."""

    repeatable_length = 0

    def __init__(self, model: Any) -> None:
        self.model = model

    def step(self, chunks: Sequence[Chunk]) -> Tensor:
        return one_by_one(self.model, chunks)


def _without_lora_wrapper(model: Any) -> Any:
    """For other methods, peft's `generate` adds prompts or hooks, and must be the one to run."""
    config: Any = getattr(model, "active_peft_config", None)
    if getattr(config, "peft_type", None) != "LORA" or config.alora_invocation_tokens:
        return model
    inner = model.get_base_model()
    return inner if inner.generation_config is model.generation_config else model


def _is_one_text(call: Call) -> bool:
    def ids(name: str) -> set[int]:
        return set(torch.as_tensor([] if call[name] is None else call[name]).flatten().tolist())

    if not isinstance(call.prompt, Tensor) or call.prompt.shape[:-1] != (1,):
        return False
    # Without a mask, `generate` takes pad tokens for padding unless they also end a text.
    mask, pads = call["attention_mask"], ids("pad_token_id") - ids("eos_token_id")
    methods = type(call.model).generate, call.model.prepare_inputs_for_generation
    return (
        call.is_plain()
        and (pads.isdisjoint(call.prompt[0].tolist()) if mask is None else bool(mask.all()))
        and call.first("cache", "past_key_values", "position_ids") is None
        and call["num_return_sequences"] in (None, 1)
        and all(is_stock(method, may_be_a_familys=True) for method in methods)
    )
