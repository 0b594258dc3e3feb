"""What `save_pretrained` writes, `from_pretrained` turns into the same model."""

import copy
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import torch_cpuops as cpuops
from tests.gguf.record_llama_cpp import MORE_TEXTS
from tests.gguf.tiny_models import Recipe, TinyModel
from tests.gguf.vocabulary import CHAT_TEMPLATE, pair_metadata
from tests.gguf.writer import Contents
from tests.models import small_models
from tests.support import assert_near, assert_same_bits, ternary
from tests.transformers.generation.models import RECIPES, answer, fresh, pair, planned, prompt
from torch_cpuops.transformers import dequantize, describe_plan

TILED = Recipe(rotation_block=128, grouped=False, tied=True, value_heads=4, delta_head_size=32)
TOKENS = prompt(7) % small_models.VOCABULARY


def reloaded(model, folder, kind=AutoModelForCausalLM, **options):
    model.save_pretrained(folder, **options)
    again, problems = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    return again


def quantized(family, format="Q4_0", skip=(), **settings):
    model = small_models.build(family, **settings)
    assert cpuops.quantize(model, format, skip=skip).replaced
    return model


def assert_same_model(again, model):
    assert repr(again) == repr(model)
    assert_same_bits(again.state_dict(), model.state_dict())
    assert_same_bits(small_models.logits(again, TOKENS), small_models.logits(model, TOKENS))


def assert_generates_the_same(again, model):
    assert describe_plan(again) == describe_plan(model)
    with planned() as counts:
        found = answer(again, TOKENS, 2)
    assert counts.layers == 4
    assert_same_bits(found, answer(model, TOKENS, 2))


def is_tied(model):
    return model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("name", RECIPES)
def test_each_architecture_in_shards(name, tmp_path):
    model = fresh(name)
    again = reloaded(model, tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same_model(again, model)
    assert_generates_the_same(again, model)
    assert is_tied(again) == RECIPES[name].tied


@pytest.mark.parametrize(
    ("matrix_type", "dtype"),
    [("PQ2_0", torch.bfloat16), ("PQ2_0", torch.float16), ("F16", torch.float32)],
)
def test_reordered_heads_and_half_precision(matrix_type, dtype, tmp_path):
    contents = TinyModel(replace(TILED, matrix_type=matrix_type)).contents
    contents.metadata["general.sampling.temp"] = 0.5
    model = cpuops.load_gguf(contents.write(tmp_path / "model.gguf"), dtype=dtype)
    again = reloaded(model, tmp_path)
    assert "key_heads=2, value_heads=4" in repr(again.model.layers[0].linear_attn.out_proj)
    assert_same_model(again, model)
    assert_same_bits(answer(again, TOKENS, 2), answer(model, TOKENS, 2))
    assert describe_plan(again) == describe_plan(model)
    assert again.generation_config.temperature == 0.5
    assert again.generation_config.eos_token_id == model.generation_config.eos_token_id


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"intermediate_size": 32, "hidden_act": "gelu_new"}),
        ("gpt_oss", {}),  # whose experts stay dense at this width
        ("gpt2", {"tie_word_embeddings": True}),
        ("t5", {}),
        ("llama", {"tie_word_embeddings": True, "skip": ["lm_head"]}),
        ("gemma3", {"tie_word_embeddings": True}),  # whose embedding is a subclass
        ("qwen3", {"tie_word_embeddings": True, "skip": ["lm_head", "*.embed_tokens"]}),
    ],
)
def test_quantized_models(family, settings, tmp_path):
    model = quantized(family, **settings)
    assert_same_model(reloaded(model, tmp_path, type(model)), model)


def test_dense_layers_round_alike_wherever_the_file_puts_them(tmp_path):
    model = quantized("llama", skip=["lm_head"], hidden_size=256)
    again = reloaded(model, tmp_path)
    assert {p.data_ptr() % 64 for p in again.parameters() if type(p) is nn.Parameter} == {0}
    assert_same_bits(*(small_models.logits(each, TOKENS[:, :1]) for each in (again, model)))


def test_a_half_model_with_float32_parameters(tmp_path):
    small_models.build("bailing_hybrid").save_pretrained(tmp_path / "dense")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", dtype=torch.bfloat16)
    cpuops.quantize(model)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16, torch.float32}
    assert_same_model(reloaded(model, tmp_path / "packed"), model)


@pytest.mark.parametrize("part", ["head", "body", "body, and tied again by hand"])
def test_a_part_that_is_packed_needs_no_fuse(part, tmp_path):
    model = small_models.build("llama", tie_word_embeddings=True)
    if part == "head":
        model.lm_head = cpuops.PackedLinear.from_linear(model.lm_head, "Q4_0")
    else:
        cpuops.quantize(model.model, "Q4_0")
    if "by hand" in part:
        model.lm_head.weight = model.model.embed_tokens.weight
    again = reloaded(model, tmp_path)
    if "by hand" in part:  # It is saved dense, and a dense product rounds otherwise.
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    cpuops.transformers.fuse(model)
    assert_same_model(again, model)


