"""Unmodified peft on packed models, beside peft on the dense models of the same weights."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import torch_cpuops as cpuops
from tests.gguf.tiny_models import Recipe
from tests.models import small_models
from tests.models.small_models import native_calls
from tests.support import assert_near, assert_same_bits
from tests.transformers.generation.models import answer, assert_alike, fresh, pair, planned, prompt
from torch_cpuops.models.value_heads import TiledLinear, TileValueHeads
from torch_cpuops.transformers import dequantize, describe_plan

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


def tied_dense():
    model = copy.deepcopy(pair("qwen3")[1])
    model.config.tie_word_embeddings = True
    model.tie_weights()
    return model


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


def test_adapted_layers_stay_in_the_plan():
    packed, dense = adapted_pair(TILED, ["out_proj"])
    with planned() as adapted:
        assert_alike(answer(packed, TOKENS), answer(dense, TOKENS))
    with planned() as unloaded:
        assert_alike(answer(packed.unload(), TOKENS), answer(pair(TILED)[1], TOKENS))
    assert 0 < adapted.layers == unloaded.layers


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["q_proj"], "trainable_token_indices": [200, 201]},
        {"targets": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
@pytest.mark.parametrize("skip", [[], ["lm_head"]])
def test_a_tied_head_learns_with_its_embedding(options, skip):
    dense = tied_dense()
    packed = copy.deepcopy(dense)
    cpuops.quantize(packed, "Q8_0", skip=skip)
    expected, found = (gradients(with_lora(model, **options)) for model in (dense, packed))
    assert found.keys() == expected.keys() and 200 not in TOKENS
    for key, gradient in expected.items():
        assert (found[key] - gradient).norm() < 0.1 * gradient.norm()


def test_a_file_shows_its_tie_and_tie_weights_changes_nothing():
    model, half_packed = fresh("qwen3"), tied_dense()
    cpuops.quantize(half_packed, skip=["lm_head"])
    for each in (model, half_packed):
        each.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.all_tied_weights_keys == {"lm_head.weight": "model.embed_tokens.weight"}
    assert type(half_packed.lm_head.weight) is nn.Parameter


@pytest.mark.parametrize("is_packed", [True, False])
def test_an_adapter_brings_its_embedding(is_packed, tmp_path):
    model = with_lora(fresh("qwen2") if is_packed else copy.deepcopy(pair("qwen2")[1]), ["q_proj"])
    with torch.no_grad():
        model.get_input_embeddings().weight[TOKENS[0, 0]] *= -1
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    for base in (fresh("qwen2"), copy.deepcopy(pair("qwen2")[1])):
        assert_near(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model), 1e-2)
    with pytest.raises(RuntimeError, match="belongs to a packed layer"):
        (base := fresh("qwen2")).load_adapter(tmp_path)
    assert_near(logits(base), logits(pair("qwen2")[0]))


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_an_embedding_that_an_adapter_brings_unchanged_keeps_its_format(tmp_path):
    (model := with_lora(fresh("qwen3"), ["lm_head"])).save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(fresh("qwen3"), tmp_path)
    assert_same_bits(again.state_dict(), model.state_dict())


SPARSE = {
    "qwen3_next": {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "kimi_linear": {"moe_intermediate_size": 32, "intermediate_size": 32},
    "mixtral": {"intermediate_size": 32},
}


@pytest.mark.parametrize("family", SPARSE)
@pytest.mark.filterwarnings("ignore:.*(target_parameters|_pattern keys)")
def test_a_sparse_model_adapts_the_dense_ones_layers_and_refuses_those_of_experts(family, tmp_path):
    def packed():
        model = small_models.build(family, **SPARSE[family])
        cpuops.quantize(model)
        assert any(isinstance(module, cpuops.PackedExperts) for module in model.modules())
        return model

    dense = with_lora(small_models.build(family, **SPARSE[family]))
    assert with_lora(packed()).targeted_module_names == dense.targeted_module_names
    if any("experts" in name for name in dense.targeted_parameter_names):
        dense.save_pretrained(tmp_path)
        with pytest.raises(RuntimeError, match="packed experts take no adapters"):
            peft.PeftModel.from_pretrained(packed(), tmp_path)
        with pytest.raises(RuntimeError, match="packed experts take no adapters"):
            packed().load_adapter(tmp_path)


def test_adapters_get_the_models_dtype():
    config = peft.LoraConfig(target_modules="all-linear")
    model = peft.get_peft_model(fresh("llama").bfloat16(), config, autocast_adapter_dtype=False)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("kind", [peft.PromptEncoderConfig, peft.PromptTuningConfig])
def test_prompts_learn_as_on_the_dense_model(kind):
    def gradients_of(model):
        torch.manual_seed(0)
        return gradients(
            peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
        )

    found, expected = gradients_of(fresh("qwen2")), gradients_of(copy.deepcopy(pair("qwen2")[1]))
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        assert_near(found[key], gradient, 1e-3)


def test_unfreezing_a_model_leaves_its_packed_weights_frozen():
    model = fresh("qwen2").requires_grad_(False).requires_grad_(True)
    assert model.model.norm.weight.requires_grad and not model.lm_head.weight.requires_grad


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


def test_the_memory_footprint_is_that_of_the_blocks():
    model = fresh("qwen2")
    stored = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert stored < model.get_memory_footprint() < 1.1 * stored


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
