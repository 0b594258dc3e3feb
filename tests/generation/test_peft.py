"""Unmodified peft on packed models, beside peft on the dense models of the same weights."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn

import torch_cpuops as cpuops
from tests.generation.models import answer, assert_alike, fresh, pair, planned, prompt
from tests.gguf_files.tiny_models import Recipe
from tests.models.small_models import native_calls
from tests.support import assert_near, assert_same_bits
from torch_cpuops.packed import PackedModule
from torch_cpuops.transformers import TileValueHeads, dequantize, describe_plan
from torch_cpuops.transformers.value_heads import TiledLinear

# Its out_proj keeps GGUF's order of heads.
TILED = Recipe(rotation_block=128, grouped=False, delta_head_size=64)
TOKENS = prompt(9)
REMEDY = r"torch_cpuops\.transformers\.dequantize\(model\)"


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(0)
    options = {"r": 2, "lora_alpha": 1, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))


def adapted_pair(name, targets="all-linear", **options):
    models = fresh(name), copy.deepcopy(pair(name)[1])
    return [with_lora(model, targets, **options) for model in models]


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def gradients(model):
    model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("name", "targets", "options"),
    [
        ("llama", "all-linear", {}),
        (TILED, "all-linear", {}),
        (TILED, ["out_proj", "down_proj"], {"use_dora": True}),
        ("qwen35moe", ["out_proj", "up_proj"], {"exclude_modules": r".*\.experts\..*"}),
        ("qwen3", ["embed_tokens", "lm_head"], {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_adapters_learn_as_on_the_dense_model(name, targets, options):
    packed, dense = adapted_pair(name, targets, **options)
    assert packed.targeted_module_names == dense.targeted_module_names
    with native_calls() as calls:
        found = gradients(packed)
    assert calls["packed_linear"] + calls["pq2_gemm"]
    expected = gradients(dense)
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        assert_near(found[key], gradient, 1e-3)


def test_trainer_with_checkpointing_then_saving_reloading_and_switching_off(tmp_path):
    models = adapted_pair(TILED, init_lora_weights=True)
    settings = transformers.TrainingArguments(
        tmp_path,
        max_steps=2,
        optim="sgd",
        learning_rate=0.5,
        activation_checkpointing=True,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    for model in reversed(models):
        transformers.Trainer(model, settings, train_dataset=data).train()
    packed, dense = (model.eval() for model in models)
    tuned, untuned = logits(packed), logits(pair(TILED)[0])
    assert packed.is_activation_checkpointing and (tuned - untuned).norm() > 0.05 * untuned.norm()
    assert_near(tuned, logits(dense), 1e-3)
    with packed.disable_adapter():
        assert_near(logits(packed), untuned, 1e-4)
    for base in (fresh(TILED), copy.deepcopy(pair(TILED)[1])):
        assert_near(
            logits(peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-2")), tuned, 1e-4
        )
    dequantize(packed)
    assert_near(logits(packed.merge_and_unload()), tuned, 1e-4)


def test_adapted_layers_leave_the_plan_and_return_to_it():
    packed, dense = adapted_pair(TILED, ["out_proj"])
    with planned() as adapted:
        assert_alike(answer(packed, TOKENS), answer(dense, TOKENS))
    with planned() as unloaded:
        assert_alike(answer(packed.unload(), TOKENS), answer(pair(TILED)[1], TOKENS))
    assert 0 < adapted.layers < unloaded.layers


@pytest.mark.parametrize(
    ("name", "targets", "safe"),
    [("llama", "all-linear", False), (TILED, "all-linear", True), ("qwen3", ["lm_head"], False)],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_merging_names_a_remedy_that_gives_the_right_model(name, targets, safe):
    packed, dense = adapted_pair(name, targets)
    expected, adapter = (
        logits(dense),
        peft.get_peft_model_state_dict(packed, save_embedding_layers=False),
    )
    with pytest.raises(RuntimeError, match=REMEDY):
        packed.merge_and_unload(safe_merge=safe)
    assert_same_bits(peft.get_peft_model_state_dict(packed, save_embedding_layers=False), adapter)
    assert_near(logits(packed), expected, 1e-4)

    dequantize(packed)
    merged = packed.merge_and_unload(safe_merge=safe)
    assert not any(isinstance(module, PackedModule) for module in merged.modules())
    assert_near(logits(merged), expected, 1e-4)
    assert_alike(answer(merged, TOKENS), answer(dense, TOKENS))
    assert not merged.config.tie_word_embeddings
    assert cpuops.quantize(merged).entries and merged.lm_head.format == "Q8_0"
    assert_near(logits(merged), expected, 0.2)


def test_a_packed_module_to_save_is_refused_since_it_cannot_learn():
    with pytest.raises(ValueError, match=r"modules_to_save.*skip"):
        with_lora(fresh("llama"), ["q_proj"], modules_to_save=["lm_head"])
    model = copy.deepcopy(pair("llama")[1])
    cpuops.quantize(model, skip=["lm_head"])
    model = copy.deepcopy(with_lora(model, ["q_proj"], modules_to_save=["lm_head"]))
    assert gradients(model)["base_model.model.lm_head.modules_to_save.default.weight"].any()


def test_another_method_goes_on_and_comes_off():
    config = peft.IA3Config(
        target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False
    )
    model = peft.get_peft_model(fresh("llama"), config)
    expected = logits(pair("llama")[0])
    assert not torch.allclose(logits(model), expected, atol=1e-2)
    assert_same_bits(logits(model.unload()), expected)


@pytest.mark.parametrize("name", ["qwen3", "qwen35moe"])
def test_num_parameters_counts_packed_weights(name):
    model, dense = fresh(name), copy.deepcopy(pair(name)[1])
    if model.config.tie_word_embeddings:
        dense.lm_head.weight = dense.model.embed_tokens.weight
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert each.num_parameters() == dense.num_parameters()
        assert each.model.num_parameters() == dense.model.num_parameters()
        assert each.num_parameters(False, True) == dense.num_parameters(exclude_embeddings=True)
    assert with_lora(model, ["q_proj"]).num_parameters(only_trainable=True) == sum(
        2 * sum(layer.weight.shape) for key, layer in dense.named_modules() if "q_proj" in key
    )
    assert pair(name)[0].num_parameters() == dense.num_parameters()


def test_counting_needs_no_name_for_the_model_and_does_not_keep_it():
    dense = pair("qwen3")[1]
    model = copy.deepcopy(dense)
    cpuops.quantize(model)
    count, alive = model.num_parameters, weakref.ref(model)
    gc.disable()
    try:
        del model
        assert alive() is None and count() == dense.num_parameters()
    finally:
        gc.enable()


def test_transformers_neither_initializes_nor_resizes_packed_layers():
    model = fresh("qwen2")
    layer = model.model.layers[0].self_attn.q_proj
    before = copy.deepcopy(layer.state_dict())
    model._initialize_weights(layer)
    layer.reset_parameters()
    assert_same_bits(layer.state_dict(), before)
    with pytest.raises(RuntimeError, match=REMEDY):
        model.resize_token_embeddings(320)
    assert_same_bits(logits(model), logits(pair("qwen2")[0]))


def test_a_tiled_layer_opens_the_released_keys_and_is_not_fused_as_a_plain_one():
    layer, dense = (m.model.layers[0].linear_attn.out_proj for m in pair(TILED))
    assert isinstance(layer, TiledLinear) and isinstance(layer, cpuops.PQ2Linear)
    holder = nn.ModuleDict({"out_proj": copy.deepcopy(layer)})
    holder.out_proj.packed_data[64:] = 0
    holder.load_state_dict({f"out_proj.1.{key}": x for key, x in layer.state_dict().items()})
    x = torch.randn(3, layer.in_features)
    with torch.no_grad():
        assert_near(cpuops.packed.project(x, [holder.out_proj])[0], dense(x))


def test_dequantize_refuses_before_it_changes_anything():
    model = fresh("llama")
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"lm_head .* hooks"):
        dequantize(model)
    with pytest.raises(ValueError, match="cannot replace itself"):
        dequantize(model.lm_head)
    assert isinstance(model.model.embed_tokens, cpuops.PackedEmbedding)


def test_the_sequential_of_older_pickles_stays_in_the_plan():
    model = fresh(TILED)
    net = model.model.layers[0].linear_attn
    plain = cpuops.PQ2Linear.from_packed(
        net.out_proj.packed, activations="float", rotation=net.out_proj.rotation
    )
    net.out_proj = nn.Sequential(TileValueHeads(net.num_k_heads, net.num_v_heads), plain)
    assert not describe_plan(model).left
    assert_alike(answer(model, TOKENS), answer(pair(TILED)[1], TOKENS))