def test_a_dequantized_gpt2_has_its_own_layers_again(tmp_path):
    model = quantized("gpt2", "Q8_0")
    expected = small_models.logits(model, TOKENS)
    dequantize(model)
    assert_near(small_models.logits(reloaded(model, tmp_path), TOKENS), expected, 0.05)
    packed = quantized("gpt2", seed=1)
    packed.load_state_dict(model.state_dict())
    assert_near(small_models.logits(packed, TOKENS), expected, 0.05)


def test_the_text_model_of_a_multimodal_one(tmp_path):
    text = small_models.build("qwen3_5").config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    cpuops.quantize(model)
    again = reloaded(model, tmp_path)
    assert type(again) is transformers.Qwen3_5ForCausalLM and again.lm_head.format == "R8"
    assert_same_bits(small_models.logits(again, TOKENS), small_models.logits(model, TOKENS))


def test_a_converted_model(tmp_path):
    model = small_models.build("phi3", hidden_size=128)
    model.model.layers[0].mlp.gate_up_proj.weight.data = ternary(96, 128, codes=3)[1].float()
    assert cpuops.pq2.convert(model).converted
    again = reloaded(model, tmp_path)
    cpuops.transformers.fuse(model)
    assert_same_model(again, model)


def test_a_tied_matrix_is_stored_once_and_the_file_is_still_a_state_dict(tmp_path):
    model = quantized("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert "lm_head.blocks" not in tensors
    other = quantized("llama", tie_word_embeddings=True, seed=1)
    other.load_state_dict(tensors)
    assert_same_model(other, model)


def test_a_loaded_model_is_as_free_as_the_saved_one(tmp_path):
    model = quantized("llama", tie_word_embeddings=True)
    again = reloaded(model, tmp_path)
    again.tie_weights()
    third = reloaded(copy.deepcopy(again), tmp_path)  # over the files that it came from
    for each in (again, third):
        assert is_tied(each)
        assert_same_model(each, model)
    assert_generates_the_same(third, model)
    half = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16, device_map="auto")
    assert_same_bits(half.state_dict(), again.half().state_dict())
    assert small_models.logits(half, TOKENS).dtype == torch.float16


@torch.no_grad()
def test_other_heads_take_the_packed_body(tmp_path):
    model = quantized("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    body = AutoModel.from_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert type(classifier.score) is nn.Linear
    for each in (body, classifier.model):
        assert_same_bits(each(TOKENS)[0], model.model(TOKENS)[0])
    body.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"needs lm_head\.weight, which the saved LlamaModel"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_dense_model_with_the_same_config_stays_dense(tmp_path):
    model = quantized("llama")
    model.save_pretrained(tmp_path / "packed")
    dense = AutoModelForCausalLM.from_config(model.config).eval()
    again = reloaded(dense, tmp_path / "dense")
    assert_same_model(again, dense)
    assert "torch_cpuops" not in again.config.to_json_string()


def test_lora_on_a_loaded_model(tmp_path):
    base = reloaded(quantized("llama", tie_word_embeddings=True), tmp_path / "base")
    untuned = small_models.logits(base, TOKENS)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", r=2))
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=1, learning_rate=0.1, activation_checkpointing=True, use_cpu=True
    )
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    transformers.Trainer(model, settings, train_dataset=data).train()
    tuned = small_models.logits(model.eval(), TOKENS)
    assert (tuned - untuned).norm() > 0.05 * untuned.norm()

    adapted = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")  # it names its base
    assert_near(small_models.logits(adapted, TOKENS), tuned)  # peft's own weights may be unaligned
    adapted.save_pretrained(tmp_path / "adapter")
    assert all("lora_" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))

    dequantize(model)
    merged = model.merge_and_unload()
    again = reloaded(merged, tmp_path / "merged")
    assert "torch_cpuops" not in (tmp_path / "merged/config.json").read_text()
    assert_same_bits(again.state_dict(), merged.state_dict())


@pytest.mark.parametrize(
    ("name", "pre"),
    [
        ("llama", "llama-bpe"),
        ("llama", "smollm"),
        ("qwen2", "qwen2"),
        ("qwen2", "deepseek-r1-qwen"),
        ("qwen3", "deepseek-r1-qwen"),
        ("qwen35", "qwen35"),
    ],
)
def test_the_tokenizer(name, pre, tmp_path):
    keys = {"general.architecture": name, "tokenizer.chat_template": CHAT_TEMPLATE}
    metadata = pair_metadata(pre) | keys
    tokenizer = cpuops.load_gguf_tokenizer(Contents(metadata).write(tmp_path / "model.gguf"))
    pair(name)[0].config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    again = AutoTokenizer.from_pretrained(tmp_path)
    texts = [*MORE_TEXTS, "<|im_start|>e\u0301<|eot_id|>"]
    ids = tokenizer(texts).input_ids
    assert again(texts).input_ids == ids
    assert again.decode(ids) == tokenizer.decode(ids)
    assert (again.chat_template, again.eos_token) == (tokenizer.chat_template, "<|eot_id|>")
    assert again.chat_template.endswith(CHAT_TEMPLATE)


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_callers_state_dict_is_the_one_saved(tmp_path, is_packed):
    model = fresh("qwen3")
    if not is_packed:
        dequantize(model)
    doubled = 2 * model.model.norm.weight.detach()
    state = model.state_dict() | {"model.norm.weight": doubled}
    assert_same_bits(reloaded(model, tmp_path, state_dict=state).model.norm.weight, doubled)
