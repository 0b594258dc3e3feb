"""Each matrix of a mixture gets the format that llama.cpp's quantizer gave it."""

import json

import gguf
import pytest
import torch
from torch import nn

import torch_cpuops as cpuops
from tests.models import small_models
from tests.packed import llama_cpp_cases as cases
from torch_cpuops import packed


def recorded(mixture, model):
    letters = json.loads(cases.RECORDING.read_text())["types"][mixture][model]
    formats = [gguf.GGMLQuantizationType(ord(letter) - ord("a")).name for letter in letters]
    return dict(zip(cases.shapes_of(**cases.MODELS[model]), formats, strict=True))


@pytest.mark.parametrize("mixture", cases.MIXTURES)
def test_ggufs_names(mixture):
    assert packed.FILE_TYPES[mixture] == gguf.LlamaFileType[f"MOSTLY_{mixture}"]
    for model, settings in cases.MODELS.items():
        ours = packed.Mixture(mixture, shapes := cases.shapes_of(**settings))
        found = {name: ours.format_of(name, shape[-1]) for name, shape in shapes.items()}
        assert found == recorded(mixture, model), model


@pytest.mark.parametrize(
    ("family", "case", "mixture"),
    [("llama", "tied", "Q4_K_M"), ("llama", "plain", "Q4_K_S"), ("mixtral", "8 experts", "Q5_K_M")],
)
def test_a_models_own_names(family, case, mixture):
    settings = cases.MODELS[case]
    sizes = {"num_hidden_layers": settings["layers"], "hidden_size": settings.get("hidden", 256)}
    sizes |= {"num_attention_heads": 8, "head_dim": sizes["hidden_size"] // 8}
    if "experts" in settings:
        sizes["num_local_experts"] = settings["experts"]
    with torch.device("meta"):
        model = small_models.build(
            family, intermediate_size=512, tie_word_embeddings="is_tied" in settings, **sizes
        )
    ours, expected = packed.Mixture.of(model, mixture), recorded(mixture, case)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings["layers"])
    found = {
        theirs + ".weight": ours.format_of(name, weight.shape[-1])
        for name, weight in model.named_parameters()
        if (theirs := names.get_name(name.removesuffix(".weight")))
        and theirs + ".weight" in expected
    }
    assert found.items() <= expected.items() and len(found) >= 5 * settings["layers"]


def test_a_model_is_packed_as_its_mixture_says():
    model = small_models.build("llama", intermediate_size=256, tie_word_embeddings=True)
    tokens = torch.arange(12)[None]
    expected = model(tokens).logits
    report = cpuops.quantize(model, "Q4_K_M")
    first, last = model.model.layers[0], model.model.layers[-1]
    assert [layer.mlp.down_proj.format for layer in (first, last)] == ["Q4_K", "Q6_K"]
    assert [layer.self_attn.v_proj.format for layer in (first, last)] == ["Q5_0", "Q8_0"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {entry.detail for entry in report.replaced} == {"Q4_K", "Q5_0", "Q6_K", "Q8_0"}
    assert (model(tokens).logits - expected).norm() < 0.15 * expected.norm()


def test_rows_that_no_block_divides_are_left():
    model = nn.Sequential(nn.Linear(48, 96), nn.Linear(96, 256), nn.Linear(256, 8))
    report = cpuops.quantize(model, "Q5_K")
    assert [entry.detail for entry in report.replaced] == ["Q5_1", "Q5_K"]
    assert [entry.detail for entry in report.left] == ["Q5_1 needs a multiple of 32 inputs, got 48"]


def test_a_small_change_survives_a_mixture():
    model = nn.Sequential(nn.Linear(512, 128), nn.Linear(512, 128))
    for layer in model:
        layer.weight.data = packed.dequantize(packed.quantize(layer.weight, "Q4_K"), "Q4_K")
    base, change = model[0].weight.detach().clone(), 2e-4 * torch.randn(128, 512)
    model[0].weight.data += change
    changed, unchanged = cpuops.quantize(model, "Q4_K_M").replaced
    assert "Q4_K would undo" in changed.detail and unchanged.detail == "Q4_K"
    kept = ((model[0].weight - base) * change).sum() / change.square().sum()
    assert kept == pytest.approx(1, abs=0.1)
