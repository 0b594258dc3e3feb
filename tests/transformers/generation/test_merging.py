"""A fine-tune survives peft's merge into packed weights, and packing after a dense merge."""

import copy
import weakref

import peft
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import torch_cpuops as cpuops
from tests.models import small_models
from tests.support import assert_same_bits
from tests.transformers.generation.models import answer, fresh, pair, planned
from tests.transformers.generation.test_peft import TILED, TOKENS, logits, with_lora
from torch_cpuops.packed import Contents, PackedTensor
from torch_cpuops.transformers import dequantize

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


def distance(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("name", "targets", "options", "safe"),
    [
        ("llama", "all-linear", {}, False),
        (TILED, "all-linear", {}, True),
        (TILED, ["out_proj", "down_proj"], {"use_dora": True}, False),
        ("qwen35moe", ["out_proj", "up_proj"], {}, False),
        ("qwen3", ["lm_head"], {}, False),
        ("qwen3", ["embed_tokens"], {"ensure_weight_tying": True}, True),
    ],
)
def test_a_merged_model_is_the_adapted_one_packed_and_planned(
    name, targets, options, safe, tmp_path
):
    model = with_lora(fresh(name), targets, **options)
    tuned = logits(model)
    merged = model.merge_and_unload(safe_merge=safe)
    assert distance(logits(merged), tuned) < 0.2 * distance(logits(pair(name)[0]), tuned)
    assert isinstance(merged.lm_head.weight, PackedTensor)
    with planned() as counts:
        answer(merged, TOKENS, 2)
    assert counts.layers == 4

    expected = logits(merged)
    merged.tie_weights()
    merged.save_pretrained(tmp_path)
    (unmerged := fresh(name)).load_state_dict(merged.state_dict())
    for each in (merged, AutoModelForCausalLM.from_pretrained(tmp_path), unmerged):
        assert_same_bits(logits(each), expected)
    state = merged.state_dict()
    cpuops.quantize(merged, "Q4_0")
    assert all(torch.equal(x, state[key]) for key, x in merged.state_dict().items() if key in state)


def test_trained_tokens_merge_into_a_model_that_stays_tied():
    model = with_lora(fresh("qwen3"), ["q_proj"], trainable_token_indices=[int(TOKENS[0, 0])])
    model.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data.neg_()
    tuned = logits(model)
    merged = model.merge_and_unload()
    assert distance(logits(merged), tuned) < 0.05
    assert merged.config.tie_word_embeddings
    assert merged.lm_head.weight is merged.model.embed_tokens.weight


def small_fine_tune(format, share_of_a_step, dtype=torch.float32):
    """A packed layer under an adapter, its weight, and what the adapter adds to that."""
    model = nn.Sequential(nn.Linear(512, 512, bias=False, dtype=dtype))
    cpuops.quantize(model, format)
    base = copy.deepcopy(model).float()[0].weight.clone()
    model = with_lora(model, ["0"])
    layer, step = model.base_model.model[0], base.abs().max() / {"Q4_0": 8, "Q8_0": 127}[format]
    layer.lora_B.default.weight.data *= (
        share_of_a_step * step / layer.get_delta_weight("default").std()
    )
    factors = layer.lora_B.default.weight, layer.lora_A.default.weight
    return model, base, layer.scaling["default"] * (factors[0] @ factors[1]).detach()


def assert_survives(model, base, change):
    moved = model.float()[0].weight - base
    assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.1)
    assert (moved - change).std() < 0.6 * base.abs().max() / 127


