"""`generate` and the cache behave as they do in the stock model."""

import copy

import pytest
import torch
import transformers

from tests.models.small_models import (
    DELTA_FAMILIES,
    assert_same,
    build,
    logits,
    native_calls,
    stock_and_patched,
    tokens,
)
from torch_cpuops.transformers import patch

# One of each way that transformers writes the layer.
LAYOUTS = ["qwen3_5", "qwen3_next", "olmo_hybrid", "qwen4_moe", "kimi_linear", "bailing_hybrid"]
GREEDY = {
    "max_new_tokens": 8,
    "do_sample": False,
    "output_logits": True,
    "return_dict_in_generate": True,
}


def assert_same_generation(stock, patched, prompt, **options):
    actual, expected = (model.generate(prompt, **GREEDY | options) for model in (patched, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("family", DELTA_FAMILIES)
def test_left_padded_batch(family):
    prompt = tokens(3, 9)
    mask = torch.arange(9) >= torch.tensor([[0], [4], [8]])
    assert_same_generation(*stock_and_patched(family), prompt * mask, attention_mask=mask.long())


@pytest.mark.parametrize("family", LAYOUTS)
def test_beam_search(family):
    assert_same_generation(*stock_and_patched(family), tokens(2, 5), num_beams=3)


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_static_cache(family):
    assert_same_generation(*stock_and_patched(family), tokens(2, 5), cache_implementation="static")


@pytest.mark.parametrize("family", DELTA_FAMILIES)
def test_pieces_continued_from_a_cache_equal_one_stock_call(family):
    stock, patched = stock_and_patched(family)
    prompt, cache = tokens(2, 17), transformers.DynamicCache(config=patched.config)
    pieces = [logits(patched, piece, cache=cache) for piece in prompt.split([1, 2, 1, 3, 9, 1], 1)]
    assert_same(torch.cat(pieces, 1), logits(stock, prompt))


def test_generate_continues_from_copies_of_a_stock_cache():
    stock, patched = stock_and_patched("qwen3_5")
    prompt, prefix = tokens(1, 12), transformers.DynamicCache(config=stock.config)
    logits(stock, prompt[:, :8], cache=prefix)
    expected = stock.generate(prompt, **GREEDY)
    for _ in range(2):
        assert_same(
            patched.generate(prompt, cache=copy.deepcopy(prefix), **GREEDY).logits, expected.logits
        )


@pytest.mark.parametrize("family", LAYOUTS)
def test_assisted_decoding_rolls_back_rejected_drafts(family, monkeypatch):
    stock, patched = stock_and_patched(family)
    assistant = build(family)
    with torch.no_grad():  # nearly the same model, so that some drafts hold and some do not
        for parameter in assistant.parameters():
            parameter.mul_(1 + 0.15 * torch.randn_like(parameter))
    patch(assistant)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)

    removed, crop = [], transformers.Cache.crop
    monkeypatch.setattr(
        transformers.Cache, "crop", lambda self, n: (removed.append(n), crop(self, n))
    )
    options = GREEDY | {"max_new_tokens": 12}
    actual = patched.generate(tokens(1, 6), assistant_model=assistant, **options)
    expected = stock.generate(tokens(1, 6), **options)
    assert min(removed) < 0
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_rollback_over_single_steps_and_a_whole_draft(family):
    stock, patched = stock_and_patched(family)
    prompt, cache = tokens(1, 8), transformers.DynamicCache(config=patched.config)
    logits(patched, prompt[:, :5], cache=cache)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    for draft_sizes in ([1, 1], [3]):  # the second calls the rule with no tokens at all
        for size in draft_sizes:
            logits(patched, tokens(1, size, seed=7), cache=cache)
        cache.crop(-sum(draft_sizes))
    assert_same(logits(patched, prompt[:, 5:], cache=cache), logits(stock, prompt)[:, 5:])


@pytest.mark.parametrize("family", DELTA_FAMILIES)
def test_decode_updates_the_cache_in_place_unless_it_records(family):
    _, model = stock_and_patched(family)
    cache = transformers.DynamicCache(config=model.config)
    logits(model, tokens(2, 5), cache=cache)
    with native_calls() as calls:
        logits(model, tokens(2, 1), cache=cache)
    assert (calls["gated_delta_rule_update"], calls["causal_conv1d_update"]) == (1, 1)
    assert calls["gated_delta_rule"] == 0

    cache.activate_past_recording(recurrent_states_to_keep=1)
    with native_calls() as calls:
        logits(model, tokens(2, 1), cache=cache)
    assert (calls["gated_delta_rule_update"], calls["causal_conv1d_update"]) == (0, 0)
    assert calls["gated_delta_rule"] == 1


def test_decode_with_gradients_enabled():
    stock, patched = stock_and_patched("qwen3_5")
    prompt, cache = tokens(1, 7), transformers.DynamicCache(config=patched.config)
    patched(prompt[:, :5], cache=cache)
    steps = [
        patched(prompt[:, 5:6], cache=cache).logits,
        logits(patched, prompt[:, 6:], cache=cache),
    ]
    assert_same(torch.cat(steps, 1), logits(stock, prompt)[:, 5:])
