"""`quantize` on transformers' experts modules, against themselves on the same rounded weights."""

import copy

import gguf
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import torch_cpuops as cpuops
from tests.models import small_models
from tests.support import OpsCalled, assert_gradients_near, assert_near, assert_same_bits

NEMOTRON_H = {
    "layers_block_type": ["attention", "moe"],
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 32,
}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
MODELS = {"gpt_oss": GPT_OSS, "nemotron_h": NEMOTRON_H}


def build(model_type):
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **MODELS[model_type])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def filled(experts):
    """With biases that matter, and matrices that the `gguf` package has rounded to Q8_0."""
    kind = gguf.GGMLQuantizationType.Q8_0
    for weight in experts.parameters():
        weight.data.normal_(std=0.3)
        if weight.dim() == 3:
            stack = weight.data.mT if experts.is_transposed else weight.data
            blocks = gguf.quantize(stack.contiguous().numpy(), kind)
            stack.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
    return experts


def assert_packed_like_stock(stock):
    holder = nn.Sequential(copy.deepcopy(filled(stock)))
    assert not cpuops.quantize(holder, activations="float").left
    x, (weights, indices) = torch.randn(9, 32), torch.rand(9, 4).topk(2)
    stock.config._experts_implementation = "batched_mm"  # which takes float64

    def oracle(x, weights):
        return stock.double()(x.double(), indices, weights.double())

    with OpsCalled() as recorder:
        assert_near(holder[0](x, indices, weights), oracle(x, weights))
    assert recorder.names == ["packed_experts"]
    assert_gradients_near(lambda x, w: holder[0](x, indices, w), oracle, x, weights)
    return holder[0]


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def test_gpt_oss():
    packed = assert_packed_like_stock(experts_of(build("gpt_oss")))
    assert "alpha=1.702, gate_limit=1.5, up_limit=1.5, up_offset=1.0" in repr(packed)


def test_nemotron_h():
    packed = assert_packed_like_stock(experts_of(build("nemotron_h")))
    assert (packed.stacks[0], packed.activation) == (None, "relu2")


@pytest.mark.parametrize("model_type", MODELS)
def test_a_whole_model_and_its_saved_folder(model_type, tmp_path):
    model, tokens = build(model_type), small_models.tokens(2, 7)
    filled(experts_of(model))
    expected = small_models.logits(model, tokens)
    report = cpuops.quantize(model, skip=["*_proj", "lm_head", "*.embed*"], activations="float")
    assert {e.detail for e in report.replaced} == {"Q8_0"}
    assert isinstance(experts_of(model), cpuops.PackedExperts)
    found = small_models.logits(model, tokens)
    small_models.assert_same(found, expected)

    model.save_pretrained(tmp_path)
    again, problems = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    assert repr(again) == repr(model)
    assert_same_bits(again.state_dict(), model.state_dict())
    assert_same_bits(small_models.logits(again, tokens), found)


def own_experts(gate=None, activation=None, **layout):
    @use_experts_implementation(has_gate=gate is not None, has_bias=True, **layout)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, activation and ACT2FN[activation]
            first = ("gate_up_proj", 128) if gate else ("up_proj", 64)
            for name, outputs, inputs in ((*first, 32), ("down_proj", 32, 64)):
                setattr(self, name, nn.Parameter(torch.zeros(4, outputs, inputs)))
                setattr(self, f"{name}_bias", nn.Parameter(torch.zeros(4, outputs)))

        def _apply_gate(self, both):
            return gate(both)

    return Experts(transformers.PreTrainedConfig())


def of_halves(function):
    return lambda both: function(*both.chunk(2, -1))


GATES = {
    "clamps before the curve": lambda g, u: F.silu(g.clamp(max=1)) * u.clamp(-2, 2),
    "clamps after the curve": lambda g, u: F.silu(g).clamp(max=1) * u.clamp(-1, 1),
    "up comes first": lambda u, g: g * (0.8 * g).sigmoid() * (u - 0.25),
    "relu": lambda g, u: g.relu() * u,
}
OTHER_GATES = {
    "the gate is clamped below too": lambda g, u: F.silu(g.clamp(-2, 2)) * u.clamp(-2, 2),
    "up is clamped above only": lambda g, u: F.silu(g) * u.clamp(max=7),
    "the product is clamped": lambda g, u: (F.silu(g) * u).clamp(-7, 7),
    "a clamped GELU": lambda g, u: F.gelu(g.clamp(max=7)) * u.clamp(-7, 7),
    "a straight-through clamp": lambda g, u: F.silu(g) * (u + (u.clamp(-7, 7) - u).detach()),
}


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
def test_gates_are_found_by_their_values(gate):
    assert_packed_like_stock(own_experts(of_halves(gate)))


@pytest.mark.parametrize("activation", ["silu", "gelu", "sigmoid", "tanh"])
def test_activations_without_a_gate(activation):
    assert_packed_like_stock(own_experts(activation=activation))


@pytest.mark.parametrize(
    "make",
    [
        *(lambda gate=gate: own_experts(of_halves(gate)) for gate in OTHER_GATES.values()),
        lambda: own_experts(lambda x: F.silu(x[..., ::2]) * x[..., 1::2]),
        lambda: own_experts(of_halves(GATES["relu"]), is_concatenated=False),
        lambda: own_experts(activation="relu6"),
    ],
    ids=[*OTHER_GATES, "interleaves unannounced", "does not interleave as announced", "relu6"],
)
def test_near_misses_are_left(make):
    (entry,) = cpuops.quantize(nn.Sequential(filled(make()))).left
    assert "has the values of none" in entry.detail
