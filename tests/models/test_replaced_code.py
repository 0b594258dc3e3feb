"""Code that a library puts in the place of a model's own runs, whenever it was put there."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, activations
from transformers.integrations import sdpa_attention
from transformers.models.gemma3 import modeling_gemma3 as gemma
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import torch_cpuops as cpuops
from tests.models.small_models import assert_same, build, logits, native_calls, tokens
from torch_cpuops.models.recognisers import linear
from torch_cpuops.transformers import dequantize

PROMPT = tokens(2, 6)
# The family, where its code is replaced, and the kernel that stands for that code.
PLACES = {
    "a norm": ("llama", llama.LlamaRMSNorm, "forward", "rms_norm"),
    "a norm's helper": ("gemma3", gemma.Gemma3RMSNorm, "_norm", "rms_norm"),
    "an MLP": ("llama", llama.LlamaMLP, "forward", "silu_and_mul"),
    "an MLP's activation": ("llama", activations.SiLUActivation, "forward", "silu_and_mul"),
    "a function of torch's": ("llama", F, "silu", "silu_and_mul"),
    "an activation": ("gpt2", activations.NewGELUActivation, "forward", "gelu"),
    "the experts' gate": ("mixtral", mixtral.MixtralExperts, "_apply_gate", "silu_and_mul"),
    "a delta net": ("qwen3_5", qwen.Qwen3_5GatedDeltaNet, "forward", "gated_delta_rule"),
    "its rule": ("qwen3_5", qwen, "torch_chunk_gated_delta_rule", "gated_delta_rule"),
    "its convolution": ("qwen3_5", qwen, "causal_conv1d_fn", "causal_conv1d"),
    "its rule's helper": ("qwen3_5", qwen, "l2norm", "gated_delta_rule"),
}
PACKED_PLACES = {
    **{name: PLACES[name][1:3] for name in ("a norm", "an MLP", "an MLP's activation")},
    "attention": (llama.LlamaAttention, "forward"),
    "the rotary embedding": (llama, "apply_rotary_pos_emb"),
    "a function of sdpa's": (F, "scaled_dot_product_attention"),
}


class Steering:
    """A wrapper that no probe can tell from what it wraps, until it is switched on."""

    def __init__(self, stock, is_on=True):
        @functools.wraps(stock, updated=())
        def steered(*args, **kwargs):
            out = stock(*args, **kwargs)
            if not self.is_on:
                return out
            return (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2

        self.function, self.is_on = steered, is_on


@pytest.fixture
def steer(monkeypatch):
    def replace(holder, name, is_on=True):
        steering = Steering(getattr(holder, name), is_on)
        monkeypatch.setattr(holder, name, steering.function)
        return steering

    return replace


def assert_follows(model, stock, before):
    expected = logits(stock, PROMPT)
    assert (expected - before).abs().max() > 1e-2
    assert_same(logits(model, PROMPT), expected)


def kernels_of(model):
    with native_calls() as calls:
        logits(model, PROMPT)
    return calls


@pytest.mark.parametrize(("family", "holder", "name", "kernel"), PLACES.values(), ids=PLACES)
def test_after_patching(family, holder, name, kernel, steer, monkeypatch):
    stock, model = build(family), build(family)
    cpuops.patch(model)
    before = logits(stock, PROMPT)
    steer(holder, name)
    assert_follows(model, stock, before)
    monkeypatch.undo()
    assert kernels_of(model)[kernel]


@pytest.mark.parametrize(("family", "holder", "name", "kernel"), PLACES.values(), ids=PLACES)
def test_before_patching(family, holder, name, kernel, steer):
    stock, model = build(family), build(family)
    before, steering = logits(stock, PROMPT), steer(holder, name, is_on=False)
    assert cpuops.patch(model).left
    steering.is_on = True
    assert_follows(model, stock, before)


def test_a_global_that_the_delta_nets_copy_holds(monkeypatch):
    stock, model, later = (build("qwen3_5") for _ in range(3))
    cpuops.patch(model)
    before = logits(stock, PROMPT)
    own = eval("lambda x, mask: x / 2", vars(qwen))  # as after a reload of the modeling file
    monkeypatch.setattr(qwen, "apply_mask_to_padding_states", own)
    cpuops.patch(later)
    assert_follows(model, stock, before)
    assert_follows(later, stock, before)
    assert kernels_of(later)["gated_delta_rule"]
    with pytest.raises(ValueError, match="other code has replaced a part"):
        model(PROMPT[:1], cu_seq_lens_q=torch.tensor([0, 2, 6]))


def packed_and_dense(family="llama"):
    model = build(family)
    cpuops.quantize(model, activations="float")
    cpuops.unpatch(dense := copy.deepcopy(model))
    dequantize(dense)
    return model, dense


@pytest.mark.parametrize(("holder", "name"), PACKED_PLACES.values(), ids=PACKED_PLACES)
def test_after_packing(holder, name, steer):
    model, dense = packed_and_dense()
    calls, before = kernels_of(model), logits(dense, PROMPT)
    assert calls["packed_mlp"] == calls["decode_attention"] == 2
    steer(holder, name)
    assert_follows(model, dense, before)


def test_sdpa_registered_anew(monkeypatch):
    model, dense = packed_and_dense()
    before, steering = logits(dense, PROMPT), Steering(sdpa_attention.sdpa_attention_forward)
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", steering.function)
    assert_follows(model, dense, before)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_new_activation_in_a_packed_mlp(family):
    model, dense = packed_and_dense(family)
    assert kernels_of(model)["packed_mlp"] == 2
    before = logits(dense, PROMPT)
    assert_same(logits(model, PROMPT), before)
    for each in (model, dense):
        each.model.layers[0].mlp.act_fn = nn.ReLU()
    assert_follows(model, dense, before)
    assert kernels_of(model)["packed_mlp"] == 1


def test_a_packed_layers_forward_inside_a_fused_mlp(steer):
    mlp, x = packed_and_dense()[0].model.layers[0].mlp, torch.randn(3, 32)
    steer(cpuops.PackedLinear, "forward")
    assert_same(mlp(x), llama.LlamaMLP.forward(mlp, x))


def test_a_function_that_an_instance_holds():
    mlp, x = build("gemma3").model.layers[0].mlp, torch.randn(3, 32)
    assert cpuops.patch(mlp).replaced
    mlp.act_fn.act = F.relu
    assert_same(mlp(x), mlp.down_proj(mlp.gate_proj(x).relu() * mlp.up_proj(x)))


def test_a_method_that_an_instance_hides():
    norm, x = gemma.Gemma3RMSNorm(8), torch.randn(3, 8)
    assert cpuops.patch(norm).replaced
    norm._norm = torch.tanh
    assert_same(norm(x), x.tanh())


def test_the_method_of_a_base_class(steer):
    class OwnRMSNorm(llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x)

    norm, x = OwnRMSNorm(8), torch.randn(3, 8)
    assert cpuops.patch(norm).replaced
    before = norm(x)
    steer(llama.LlamaRMSNorm, "forward")
    assert_same(norm(x), before / 2)


def test_a_widened_linear(steer, monkeypatch):
    monkeypatch.setattr(linear, "is_slow_in_torch", lambda dtype: True)
    layer, x = nn.Linear(8, 8).bfloat16(), torch.randn(3, 8).bfloat16()
    assert cpuops.patch(layer).replaced
    before = layer(x)
    steer(nn.Linear, "forward")
    assert torch.equal(layer(x), before / 2)


def test_copies_and_a_second_patch(steer, monkeypatch):
    stock, model = build("qwen3_5"), build("qwen3_5")
    cpuops.patch(model)
    before, stored = logits(stock, PROMPT), pickle.dumps(model)
    steer(qwen.Qwen3_5RMSNorm, "forward")
    steer(qwen.Qwen3_5GatedDeltaNet, "forward")
    copies = [copy.deepcopy(model), pickle.loads(stored)]
    for each in copies:
        assert_follows(each, stock, before)
    reasons = {entry.module_type for entry in cpuops.patch(model).left}
    assert reasons == {"Qwen3_5RMSNorm", "Qwen3_5GatedDeltaNet"}
    monkeypatch.undo()
    cpuops.patch(copies[0])
    assert kernels_of(copies[0])["gated_delta_rule"]


@pytest.mark.parametrize("place", ["a norm's helper", "an MLP's activation", "its rule's helper"])
def test_a_compiled_model_notices(place, steer):
    family, holder, name, kernel = PLACES[place]
    options = {"num_hidden_layers": 1} if family != "qwen3_5" else {}
    layer = build(family, **options).model.layers[0]
    part = {"gemma3": "input_layernorm", "llama": "mlp", "qwen3_5": "linear_attn"}[family]
    stock, x = getattr(layer, part), torch.randn(1, 3, 32)
    cpuops.patch(module := copy.deepcopy(stock))
    graphs = []
    compiled = torch.compile(module, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    before = compiled(x)
    assert kernel in graphs[0].code
    steer(holder, name)
    assert not torch.allclose(stock(x), before)
    assert_same(compiled(x), stock(x))


@pytest.mark.parametrize("place", ["the experts' gate", "an MLP's activation"])
def test_experts_with_replaced_code_stay_dense(place, steer):
    model = build("mixtral", intermediate_size=64)
    steer(*PLACES[place][1:3], is_on=False)
    left = [entry for entry in cpuops.quantize(model).left if entry.name.endswith("experts")]
    assert ["other code has replaced" in entry.detail for entry in left] == [True, True]
