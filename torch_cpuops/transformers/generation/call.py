"""What a call of `generate` asks for."""

from typing import Any

from ...runtime import padding_ends
from .caches import is_known

_POSITIONAL = (
    *("inputs", "generation_config", "logits_processor", "stopping_criteria"),
    *("prefix_allowed_tokens_fn", "synced_gpus", "assistant_model", "streamer"),
)
_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep")
_UNDERSTOOD = (*_POSITIONAL, *_INPUTS, "cache", "past_key_values", "tokenizer")
# With these no step is native, and with those a step is more than each row's next token.
_NOT_NATIVE = ("custom_generate", "output_attentions", "output_hidden_states", "use_mtp")
_NOT_PLAIN = (
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "token_healing"),
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "synced_gpus"),
)


class Call:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self._given = model, dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        self.prompt = self.first("inputs_embeds", "inputs", "input_ids")
        self.cache = self.first("cache", "past_key_values")

    def __getitem__(self, name: str) -> Any:
        """An argument, or else the setting in the passed configuration, or in the model's."""
        configs = self._given.get("generation_config"), self.model.generation_config
        values = (getattr(config, name, None) for config in configs)
        return self._given.get(name, next((x for x in values if x is not None), None))

    def first(self, *names: str) -> Any:
        return next((x for name in names if (x := self[name]) is not None and x is not False), None)

    def obstacle(self) -> str | None:
        """Why no step could be native."""
        from transformers import DynamicCache

        names = [name for name in _NOT_NATIVE if self[name]]
        names += [name for name in ("use_cache", "is_causal") if self[name] is False]
        if self["cache_implementation"] not in (None, "dynamic", "hybrid"):
            names.append("cache_implementation")
        if names:
            return f"generate has {names[0]}={self[names[0]]!r}"
        mask = self["attention_mask"]
        if getattr(mask, "ndim", 0) == 2 and padding_ends(mask, *mask.shape) is None:
            return "its attention_mask is not left padding"
        cache = DynamicCache(config=self.model.config) if self.cache is None else self.cache
        return None if is_known(cache) else "the plan cannot advance its kind of cache"

    def is_plain(self) -> bool:
        """Whether it is greedy or sampled decoding from whole texts, with no other inputs."""
        config, mask = self.model.generation_config, self["attention_mask"]
        names = (name for name, value in self._given.items() if value is not None)
        return (
            all(name in _UNDERSTOOD or hasattr(config, name) for name in names)
            and self.first(*_NOT_PLAIN) is None
            and self["num_beams"] in (None, 1)
            and (mask is None or mask.shape == getattr(self.prompt, "shape", ())[:2])
        )


def is_stock(method: Any, *, may_be_a_familys: bool = False) -> bool:
    """False if code from outside transformers' `generate` has replaced or wrapped it."""
    home = getattr(method, "__globals__", {}).get("__name__", "")
    if home.startswith("transformers.models.") and not may_be_a_familys:
        return False
    return home.startswith(("transformers.", "torch.")) and (
        not hasattr(method, "__wrapped__")
        or is_stock(method.__wrapped__, may_be_a_familys=may_be_a_familys)
    )
