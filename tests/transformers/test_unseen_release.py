"""A transformers release that the tests never saw keeps each fast path, or costs one warning."""

import itertools
import sys
import warnings
from types import FunctionType

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import torch_cpuops as cpuops
from tests.gguf.tiny_models import PROMPT, Recipe, TinyModel
from tests.models.small_models import DELTA_FAMILIES, build, native_calls, tokens
from torch_cpuops.runtime import Sampling
from torch_cpuops.transformers import engine_on, releases

GREEDY = {"max_new_tokens": 3, "do_sample": False}


@pytest.fixture(autouse=True)
def warned(monkeypatch):
    """The messages of our warnings so far."""
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.999.0")
    releases.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if "torch-cpuops" in str(w.message)]


def load(tmp_path, architecture="qwen35"):
    tiny = TinyModel(Recipe(architecture, value_heads=4, delta_head_size=32))
    return cpuops.load_gguf(
        tiny.contents.write(tmp_path / "m.gguf"), activations="float"
    ), tiny.dense()


def command_line_tokens(model):
    stream = engine_on(cpuops.PrefixCache(model, 0)).stream(PROMPT[0].tolist(), Sampling())
    return list(itertools.islice(stream, 3))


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
def test_a_gguf_model_is_still_fused(tmp_path, architecture, warned):
    model, dense = load(tmp_path, architecture)
    with native_calls() as calls:
        actual = model.generate(PROMPT, **GREEDY)
        with torch.no_grad():
            model(PROMPT[:, :1], cache=model(PROMPT).cache)
    assert calls["decoder"] == 3
    assert calls["packed_project"] == (3 if architecture == "qwen35" else 4)
    assert calls["delta_net_step"] == (architecture == "qwen35")
    assert torch.equal(actual, dense.generate(PROMPT, **GREEDY))
    assert not warned()


@pytest.mark.parametrize(
    ("changed", "cost"),
    [(qwen.Qwen3_5Attention, "are not fused"), (qwen.Qwen3_5DecoderLayer, "slower Python")],
)
def test_a_layer_that_has_changed_runs_its_own_code(tmp_path, monkeypatch, warned, changed, cost):
    def shifted(self, *args, forward=changed.forward, **kwargs):
        out = forward(self, *args, **kwargs)
        return (out[0] + 1, *out[1:]) if isinstance(out, tuple) else out + 1

    # As the release's own code, which has transformers' globals.
    own = FunctionType(shifted.__code__, vars(qwen))
    own.__kwdefaults__ = shifted.__kwdefaults__
    monkeypatch.setattr(changed, "forward", own)
    model, dense = load(tmp_path)
    assert command_line_tokens(model) == dense.generate(PROMPT, **GREEDY)[0, -3:].tolist()
    (message,) = warned()
    assert cost in message
