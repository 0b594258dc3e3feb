"""What a cache cannot hold gives an error or is forgotten, and never token 0 from then on."""

import math

import pytest
import torch
from transformers import DynamicCache, Qwen3Config

import torch_cpuops as cpuops
from tests.support import assert_same_bits
from tests.transformers.generation.models import (
    GREEDY,
    answer,
    assert_alike,
    fresh,
    planned,
    prompt,
)
from torch_cpuops.transformers import growing_cache

LOUD = 255  # a token that `prompt` is kept from drawing
overflows = pytest.raises(RuntimeError, match="float16 cache holds at most 65,504")


def quiet(length, seed=0):
    return prompt(length, seed=seed).clamp(max=LOUD - 1)


def then_loud(tokens):
    return torch.cat([tokens, torch.tensor([[LOUD, 7]])], dim=1)


def with_a_loud_token(name, loud=LOUD):
    """Only that token has a first feature in layer 0, whose norm makes it huge."""
    model = fresh(name)
    table = torch.randn(model.config.vocab_size, model.config.hidden_size)
    table[:, 0], table[loud, 0] = 0, 1e3
    model.model.embed_tokens = torch.nn.Embedding.from_pretrained(table)
    first = model.model.layers[0]
    first.input_layernorm.weight.data[0] = 6e4
    if hasattr(first, "self_attn"):
        keys = torch.nn.Linear(table.shape[1], first.self_attn.k_proj.out_features)
        keys.weight.data[:, 0] = 1
        first.self_attn.k_proj = cpuops.PackedLinear.from_linear(keys, "Q8_0")
    return model


@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
@pytest.mark.parametrize("is_planned", [True, False], ids=["plan", "modules"])
def test_a_key_or_a_value_past_float16(projection, is_planned):
    model = fresh("qwen2")
    layer = model.model.layers[1]
    getattr(layer.self_attn, projection).bias.data[3] = 1e6
    if not is_planned:
        layer.register_forward_hook(lambda *_: None)
    cache = growing_cache(model.config, torch.float16)
    with overflows:
        answer(model, prompt(5), cache=cache)
    with pytest.raises(RuntimeError, match="earlier step failed"):
        answer(model, prompt(9), cache=cache)
    wide = answer(model, prompt(5), cache=growing_cache(model.config, torch.bfloat16))
    assert wide[1].isfinite().all()


def test_the_largest_key_that_fits():
    layer = growing_cache(Qwen3Config(num_hidden_layers=1), torch.float16).layers[0]
    fits = torch.full((1, 2, 3, 4), -65519.0)
    assert_same_bits(layer.update(fits, fits)[0], torch.full_like(fits, -65504))
    with overflows:
        layer.update(fits, fits - 1)
    layer.reset()
    assert layer.update(fits, fits)[0].shape == fits.shape


def test_a_wider_cache_under_float16_layers():
    layer = growing_cache(Qwen3Config(num_hidden_layers=1), torch.float32).layers[0]
    large = torch.full((1, 2, 3, 4), 1e5)
    layer.update(large, large)
    with overflows:
        layer.update(*torch.ones(2, 1, 2, 1, 4, dtype=torch.float16))


@pytest.mark.parametrize("name", ["qwen2", "qwen35"])  # whose first layer is a delta net
def test_a_float16_model_empties_the_callers_cache(name):
    model = with_a_loud_token(name).half()
    cache = DynamicCache(config=model.config)
    tokens, _ = answer(model, quiet(5), 1, cache=cache)
    with overflows:
        answer(model, then_loud(tokens), cache=cache)
    assert_same_bits(answer(model, quiet(9), cache=cache), answer(model, quiet(9)))


def test_padding_may_be_anything():
    model, tokens = with_a_loud_token("qwen2"), quiet(5)
    padded, mask = then_loud(tokens).roll(2, 1), (torch.arange(7) >= 2).long()[None]
    found, expected = (
        answer(model, ids, cache=growing_cache(model.config, torch.float16), **options)[1]
        for ids, options in ((padded, {"attention_mask": mask}), (tokens, {}))
    )
    assert_same_bits(found, expected)


@pytest.mark.parametrize("name", ["qwen2", "qwen35"])
def test_a_failed_turn_leaves_the_prefixes_sound(name):
    model, options = with_a_loud_token(name).half(), GREEDY | {"max_new_tokens": 2}
    prefixes = cpuops.PrefixCache(model)
    first = prefixes.generate(quiet(40), **options)
    with overflows:
        prefixes.generate(then_loud(first), **options)
    following = torch.cat([first, quiet(5, seed=1)], dim=1)
    assert_same_bits(answer(prefixes, following), answer(model, following))
    assert prefixes.reused == 41


def test_only_the_prompts_own_tokens_can_overflow():
    model, tokens = with_a_loud_token("qwen2", loud=0), quiet(5)
    prefixes = cpuops.PrefixCache(model, dtype=torch.float16)
    expected = answer(model, tokens, cache=growing_cache(model.config, torch.float16))
    assert_same_bits(answer(prefixes, tokens), expected)


@pytest.mark.parametrize("value", [3e38, math.nan])
def test_a_delta_net_forgets_any_state(value):
    model = fresh("qwen35")
    for layer in model.model.layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn.A_log.data.fill_(80)  # so that every token resets the state
    cache = growing_cache(model.config)
    tokens, _ = answer(model, prompt(5), 1, cache=cache)
    for layer in cache.layers:
        if not hasattr(layer, "rooms"):
            layer.recurrent_states[0].fill_(value)
    with planned() as counts:
        found = answer(model, tokens, cache=cache)
    assert counts.calls == 4
    with cpuops.disabled():
        assert_alike(found, answer(model, tokens))
