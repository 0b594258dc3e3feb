"""Code that a library replaces, after the plan was built, is what `generate` computes."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import masking_utils
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.smollm3 import modeling_smollm3 as smollm3

from torch_cpuops.graph import reading
from torch_cpuops.transformers import describe_plan

from .families import family_pair
from .models import answer, assert_alike, planned, prompt


def doubled(stock):
    def replaced(*args, **kwargs):
        out = stock(*args, **kwargs)
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    return replaced


def in_pairs(_):
    return lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def for_one_token(stock):
    return lambda self, x: stock(self, x) * (2 if x.size(1) == 1 else 1)


def on_long_prompts(stock):
    return lambda self, x: stock(self, x) * (2 if x.size(0) * x.shape[1] > 8 else 1)


def on_the_last_keys(stock):
    return lambda q, k, v, **options: stock(q, k[:, :, -9:], v[:, :, -9:], **options)


def for_three_calls(stock):
    def replaced(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return stock(self, x) * (2 if self.calls < 4 else 1)

    return replaced


def by_the_length(stock):
    return lambda self, x, position_ids: stock(self, x, position_ids * 9 / position_ids.max() * 3)


def from_the_first(stock):
    return lambda self, x, position_ids: stock(self, x, position_ids - position_ids[:, :1])


def by_the_call(stock):
    return lambda self, x, position_ids: stock(self, x, position_ids / max(1, x.size(1) / 4))


def in_one_layer(stock):
    return lambda self, *a, **k: (doubled(stock) if self.layer_idx else stock)(self, *a, **k)


def sharper_in_one_layer(stock):
    return lambda module, query, *a, **k: stock(module, query * (1 + module.layer_idx), *a, **k)


def near_only(_):
    return lambda batch, head, query, key: (key <= query) & ((key < 6) | (key > 7))


def with_doubled_values(stock):
    return lambda self, keys, values, *a, **k: stock(self, keys, 2 * values, *a, **k)


# The family, what is replaced and how, and the layers that stay native.
REPLACEMENTS = {
    "another rotation": ("llama", llama, "rotate_half", in_pairs, 2),
    "no rotation": ("llama", llama, "apply_rotary_pos_emb", lambda _: lambda q, k, *a: (q, k), 2),
    "norm": ("llama", llama.LlamaRMSNorm, "forward", doubled, 2),
    "attention": ("llama", llama.LlamaAttention, "forward", in_one_layer, 2),
    "activation": ("llama", F, "silu", lambda _: torch.sin, 0),
    "a branch on the shape": ("llama", llama.LlamaMLP, "forward", for_one_token, 0),
    "a branch on the length": ("llama", llama.LlamaMLP, "forward", on_long_prompts, 0),
    "a counter": ("smollm3", smollm3.SmolLM3MLP, "forward", for_three_calls, 0),
    "angles": ("llama", llama.LlamaRotaryEmbedding, "forward", by_the_length, 2),
    "relative angles": ("llama", llama.LlamaRotaryEmbedding, "forward", from_the_first, 2),
    "a prompt's angles": ("llama", llama.LlamaRotaryEmbedding, "forward", by_the_call, 2),
    "a few keys": ("llama", F, "scaled_dot_product_attention", on_the_last_keys, 0),
    "torch's attention": ("llama", F, "scaled_dot_product_attention", doubled, 0),
    "repeated heads": ("gemma2", gemma2, "repeat_kv", doubled, 0),
    "eager attention": ("gemma2", gemma2, "eager_attention_forward", sharper_in_one_layer, 0),
    "mask": ("gemma2", masking_utils, "causal_mask_function", near_only, 0),
    "cache": ("llama", transformers.DynamicCache, "update", with_doubled_values, 0),
    "delta rule": ("qwen3_5", qwen3_5, "torch_recurrent_gated_delta_rule", doubled, 1),
}


def assert_follows(name, change, native_layers):
    model, stock = map(copy.deepcopy, family_pair(name))
    before = answer(model, prompt(9))
    change()
    with planned() as counts:
        found = answer(model, prompt(9))
    assert counts.layers == 4 * native_layers
    assert_alike(found, answer(stock, prompt(9)))
    assert not torch.allclose(found[1], before[1], atol=1e-3)


@pytest.mark.parametrize("case", REPLACEMENTS)
def test_a_replaced_function(case, monkeypatch):
    name, holder, attribute, replace, native_layers = REPLACEMENTS[case]
    replaced = replace(getattr(holder, attribute))
    assert_follows(name, lambda: monkeypatch.setattr(holder, attribute, replaced), native_layers)


def test_sdpa_registered_anew(monkeypatch):
    replaced = doubled(sdpa_attention.sdpa_attention_forward)
    interface = transformers.AttentionInterface()
    monkeypatch.setattr(llama, "ALL_ATTENTION_FUNCTIONS", interface)
    assert_follows("llama", lambda: interface.update(sdpa=replaced), 0)
    monkeypatch.undo()
    try:
        assert_follows("llama", lambda: ALL_ATTENTION_FUNCTIONS.update(sdpa=replaced), 0)
        assert "its attention function" in describe_plan(family_pair("llama")[0]).left[0].detail
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def test_a_replacement_with_a_switch_of_its_own(monkeypatch):
    stock, factor = llama.LlamaMLP.forward, [1.0]
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: factor[0] * stock(self, x))
    assert_follows("llama", lambda: factor.insert(0, 3.0), 2)


def test_a_new_attribute_of_a_class(monkeypatch):
    scaling = property(lambda _: 1.0)
    change = partial(monkeypatch.setattr, llama.LlamaAttention, "scaling", scaling, raising=False)
    assert_follows("llama", change, 2)


def test_a_replacement_that_logs_sees_every_step(monkeypatch):
    stock, seen = llama.LlamaMLP.forward, []
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda m, x: seen.append(x) or stock(m, x))
    model = family_pair("llama")[0]
    assert {entry.detail for entry in describe_plan(model).left} == {
        "it keeps a tensor beyond the call"
    }
    answer(model, prompt(9))
    assert [x.size(1) for x in seen[-8:]] == [9, 9, *[1] * 6]


def test_only_a_changed_model_is_recorded_again(monkeypatch):
    (model, stock), recorded, record = (
        map(copy.deepcopy, family_pair("granite")),
        [],
        reading._record,
    )
    monkeypatch.setattr(reading, "_record", lambda *args: recorded.append(1) or record(*args))
    for change, count in [
        (lambda m: None, 1),
        (lambda m: m.model.norm.weight.data.mul_(2), 1),
        (lambda m: setattr(m.model.norm, "weight", torch.nn.Parameter(-m.model.norm.weight)), 1),
        (lambda m: setattr(m.config, "logits_scaling", 2.0), 2),
        (lambda m: setattr(m.model.layers[1], "residual_multiplier", 1.0), 3),
        (lambda m: setattr(m.model.layers[1], "residual_multiplier", np.float64(0.5)), 4),
        (lambda m: setattr(m.model.layers[1], "residual_multiplier", np.float64(0.7)), 5),
    ]:
        change(model), change(stock)
        assert_alike(answer(model, prompt(9)), answer(stock, prompt(9)))
        assert len(recorded) == count
