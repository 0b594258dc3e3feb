"""A causal LM's forward pass, which takes the calls that are like the recorded ones natively."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...graph import NotEquivalent
from ...runtime import Chunk, NativePlan, Rectangle, padding_ends

_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class _Output(dict[str, Any]):
    """What `generate` needs of a `ModelOutput`, which takes longer to make than a small layer."""

    __getattr__ = dict.get


class Plan(NativePlan):
    def __init__(self, model: Any) -> None:
        from .seams import Seams

        configs = model.config, model.config.get_text_config(decoder=True)
        if any(getattr(config, name, None) for config in configs for name in _OUTPUTS):
            raise NotEquivalent("its configuration asks for the layers' outputs")
        super().__init__(model, lambda: Seams(model.dtype))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As calling the model, which it does with arguments that the plan does not take."""
        self.keep_up()
        if args or (call := _rectangle(**kwargs)) is None:
            return self.model(*args, **kwargs)
        tokens: Any = kwargs.get("input_ids")
        positions: Any = kwargs.get("position_ids")
        has_sets = positions is not None and positions.dim() == 3  # as in a model for images
        if has_sets and bool((positions == positions[0]).all()):
            positions = positions[0]
        fits = tokens is not None and (positions is None or positions.shape[1:] == tokens.shape[1:])
        if fits and (logits := self.logits(tokens, positions, call)) is not None:
            return _Output(logits=logits, cache=kwargs["cache"])
        return self.with_native_layers(call)(**kwargs)

    def step(self, chunks: Sequence[Chunk]) -> Tensor:
        self.keep_up()
        logits = self.ragged_logits(chunks)
        return one_by_one(self, chunks) if logits is None else logits


def one_by_one(model: Any, chunks: Sequence[Chunk]) -> Tensor:
    rows = []
    for tokens, cache, kept in chunks:
        options = {"cache": cache, "use_cache": True, "logits_to_keep": max(kept, 1)}
        logits = model(input_ids=torch.tensor([tokens]), **options).logits[0]
        rows.append(logits[len(logits) - kept :])
    return torch.cat(rows)


def _rectangle(
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    logits_to_keep: Any = 0,
    use_cache: bool | None = None,
    return_dict: bool | None = None,
    **others: Any,
) -> Rectangle | None:
    """None for a call that is not like the recorded ones."""
    given = input_ids if inputs_embeds is None else inputs_embeds
    if (
        given is None
        or (input_ids is not None and (input_ids is not given or input_ids.dim() != 2))
        or not (given.numel() and given.is_cpu and type(logits_to_keep) is int)
        or return_dict is False
        or torch.is_grad_enabled()
        or not hasattr(cache, "layers")
        or not all(_is_unset(name, value) for name, value in others.items())
    ):
        return None
    batch, tokens = given.shape[:2]
    past = int(cache.get_seq_length())
    starts = None if attention_mask is None else padding_ends(attention_mask, batch, past + tokens)
    if attention_mask is not None and starts is None:
        return None
    kept = min(logits_to_keep or tokens, tokens)
    return Rectangle(cache.layers, batch, tokens, past, starts, kept)


def _is_unset(name: str, value: Any) -> bool:
    if name == "mm_token_type_ids" and is_only_text(value):
        return True
    return (
        value is None
        or (value is False and name in _OUTPUTS)
        or (type(value) is dict and not value)
    )


def is_only_text(token_types: Any) -> bool:
    """A processor gives them even then."""
    return isinstance(token_types, Tensor) and not token_types.any()
