"""What `fuse` puts on which module."""

import pytest
import torch
from torch import nn

import torch_cpuops as cpuops
from tests.models.small_models import assert_same, build, logits, native_calls, tokens
from torch_cpuops.transformers import fuse


def test_generate_is_planned_on_each_decoder_inside():
    families = "llama", "gpt2", "kimi_linear", "t5", "qwen3"
    models = nn.ModuleDict({family: build(family) for family in families})
    classes = [type(module) for module in models.modules() if "MLP" in type(module).__name__]
    cpuops.quantize(models, skip=["qwen3.*"], activations="float")
    planned = [name for name, model in models.items() if "generate" in vars(model)]
    assert planned == ["llama", "gpt2", "kimi_linear", "qwen3"]
    assert classes == [type(m) for m in models.modules() if "MLP" in type(m).__name__]
    for name in planned:
        model, prompt = models[name], tokens(1, 4)
        expected = type(model).generate(model, prompt, max_new_tokens=3, do_sample=False)
        assert torch.equal(model.generate(prompt, max_new_tokens=3, do_sample=False), expected)
    cpuops.unpatch(models)
    assert not any({"generate", "forward"} & vars(module).keys() for module in models.modules())


def test_somebody_elses_generate_stays():
    model = build("llama")
    model.generate = print
    cpuops.quantize(model)
    assert model.generate is print


@pytest.mark.parametrize(("cached", "new", "calls"), [(0, 5, 2), (4, 1, 2), (3, 2, 0)])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_causal_attention_takes_the_kernel_where_it_has_no_mask(cached, new, calls, cache):
    from transformers import DynamicCache, StaticCache

    stock, model, prompt = build("llama"), build("llama"), tokens(2, 5)
    fuse(model)
    if cache == "static":  # Its unused keys lie beyond the prompt.
        cache, calls = StaticCache(model.config, max_cache_len=9), 0
    else:
        cache = DynamicCache(config=model.config)
    if cached:
        logits(model, prompt[:, :cached], cache=cache)
    with native_calls() as called:
        found = logits(model, prompt[:, cached:], cache=cache)
    assert called["decode_attention"] == calls
    assert_same(found, logits(stock, prompt)[:, -new:])
