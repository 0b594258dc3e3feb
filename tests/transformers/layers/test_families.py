"""Every family: the patched model gives the stock model's numbers, and the kernels really run."""

import pytest
import torch
import transformers

from tests.models.small_models import (
    DELTA_FAMILIES,
    FAMILIES,
    assert_same,
    build,
    logits,
    native_calls,
    stock_and_patched,
    tokens,
)
from torch_cpuops.transformers import patch

DELTA_OPS = {"gated_delta_rule", "causal_conv1d", "rms_norm"}
EXPECTED_OPS = {
    **dict.fromkeys(DELTA_FAMILIES, DELTA_OPS | {"silu_and_mul"}),
    "glm5_next": DELTA_OPS,  # its MLPs clamp
    **{name: {"silu_and_mul", "rms_norm"} for name in ("llama", "qwen3", "phi3", "mixtral")},
    "gpt_oss": {"rms_norm"},
    "gemma3": {"gelu_and_mul", "rms_norm"},
    "t5": {"gelu_and_mul", "rms_norm"},
    "gpt2": {"gelu"},
    **{name: {"situ_glu", "rms_norm"} for name in ("inkling2", "inkling2_loop")},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_text_match_stock(family):
    stock, patched = stock_and_patched(family)
    prompt = tokens(2, 70)  # longer than one chunk of the stock delta rule
    with native_calls() as calls:
        actual = logits(patched, prompt)
    assert set(calls) == EXPECTED_OPS[family]
    assert_same(actual, logits(stock, prompt))

    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    actual, expected = (model.generate(prompt[:, :7], **options) for model in (patched, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["qwen3_5", "olmo_hybrid", "llama", "gemma3", "t5", "gpt2"])
def test_half_precision_is_as_accurate_as_stock(family, dtype):
    stock, patched = build(family).to(dtype), build(family).to(dtype)
    patch(patched)
    prompt = tokens(4, 24)
    exact = logits(build(family).to(dtype).float(), prompt)
    actual, expected = logits(patched, prompt), logits(stock, prompt)
    assert actual.dtype == expected.dtype
    assert (actual - exact).norm() <= 1.25 * (expected - exact).norm()


@pytest.mark.parametrize("family", ["kimi_linear", "bailing_hybrid", "glm5_next"])
def test_kda_layer_with_a_float32_convolution_in_a_bfloat16_model(family):
    """`from_pretrained` keeps these convolutions in float32."""
    outputs = []
    for patched in (False, True):
        model = build(family).bfloat16()
        layer = next(module for module in model.modules() if hasattr(module, "forget_gate"))
        layer.conv1d.float()
        if patched:
            patch(model)
        cache = transformers.DynamicCache(config=model.config)
        x = torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
        with torch.no_grad():
            outputs.append(torch.cat([layer(part, cache) for part in x.split([5, 1, 3], 1)], 1))
    assert outputs[1].dtype == torch.bfloat16
    assert (outputs[1] - outputs[0]).norm() < 0.02 * outputs[0].norm()


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear", "llama", "t5"])
def test_autocast_keeps_dtypes_and_values(family):
    stock, patched = stock_and_patched(family)
    prompt = tokens(2, 12)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        actual, expected = logits(patched, prompt), logits(stock, prompt)
        assert patched.generate(prompt, max_new_tokens=3, do_sample=False).size(0) == 2
    assert actual.dtype == expected.dtype
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_clip_runs_quick_gelu():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=4)
    torch.manual_seed(0)
    model, images = transformers.CLIPVisionModel(config).eval(), torch.randn(2, 3, 16, 16)
    expected = model(images).last_hidden_state
    assert {entry.detail for entry in patch(model).replaced} == {"gelu(approximate='quick')"}
    with native_calls() as calls:
        assert_same(model(images).last_hidden_state, expected)
    assert calls == {"gelu": 2}


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
@pytest.mark.parametrize("family", ["mixtral", "inkling2"])
def test_experts_under_each_implementation(family, implementation):
    stock, patched = build(family), build(family)
    patched.set_experts_implementation(implementation)
    report = patch(patched)
    with native_calls() as calls:
        actual = logits(patched, tokens(2, 9))
    assert_same(actual, logits(stock, tokens(2, 9)))
    gated_natively = bool(calls["silu_and_mul"] or calls["situ_glu"])
    assert gated_natively == ((family, implementation) != ("mixtral", "eager"))
    assert gated_natively == any("Experts" in entry.module_type for entry in report.replaced)


def test_clamping_layers_of_bailing_hybrid_are_left():
    limits = {"expert_swiglu_limit_list": [0, 0.5], "share_expert_swiglu_limit_list": [0, 0.5]}
    stock, patched = build("bailing_hybrid", **limits), build("bailing_hybrid", **limits)
    left = {entry.name for entry in patch(patched).left}
    assert left == {"model.layers.1.mlp.experts", "model.layers.1.mlp.shared_experts"}
    assert_same(logits(patched, tokens(2, 9)), logits(stock, tokens(2, 9)))