@pytest.mark.parametrize(("format", "share"), [("Q4_0", 0.005), ("Q4_0", 0.1), ("Q8_0", 0.03)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_far_under_a_step_survives_the_merge(format, share, dtype):
    model, base, change = small_fine_tune(format, share, dtype)
    merged = model.merge_and_unload()
    assert merged[0].weight.dtype == dtype
    assert_survives(merged, base, change)


@pytest.mark.parametrize(("format", "share"), [("Q4_0", 0.005), ("Q4_0", 0.25), ("Q8_0", 0.03)])
def test_it_survives_packing_after_a_dense_merge(format, share):
    model, base, change = small_fine_tune(format, share)
    dequantize(model)
    merged = nn.Sequential(nn.Linear(512, 512, bias=False))  # as if saved and opened
    merged.load_state_dict(model.merge_and_unload().state_dict())
    by_hand = nn.Sequential(cpuops.PackedLinear.from_linear(merged[0], format))
    (entry,) = cpuops.quantize(merged, format).entries
    assert entry.detail.startswith("Q8_0") and ("would undo" in entry.detail) == (format == "Q4_0")
    for each in (merged, by_hand):
        assert_survives(each, base, change)


def test_it_survives_in_experts():
    model = small_models.build("mixtral", intermediate_size=64)
    experts = model.model.layers[0].mlp.experts
    base = cpuops.packed.dequantize(cpuops.packed.quantize(experts.down_proj, "Q4_0"), "Q4_0")
    change = 2e-3 * torch.randn_like(base)
    experts.down_proj.data = base + change
    cpuops.quantize(model, "Q4_0")
    experts = model.model.layers[0].mlp.experts
    assert [stack.format for stack in experts.stacks] == ["Q4_0", "Q4_0", "Q8_0"]
    assert distance(experts.down_weight - base, change) < 0.5


@pytest.mark.parametrize("format", ["Q4_0", "Q8_0"])
@pytest.mark.parametrize("source", ["normal", "heavy tails", "sparse", "float8", "Q4_0", "Q8_0"])
def test_other_weights_get_llama_cpps_rounding(format, source, dtype):
    weight = torch.randn(64, 1024)
    if source.startswith("Q"):
        weight = cpuops.packed.dequantize(cpuops.packed.quantize(weight, source), source)
    else:
        weight = {
            "heavy tails": weight**3,
            "sparse": weight.relu(),
            "float8": weight.to(torch.float8_e4m3fn).float(),
        }.get(source, weight)
    dense = nn.Linear(1024, 64)
    dense.weight.data = weight.to(dtype)
    layer = cpuops.PackedLinear.from_linear(dense, format)
    assert_same_bits(layer.blocks, cpuops.packed.quantize(dense.weight, format))


def test_merging_and_unmerging_again_and_again_does_not_drift():
    model, base, _ = small_fine_tune("Q4_0", 0.02)
    for _ in range(10):
        model.merge_adapter()
        model.unmerge_adapter()
    assert distance(model.base_model.model[0].weight.clone(), base) < 1e-3


def test_a_merge_holds_one_dense_layer_at_a_time(monkeypatch):
    model, alive, counts = with_lora(fresh("llama")), [], []
    stock = Contents.rewritten

    def watched(contents, values):
        alive.append(weakref.ref(values))
        counts.append(sum(each() is not None for each in alive))
        return stock(contents, values)

    monkeypatch.setattr(Contents, "rewritten", watched)
    model.merge_and_unload()
    assert counts == [1] * 14


def interrupt(*_, **__):
    raise KeyboardInterrupt


FAULTS = {
    "not finite": lambda mlp: mlp.up_proj.lora_A.default.weight.data.fill_(torch.nan),
    "too large": lambda mlp: mlp.up_proj.lora_A.default.weight.data.fill_(1e20),
    "in a dense layer": lambda mlp: mlp.down_proj.lora_A.default.weight.data.fill_(torch.nan),
    "Ctrl-C": lambda mlp: setattr(mlp.up_proj, "get_delta_weight", interrupt),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_merge_that_fails_changes_nothing(fault):
    model = small_models.build("llama", attention_bias=True, mlp_bias=True)
    assert cpuops.quantize(model, "Q4_0").left  # the down projections
    model, tokens = with_lora(model, lora_bias=True), small_models.tokens(1, 5)
    FAULTS[fault](model.base_model.model.model.layers[1].mlp)
    before = copy.deepcopy(model.state_dict()), model(input_ids=tokens).logits
    with pytest.raises((ValueError, KeyboardInterrupt)):
        model.merge_and_unload(safe_merge=fault == "in a dense layer")
    after = model.state_dict(), model(input_ids=tokens).logits
    assert_same_bits(after, before, equal_nan=True)
    assert not any(getattr(module, "merged_adapters", None) for module in model.modules())


def test_another_method_merges():
    config = peft.IA3Config(
        target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False
    )
    model = peft.get_peft_model(fresh("llama"), config)
    tuned = logits(model)
    assert distance(logits(model.merge_and_unload()), tuned) < 0.03
