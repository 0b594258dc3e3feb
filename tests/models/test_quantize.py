"""`cpuops.quantize`, against dense models that hold the same rounded weights."""

import copy

import gguf
import pytest
import torch
import transformers
from torch import nn

import torch_cpuops as cpuops
from tests.models.small_models import native_calls
from torch_cpuops import PackedEmbedding, PackedLinear

TOKENS = torch.tensor([[5, 9, 3, 40, 7, 11]])
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 32}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


def build(model_type, **settings):
    if model_type.startswith("qwen3_5"):
        settings |= DELTA | {"layer_types": ["linear_attention", "full_attention"]}
    settings |= SIZES | {"num_key_value_heads": 1, "pad_token_id": 0, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=50, num_hidden_layers=2, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def weights_in(module):
    return [module.weight] if hasattr(module, "weight") else [module.gate_up_proj, module.down_proj]


def rounded(model, report):
    """A dense copy whose packed layers' weights have been through the `gguf` package."""
    model = copy.deepcopy(model)
    weights = {
        w: e.detail for e in report.replaced for w in weights_in(model.get_submodule(e.name))
    }
    for weight, format in weights.items():
        kind = gguf.GGMLQuantizationType[format]
        weight.data = torch.from_numpy(
            gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind)
        )
    return model


def use_floats(model):
    for module in model.modules():
        if isinstance(module, PackedLinear | cpuops.PackedExperts):
            module.activations = "float"


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "qwen3_5_text", "mistral"])
@torch.no_grad()
def test_a_language_model(model_type, format):
    stock = build(model_type, tie_word_embeddings=True)
    model = copy.deepcopy(stock)
    report = cpuops.quantize(model, format)
    assert not report.left
    assert not any(type(module) in (nn.Linear, nn.Embedding) for module in model.modules())
    model.tie_weights()
    assert model.lm_head.packed_data is model.model.embed_tokens.packed_data

    use_floats(model)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (m.generate(TOKENS, **options) for m in (model, rounded(stock, report)))
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    with native_calls() as calls:
        model(TOKENS[:, :1], cache=found.cache)
    assert calls["packed_mlp"] == 2
    assert calls["decode_attention"] + calls["gated_delta_rule_update"] == 2


ROUTED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXTURES = {
    "qwen3_moe": ROUTED,
    "qwen3_5_moe_text": ROUTED | {"shared_expert_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4, "hidden_act": "gelu_new"},
}


@pytest.mark.parametrize("model_type", MIXTURES)
@torch.no_grad()
def test_a_mixture_of_experts(model_type):
    stock = build(model_type, **MIXTURES[model_type])
    model = copy.deepcopy(stock)
    report = cpuops.quantize(model, "Q8_0")
    assert not report.left
    dense = [weight for weight in model.parameters() if type(weight) is nn.Parameter]
    assert not any(weight.dim() == 3 and weight.shape[1] > 1 for weight in dense)
    use_floats(model)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with native_calls() as calls:
        found = model.generate(TOKENS, **options)
    expected = rounded(stock, report).generate(TOKENS, **options)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert (calls["program"], calls["packed_experts"]) == (4, 0)
    with native_calls() as calls:
        logits = model(TOKENS).logits
    torch.testing.assert_close(logits[:, -1], expected.logits[0], atol=1e-4, rtol=1e-4)
    assert calls["packed_experts"] == 2
    assert calls["packed_mlp"] == (2 if model_type == "qwen3_5_moe_text" else 0)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("mixtral", {"hidden_act": "mish"}, "the values of none"),
        ("llama4_text", {"intermediate_size_mlp": 64}, "a forward of its own"),
    ],
)
def test_experts_that_compute_something_else_are_left(model_type, settings, reason):
    model = build(model_type, num_local_experts=4, num_experts_per_tok=2, **settings)
    left = {entry.name: entry.detail for entry in cpuops.quantize(model).left}
    assert reason in next(detail for name, detail in left.items() if name.endswith(".experts"))
    assert model(TOKENS).logits.isfinite().all()


def test_experts_take_q8_0_by_default():
    report = cpuops.quantize(build("mixtral", num_local_experts=4))
    assert {e.detail for e in report.replaced if e.name.endswith(".experts")} == {"Q8_0"}


