"""What `generate` does around the plan's steps: settings, loans, memory and Ctrl-C."""

import copy
import itertools
import sys

import pytest
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

import torch_cpuops as cpuops
from tests.support import assert_same_bits
from torch_cpuops.transformers import describe_plan, growing_cache
from torch_cpuops.transformers.generation.caches import lend
from torch_cpuops.transformers.generation.decoding import decode

from .models import GREEDY, answer, assert_alike, fresh, pair, planned, prompt


def test_a_shallow_copy_that_has_no_name_generates_as_itself():
    def with_another_head(model):
        twin = copy.copy(model)
        twin._modules = {**twin._modules, "lm_head": head}
        return twin

    model, dense = pair("qwen2")
    head, options = torch.nn.Linear(256, model.config.vocab_size), GREEDY | {"max_new_tokens": 4}
    before = model.generate(prompt(7), **options)
    with planned() as counts:
        found = with_another_head(model).generate(prompt(7), **options)
    assert counts.calls >= 4
    assert torch.equal(found, with_another_head(dense).generate(prompt(7), **options))
    assert not torch.equal(found, before)
    assert torch.equal(model.generate(prompt(7), **options), before)


def test_attention_that_is_not_causal():
    model, dense = pair("qwen2")
    expected = answer(dense, prompt(7), is_causal=False)
    assert not torch.allclose(expected[1], answer(dense, prompt(7))[1], atol=1e-3)
    for generator in (model, prefixes := cpuops.PrefixCache(model)):
        assert_alike(answer(generator, prompt(7), is_causal=False), expected)
    assert prefixes.nbytes == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [("cache_implementation", "static"), ("use_cache", False), ("output_hidden_states", True)],
)
def test_the_report_names_a_setting_under_which_no_step_is_native(name, value):
    model, reason = fresh("qwen2"), f"generate has {name}={value!r}"
    assert [entry.detail for entry in describe_plan(model, **{name: value}).left] == [reason]
    setattr(model.generation_config, name, value)
    assert [entry.detail for entry in describe_plan(model).left] == [reason]
    with planned() as counts:
        answer(model, prompt(5))
    assert counts.calls == 0


def test_an_unknown_kind_of_cache_layer_generates_as_stock():
    class Other(DynamicLayer):
        pass

    def sample(model):
        cache = DynamicCache(config=model.config)
        cache.layers[1] = Other()
        assert "kind of cache" in describe_plan(pair("qwen2")[0], cache=cache).left[0].detail
        torch.manual_seed(0)
        return answer(model, prompt(5), 8, cache=cache, do_sample=True, top_k=20, temperature=9.0)

    assert_alike(*map(sample, pair("qwen2")))


def held_bytes(cache):
    layers = [getattr(layer, "rooms", (layer.keys, layer.values)) for layer in cache.layers]
    return sum(x.untyped_storage().nbytes() for both in layers for x in both)


@pytest.mark.parametrize(("batch", "options"), [(1, {"num_beams": 4}), (64, {})], ids=str)
def test_a_cache_never_takes_more_than_the_stock_one_ends_with(batch, options):
    def sizes(model):
        cache, seen = DynamicCache(config=model.config), []
        watch = [lambda _, scores: seen.append(held_bytes(cache)) or scores]
        answer(model, prompt(6, batch), 9, cache=cache, logits_processor=watch, **options)
        return max(seen), held_bytes(cache)

    ours, stock = map(sizes, pair("qwen2"))
    assert ours == stock


def test_a_callers_cache_is_not_held_twice():
    (model, _), seen = pair("qwen2"), []
    cache = model.generate(prompt(9), max_new_tokens=1, return_dict_in_generate=True).cache
    layer = cache.layers[0]
    watch = [lambda _, scores: seen.append((layer.keys, cache.layers[0].keys.data_ptr())) or scores]
    answer(model, prompt(12), 2, cache=cache, logits_processor=watch)
    assert cache.layers[0] is layer
    assert seen == [(None, layer.keys.data_ptr())] * 2


class Interrupt:
    """Presses Ctrl-C before the `at`-th line that runs in `function` or in what that calls."""

    def __init__(self, function, at=None):
        self.code, self.at, self.lines, self.depth = function.__code__, at, 0, 0

    def __call__(self, frame, event, _):
        self.depth += (frame.f_code is self.code) * {"call": 1, "return": -1}.get(event, 0)
        name = frame.f_globals.get("__name__", "")
        if not (self.depth and name.startswith(("torch_cpuops.", "transformers.cache_utils"))):
            return None
        self.lines += event == "line"
        if self.lines == self.at:
            raise KeyboardInterrupt
        return self

    def run(self, action):
        sys.settrace(self)
        try:
            action()
        finally:
            sys.settrace(None)
        return self.lines


@pytest.mark.parametrize("name", ["qwen2", "qwen35"])
@pytest.mark.parametrize("has_ordinary_layer", [False, True])
def test_ctrl_c_anywhere_in_a_step_leaves_no_half_advanced_cache(name, has_ordinary_layer):
    model, inputs = fresh(name), prompt(9)
    if has_ordinary_layer:
        model.model.layers[0].register_forward_hook(lambda *_: None)
    expected = answer(model, inputs, 1)

    def started(make):
        answer(model, inputs[:, :6], 1, cache=(cache := make(config=model.config)))
        return cache, lambda: answer(model, inputs, 1, cache=cache)

    makers = DynamicCache, growing_cache
    lines = {make: Interrupt(decode).run(started(make)[1]) for make in (*makers, *makers)}
    for point, make in zip(range(1, 10), itertools.cycle(makers)):
        cache, go_on = started(make)
        with pytest.raises(KeyboardInterrupt):
            Interrupt(decode, lines[make] * point // 9).run(go_on)
        if any(getattr(layer, "is_void", False) for layer in cache.layers):
            with pytest.raises(RuntimeError, match="earlier step failed"):
                go_on()
            cache.reset()
        assert_alike(go_on(), expected)


def test_ctrl_c_while_a_cache_is_lent_leaves_it_empty():
    model, inputs = pair("qwen35")[0], prompt(6)

    def interrupted(cache, at):
        answer(model, inputs[:, :3], 1, cache=cache)
        return Interrupt(lend, at).run(lambda: answer(model, inputs, 1, cache=cache))

    for at in range(1, interrupted(DynamicCache(config=model.config), -1) + 1):
        with pytest.raises(KeyboardInterrupt):
            interrupted(cache := DynamicCache(config=model.config), at)
        assert cache.get_seq_length() == 0 and not cache.layers[0].has_previous_state[0]


def test_an_error_in_an_ordinary_layer_empties_the_callers_cache():
    def fail(*_):
        raise ValueError("a hook's own")

    model, cache = fresh("qwen35"), DynamicCache(config=pair("qwen35")[0].config)
    answer(model, prompt(6), 1, cache=cache)
    with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(ValueError):
        answer(model, prompt(9), cache=cache)
    assert_same_bits(answer(model, prompt(9), cache=cache), answer(model, prompt(9)))


def test_ctrl_c_while_the_whole_model_runs_its_own_code():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, cache = fresh("qwen35"), DynamicCache(config=pair("qwen35")[0].config)
    answer(model, prompt(6), 1, cache=cache)
    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, cpuops.disabled(), pytest.raises(KeyboardInterrupt):
        answer(model, prompt(9), cache=cache)
    assert_same_bits(answer(model, prompt(9), cache=cache), answer(model, prompt(9)))
