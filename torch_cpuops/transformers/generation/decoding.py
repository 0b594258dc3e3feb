"""Greedy and sampled decoding, as `generate`'s `custom_generate`. This imports transformers."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as t
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ...runtime import Sampling, argmax
from .call import is_stock
from .texts import Texts

_FILTERS = {
    t.TemperatureLogitsWarper: "temperature",
    t.TopKLogitsWarper: "top_k",
    t.TopPLogitsWarper: "top_p",
    t.MinPLogitsWarper: "min_p",
}


class _Filters(Sampling):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.filtered(scores)


def with_our_sampler(processors: Any) -> Any:
    """Puts `Sampling` in the place of top-k and the filters around it, which sort every token."""
    kinds = [type(each) for each in processors]
    if t.TopKLogitsWarper not in kinds:
        return processors
    at = end = kinds.index(t.TopKLogitsWarper)
    start = at - (kinds[at - 1 : at] == [t.TemperatureLogitsWarper])
    for kind in list(_FILTERS)[1:]:
        end += kinds[end : end + 1] == [kind]
    least, filters = processors[at].min_tokens_to_keep, processors[at:end]
    if all((x.filter_value, x.min_tokens_to_keep) == (-torch.inf, least) for x in filters):
        found = {_FILTERS[type(x)]: getattr(x, _FILTERS[type(x)]) for x in processors[start:end]}
        processors[start:end] = [_Filters(**{"temperature": 1, "min_tokens": least} | found)]
    return processors


def decode(
    streamer: Any,
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **kwargs: Any,
) -> Any:
    config, prepare = generation_config, model.prepare_inputs_for_generation
    is_first, prepares_itself = not config.is_assistant, not is_stock(prepare)
    embeds, positions = kwargs.get("inputs_embeds"), kwargs.get("position_ids")
    length = (embeds if embeds is not None and is_first else input_ids).size(1)
    new = length - (0 if kwargs.get("cache") is None else int(kwargs["cache"].get_seq_length()))
    if follows := new > 0 and not prepares_itself and _counts_to(length, positions):
        del kwargs["position_ids"]  # They follow from the cache, with no upkeep.
    inputs = prepare(input_ids, next_sequence_length=new, is_first_iteration=is_first, **kwargs)

    scores, logits = (
        () if config.return_dict_in_generate and is_wanted else None
        for is_wanted in (config.output_scores, config.output_logits)
    )
    choose = _chooser(logits_processor, scores is not None) if config.do_sample else argmax
    pad = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    texts = Texts(input_ids, stopping_criteria, pad)
    while True:
        out = model.forward(**inputs, return_dict=True)
        raw = _last_logits(out.logits)
        own = logits_processor(texts.joined(), raw) if logits_processor else raw
        scores, logits = _appended(scores, own), _appended(logits, raw)
        latest = texts.append(choose(own), scores)
        if streamer is not None:
            streamer.put(latest[:, 0].clone())  # which it may write to
        kwargs["cache"] = out.get("cache", kwargs.get("cache"))
        if texts.have_ended:
            break
        if follows and kwargs["cache"].get_seq_length() != length:  # Its first layer is unused.
            kwargs["position_ids"] = positions
        follows = False
        if (mask := kwargs.get("attention_mask")) is not None:
            kwargs["attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1)
        if (positions := kwargs.get("position_ids")) is not None:
            kwargs["position_ids"] = torch.cat([positions, positions[..., -1:] + 1], dim=-1)
        if prepares_itself or positions is not None:
            inputs = prepare(texts.joined(), next_sequence_length=1, **kwargs)
        else:
            names = "cache", "attention_mask", "use_cache", "logits_to_keep"
            inputs = {name: kwargs[name] for name in names if name in kwargs}
            inputs["input_ids"] = latest
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return texts.joined()
    sequences: Any = texts.joined()
    return GenerateDecoderOnlyOutput(sequences, scores, logits, cache=kwargs["cache"])


def _last_logits(logits: Tensor) -> Tensor:
    last, is_all = logits[:, -1], logits.size(1) == 1  # A view would keep all the others.
    return last if is_all and last.dtype is torch.float32 else last.to(torch.float32, copy=True)


def _chooser(processors: Any, shows_scores: bool) -> Callable[[Tensor], Tensor]:
    """Takes the filters off the list if it can draw from their few tokens directly."""
    ours = [each for each in processors if type(each) is _Filters]
    if not ours:
        return lambda scores: scores.softmax(1).multinomial(1)[:, 0]
    if ours[-1] is processors[-1] and not shows_scores:
        return processors.pop().draw
    return Sampling(temperature=1, top_k=ours[-1].top_k).draw


def _counts_to(length: int, positions: Tensor | None) -> bool:
    if positions is None or positions.size(-1) != length:
        return False
    return bool((positions == torch.arange(length)).all())


def _appended(kept: Any, last: Tensor) -> Any:
    return None if kept is None else (*kept, last)
