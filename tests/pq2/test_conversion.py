"""`pq2.convert`."""

import copy

import pytest
import torch
import transformers
from torch import nn

from tests.gguf.tiny_models import PROMPT, Recipe, TinyModel
from tests.support import OpsCalled
from torch_cpuops import PQ2Linear
from torch_cpuops.pq2.conversion import convert


def ternary(layer):
    generator = torch.Generator().manual_seed(0)
    layer.weight.data = torch.randint(-1, 2, layer.weight.shape, generator=generator) / 16
    return layer


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_converts_an_unpacked_checkpoint(architecture):
    model = TinyModel(Recipe(architecture)).dense()
    expected = model(PROMPT).logits
    report = convert(model, activations="float")
    dense = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    sides = [f"model.layers.0.linear_attn.in_proj_{name}" for name in "ba"]
    assert list(report.left) == dense == (sides if architecture == "qwen35" else [])
    assert all(isinstance(model.get_submodule(name), PQ2Linear) for name in report.converted)
    torch.testing.assert_close(model(PROMPT).logits, expected, atol=1e-4, rtol=1e-4)
    assert convert(model).converted == ()


def test_converts_a_tied_head():
    model = TinyModel(Recipe("qwen3", tied=True)).dense()
    model.config.tie_word_embeddings = True
    model.tie_weights()
    expected = model.generate(PROMPT, max_new_tokens=4)
    assert "lm_head" in convert(model, activations="float").converted
    assert torch.equal(model.generate(PROMPT, max_new_tokens=4), expected)


def test_keeps_the_bias_and_a_shared_layer():
    layer = ternary(nn.Linear(128, 128))
    model = nn.Sequential(layer, nn.Tanh(), layer)
    original, x = copy.deepcopy(model), torch.randn(3, 128)
    assert convert(model, activations="float").converted == ("0", "2")
    assert model[0] is model[2]
    torch.testing.assert_close(model(x), original(x))


def test_reports_what_it_leaves():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        {
            "nearly": ternary(nn.Linear(128, 4)),
            "narrow": ternary(nn.Linear(100, 4)),
            "scaled": ternary(Scaled(128, 4)),
            "hooked": ternary(nn.Linear(128, 4)),
            "empty": nn.Linear(128, 4, device="meta"),
            "encoder": nn.TransformerEncoderLayer(128, 2, 128),
        }
    )
    model["nearly"].weight.data[3, 5] = 0.01
    model["hooked"].register_forward_hook(lambda *_: None)
    before = list(model.modules())
    report = convert(model)
    assert list(model.modules()) == before
    assert str(report).startswith("converted 0 of 8 linear layers\nleft nearly: ")
    reasons = {
        "nearly": "not ternary at row 3",
        "narrow": "multiple of 128",
        "scaled": "a Scaled",
        "hooked": "hooks",
        "empty": "meta",
        "encoder.linear1": "not ternary",
    }
    for name, reason in reasons.items():
        assert reason in report.left[name]


@torch.no_grad()
def test_an_encoder_layer_runs_its_ternary_part():
    model, x = (
        nn.TransformerEncoderLayer(128, 2, 128, batch_first=True).eval(),
        torch.randn(2, 3, 128),
    )
    ternary(model.linear1)
    expected = model(x)
    assert convert(model, activations="float").converted == ("linear1",)
    with OpsCalled() as called:
        torch.testing.assert_close(model(x), expected)
    assert called.names == ["packed_linear"]


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be"):
        convert({})
    with pytest.raises(ValueError, match="from_linear"):
        convert(nn.Linear(128, 4))
    with pytest.raises(ValueError, match="activations"):
        convert(nn.Sequential(), activations="int4")


def test_leaves_skipped_layers_and_converts_those_whose_weight_is_read():
    config = transformers.T5Config(vocab_size=8, d_model=128, d_ff=128, num_layers=1, num_heads=2)
    model = transformers.T5EncoderModel(config).eval()
    model.apply(lambda module: isinstance(module, nn.Linear) and ternary(module))
    tokens = torch.tensor([[1, 2, 3]])
    expected = model(tokens).last_hidden_state
    report = convert(model, activations="float", skip=["*.q"])
    reasons = {name.rpartition(".")[2]: reason for name, reason in report.left.items()}
    assert reasons == {"q": "it was skipped"}
    assert isinstance(model.encoder.block[0].layer[1].DenseReluDense.wo, PQ2Linear)
    torch.testing.assert_close(model(tokens).last_hidden_state, expected, atol=1e-4, rtol=1e-4)


def test_a_converted_head_is_not_tied_again():
    model = TinyModel(Recipe("qwen3", tied=True)).dense()
    assert "lm_head" in convert(model).converted
    model.tie_weights()
    assert "lm_head.weight" not in model.state_dict()
