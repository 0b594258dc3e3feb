"""A transformers release that the tests never saw keeps each fast path, or costs one warning."""

import sys
import warnings

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import torch_cpuops as cpuops
from tests.gguf.tiny_models import PROMPT, Recipe, TinyModel
from tests.models.small_models import DELTA_FAMILIES, build, native_calls, tokens
from torch_cpuops.transformers import describe_plan, releases

GREEDY = {"max_new_tokens": 3, "do_sample": False}


@pytest.fixture(autouse=True)
def warned(monkeypatch):
    """The messages of our warnings so far."""
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.999.0")
    releases.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if "torch-cpuops" in str(w.message)]


@pytest.mark.parametrize("family", DELTA_FAMILIES)
def test_states_are_still_updated_in_place(family, warned):
    stock, model = build(family), build(family)
    assert "transformers 5.999.0 is untested" in str(cpuops.patch(model))
    with native_calls() as calls:
        actual = model.generate(tokens(1, 5), **GREEDY)
    assert (calls["gated_delta_rule"], calls["gated_delta_rule_update"]) == (1, 2)
    assert torch.equal(actual, stock.generate(tokens(1, 5), **GREEDY))
    assert not warned()


def test_a_cache_that_reads_the_old_state_keeps_it(monkeypatch, warned):
    from transformers import Cache

    def averaging(cache, state, index, update=Cache.update_recurrent_state, **options):
        old = cache.get_recurrent_state(index)
        return update(cache, state if old is None else (state + old) / 2, index, **options)

    monkeypatch.setattr(Cache, "update_recurrent_state", averaging)
    for _ in range(2):
        cpuops.patch(model := build("qwen3_5"))
    with native_calls() as calls:
        model.generate(tokens(1, 5), **GREEDY)
    assert (calls["gated_delta_rule"], calls["gated_delta_rule_update"]) == (3, 0)
    (message,) = warned()
    assert "5.999.0" in message
    assert "copies its state at each decode step" in message


def test_a_delta_net_that_cannot_be_patched_warns(monkeypatch, warned):
    monkeypatch.setattr(qwen.Qwen3_5GatedDeltaNet, "forward", lambda self, x: x)
    cpuops.patch(build("qwen3_5", layer_types=["linear_attention"] * 2))
    (message,) = warned()
    assert "Qwen3_5GatedDeltaNet keeps its slow stock code" in message


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_a_gguf_model_keeps_its_kernels(tmp_path, architecture, warned):
    tiny = TinyModel(Recipe(architecture, value_heads=4, delta_head_size=32))
    model = cpuops.load_gguf(tiny.contents.write(tmp_path / "m.gguf"), activations="float")
    with native_calls() as calls, torch.no_grad():
        model(PROMPT)
    assert calls["packed_mlp"] == 2
    assert all(entry.replaced for entry in describe_plan(model).entries)
    assert torch.equal(model.generate(PROMPT, **GREEDY), tiny.dense().generate(PROMPT, **GREEDY))
    assert not warned()