def test_a_subclass_of_the_experts_keeps_its_forward():
    block = build("mixtral", num_local_experts=4).model.layers[0].mlp

    class Scaled(type(block.experts)):
        def forward(self, *arguments):
            return 5 * super().forward(*arguments)

    block.experts.__class__ = Scaled
    assert [entry.module_type for entry in cpuops.quantize(block).left] == ["Scaled"]
    assert type(block.experts) is Scaled


@torch.no_grad()
def test_the_transposed_layers_of_gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    expected = model(TOKENS).logits
    assert not cpuops.quantize(model).left
    with native_calls() as calls:
        assert (model(TOKENS).logits - expected).norm() < 0.03 * expected.norm()
    assert calls["packed_linear"] == 5


def test_ties_of_every_kind_are_kept():
    llama = build("llama", tie_word_embeddings=True)
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight.data, second.bias = first.weight.data, first.bias
    cpuops.quantize(model := nn.Sequential(llama, first, second))
    llama.tie_weights()
    assert llama.lm_head.packed_data is llama.model.embed_tokens.packed_data
    assert model[1].packed_data is model[2].packed_data
    assert model[1].bias is model[2].bias


def test_a_global_hook_while_packing_costs_nothing_later():
    model = build("llama")
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not cpuops.quantize(model).left
    with native_calls() as calls:
        model(TOKENS)
    assert calls["packed_mlp"] == 2


def test_skip_may_be_any_iterable():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    assert [entry.name for entry in cpuops.quantize(model, skip=iter(["1"])).left] == ["1"]


@pytest.mark.parametrize(
    ("skip", "error", "message"),
    [
        (None, TypeError, "patterns of names"),
        ([nn.Linear], TypeError, "patterns of names"),
        (["0.0", "head"], ValueError, "'head' matches no layer"),
        ("0", ValueError, r"'0\.\*' is all that it holds"),
    ],
)
def test_a_bad_skip_changes_nothing(skip, error, message):
    model = nn.Sequential(nn.Sequential(nn.Linear(32, 32)), nn.Linear(32, 32))
    with pytest.raises(error, match=message):
        cpuops.quantize(model, skip=skip)
    assert not any(isinstance(module, PackedLinear) for module in model.modules())


def test_an_mlp_that_is_not_plain_swiglu_is_not_fused():
    stock = build("llama", hidden_act="relu")
    model = copy.deepcopy(stock)
    report = cpuops.quantize(model, "Q8_0")
    use_floats(model)
    expected = rounded(stock, report)(TOKENS).logits
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_hook_on_an_mlp_is_kept():
    model, seen = build("llama"), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(True))
    cpuops.quantize(model)
    model(TOKENS)
    assert seen == [True]


def test_any_module_and_what_is_left():
    shared = nn.Linear(64, 64)
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(10, 64, dtype=torch.bfloat16),
            "first": shared,
            "again": shared,
            "narrow": nn.Linear(50, 4),
            "bounded": nn.Embedding(10, 64, max_norm=1.0),
            "kept": nn.Linear(64, 4),
            "huge": nn.Linear(64, 4),
        }
    ).eval()
    model["huge"].weight.data[2, 5] = -1e8
    report = cpuops.quantize(model, "Q8_0", skip=["ke*"])
    assert [entry.name for entry in report.replaced] == ["table", "first", "again"]
    assert model["first"] is model["again"]
    assert isinstance(model["table"], PackedEmbedding)
    assert model["table"](torch.tensor([1])).dtype == torch.bfloat16
    left = {entry.name: entry.detail for entry in report.left}
    reasons = {"narrow": "multiple of 32", "bounded": "max_norm", "huge": "for the fp16 scales"}
    for name, reason in (reasons | {"kept": "skipped"}).items():
        assert reason in left[name]
    assert "left          1  Embedding" in str(report)
    assert not cpuops.quantize(model, "Q8_0", skip="kept").replaced


@pytest.mark.parametrize(
    ("model", "format", "error", "message"),
    [
        ({}, "Q8_0", TypeError, "model must be"),
        (nn.Linear(32, 4), "Q8_0", ValueError, "cannot replace itself"),
        (nn.Sequential(nn.Linear(256, 4)), "Q3_K", ValueError, "one of 'R8', 'Q8_0', .*Q4_K_M"),
    ],
)
def test_bad_arguments(model, format, error, message):
    with pytest.raises(error, match=message):
        cpuops.quantize(model, format)
