"""`save_gguf` against the files that `tiny_models` builds by hand, and that llama.cpp ran."""

import copy
import dataclasses
import functools

import peft
import pytest
import torch

import torch_cpuops as cpuops
from torch_cpuops import load_gguf, load_gguf_tokenizer, save_gguf

from .comparing import logits_of, relative_error
from .families import FAMILIES, original
from .record_families import llama_cpp_logits
from .record_llama_cpp import MORE_TEXTS, RECIPES
from .saved import keys_of, tensors_of, tiny_tokenizer, types_of, values_of
from .tiny_models import PROMPT, Recipe, TinyModel
from .vocabulary import CHAT_TEMPLATE, TOKENS

K_QUANTS = ("Q4_K", "Q6_K", "Q5_0", "Q8_0", "IQ4_XS")
PLAIN = {
    "llama": dataclasses.replace(RECIPES["llama-biases"], matrix_type=K_QUANTS),
    "llama3": RECIPES["llama3-tied"],
    "qwen2": RECIPES["qwen2"],
    "qwen3": Recipe("qwen3", K_QUANTS, yarn=True, tied=True),
    "qwen3moe": Recipe("qwen3moe", K_QUANTS),
    "qwen35, heads share blocks": Recipe("qwen35", "Q4_K"),
    "qwen35moe": Recipe("qwen35moe", "Q4_0", side_type="Q8_0"),
}
TERNARY = [name for name, recipe in RECIPES.items() if name.startswith(("qwen3-", "qwen35-"))]
tiny = functools.cache(TinyModel)


@functools.cache
def _dense(name):
    return tiny(PLAIN[name]).dense()


def dense(name):
    return copy.deepcopy(_dense(name))


def saved(model, path, format=None):
    save_gguf(model, tiny_tokenizer(), path, format)
    return path


def error_of(path, model):
    return relative_error(logits_of(load_gguf(path, activations="float")), logits_of(model))


def worst_weight(path, model):
    loaded = dict(load_gguf(path).named_parameters(remove_duplicate=False))
    return max(
        relative_error(loaded[name].detach().clone(), weight.detach().clone().float())
        for name, weight in model.named_parameters()
    )


@pytest.mark.parametrize("name", PLAIN)
def test_dense_and_loaded_models_give_the_hand_made_file(name, path, tmp_path):
    made = tiny(PLAIN[name]).contents.write(tmp_path / "original.gguf")
    expected, keys = tensors_of(made), keys_of(made)
    loaded = load_gguf(made)
    for model in (dense(name), loaded):
        found = tensors_of(saved(model, path))
        assert found.keys() - {"output.weight"} == expected.keys() - {"output.weight"}
        for key, tensor in expected.items():
            if model is loaded and tensor.tensor_type.name != "F32":
                assert found[key].tensor_type == tensor.tensor_type
                assert found[key].data.tobytes() == tensor.data.tobytes(), key
            else:
                values = values_of(tensor)
                torch.testing.assert_close(values_of(found[key]).view_as(values), values)
        written = keys_of(path)
        for key, value in keys.items():
            if key.startswith(PLAIN[name].architecture) and value and "interval" not in key:
                assert written[key] == value, key
    assert found.keys() == expected.keys()


@pytest.mark.parametrize("name", TERNARY)
def test_ternary_and_rotated_models_keep_their_bits(name, path):
    model = load_gguf(tiny(RECIPES[name]).contents.write(path))
    again = load_gguf(saved(model, path))
    before, after = model.state_dict(), again.state_dict()
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key], after[key]) for key in before if "blocks" in key)
    assert relative_error(logits_of(again), logits_of(model)) < 1e-5


@pytest.mark.parametrize("format", [None, "F32"])
def test_a_rotated_matrix_of_floats_in_the_files_order(format, path):
    recipe = Recipe(matrix_type="F16", rotation_block=256, grouped=False)
    model = load_gguf(tiny(recipe).contents.write(path))
    assert isinstance(model.model.layers[0].linear_attn.out_proj, torch.nn.Sequential)
    assert error_of(saved(model, path, format), model) < 1e-5


@pytest.mark.parametrize("format", [None, "Q4_K_M"])
@pytest.mark.parametrize("name", [*PLAIN, *TERNARY])
def test_llama_cpp_runs_them(name, format, path):
    pytest.importorskip("llama_cpp")
    if name in PLAIN:
        model = dense(name)
    else:
        model = load_gguf(tiny(RECIPES[name]).contents.write(path), activations="float")
    if format and name.endswith("moe"):
        # With every expert active, rounded activations cannot change the routing.
        model.config.num_experts_per_tok = model.config.num_experts
        for layer in model.model.layers:
            layer.mlp.gate.top_k = model.config.num_experts
    saved(model, path, format)
    expected = load_gguf(path, activations="float") if format else model
    is_rounded = format or name in TERNARY  # llama.cpp then rounds the activations too.
    error = relative_error(llama_cpp_logits(path), logits_of(expected))
    assert error < (0.08 if is_rounded else 0.003)


@pytest.mark.parametrize(
    ("dtype", "format", "expected"),
    [
        (torch.bfloat16, None, "BF16"),
        (torch.float16, None, "F16"),
        (torch.float32, "F16", "F16"),
        (torch.bfloat16, "R8", "Q8_0"),
        (torch.float32, "Q4_0", "Q4_0"),
    ],
)
def test_matrices_take_the_format_and_all_else_is_f32(dtype, format, expected, path):
    types = types_of(saved(dense("qwen35moe").to(dtype), path, format))
    for name, kind in types.items():
        is_matrix = name.endswith("weight") and not any(x in name for x in ("norm", "inp", "conv"))
        assert kind == (expected if is_matrix else "F32"), name


def test_a_mixture_gives_the_blocks_that_quantize_does(path, tmp_path):
    model = dense("qwen2")
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    direct = tensors_of(saved(model, path, "Q4_K_M"))
    assert {x.tensor_type.name for x in direct.values()} == {"F32", "Q4_K", "Q6_K"}
    assert keys_of(path)["general.file_type"] == 15
    cpuops.quantize(model, "Q4_K_M")
    for format in (None, "Q4_K_M", "Q8_0"):
        packed = tensors_of(saved(model, tmp_path / "packed.gguf", format))
        assert all(x.data.tobytes() == packed[name].data.tobytes() for name, x in direct.items())
    assert set(types_of(saved(model, path, "Q4_0")).values()) == {"F32", "Q4_0", "Q4_K"}


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", torch.bfloat16), ("qwen35, heads share blocks", torch.float32)]
)
def test_r8_is_written_as_q8_0(name, dtype, path):
    model = dense(name).to(dtype)
    cpuops.quantize(model, activations="float")
    assert model.lm_head.format == "R8"
    assert set(types_of(saved(model, path)).values()) <= {"F32", "BF16", "Q8_0"}
    assert types_of(path)["output.weight"] == "Q8_0"
    assert worst_weight(path, model.float()) < 0.01


def test_heads_that_share_a_block_are_written_in_8_bits(path):
    model = dense("qwen35, heads share blocks")
    cpuops.quantize(model, "Q6_K", activations="float")
    types = types_of(saved(model, path))
    assert (types["blk.0.ssm_out.weight"], types["blk.0.attn_qkv.weight"]) == ("Q8_0", "Q6_K")
    assert worst_weight(path, model) < 0.01


def test_the_tokenizer_and_the_generation_settings_go_along(path):
    model, ends = dense("qwen3"), [TOKENS.index("<|im_end|>"), TOKENS.index("<|endoftext|>")]
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    model.generation_config.update(**settings, eos_token_id=ends, suppress_tokens=[7])
    tokenizer = load_gguf_tokenizer(saved(model, path))
    assert tokenizer.chat_template == CHAT_TEMPLATE
    assert tokenizer(MORE_TEXTS).input_ids == tiny_tokenizer()(MORE_TEXTS).input_ids
    generation = load_gguf(path).generation_config
    assert {name: getattr(generation, name) for name in settings} == settings
    assert (generation.eos_token_id, generation.suppress_tokens) == (ends, [7])


def adapted(model, scale=0.05, **options):
    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "r": 4} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += scale * torch.randn_like(weight)
    return model


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"lora_bias": True}),
        ("qwen2", {"use_dora": True, "modules_to_save": ["norm"]}),
        ("qwen2", {"trainable_token_indices": PROMPT[0, :4].tolist()}),
        ("tied", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("tied", {"trainable_token_indices": PROMPT[0, :4].tolist()}),
        ("qwen3moe", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_an_adapter_is_merged_into_the_file_alone(name, options, path):
    model = dense("qwen3" if name == "tied" else name)
    if name == "tied":
        model.config.tie_word_embeddings = True
        model.tie_weights()
    if "lora_bias" in options:
        options = options | {"target_modules": ["q_proj", "down_proj"]}
    base = logits_of(model)
    model = adapted(model, **options)
    before, state = logits_of(model), copy.deepcopy(model.state_dict())
    assert relative_error(before, base) > 0.02
    assert error_of(saved(model, path), model) < 1e-4
    assert torch.equal(logits_of(model), before)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with model.disable_adapter():
        assert error_of(saved(model, path), model) < 1e-4


def test_an_adapter_that_is_merged_already_counts_once(path):
    model = adapted(dense("qwen2"))
    model.merge_adapter()
    assert error_of(saved(model, path), model) < 1e-4


@pytest.mark.parametrize("recipe", [PLAIN["qwen35, heads share blocks"], RECIPES["qwen3-rotated"]])
def test_an_adapter_on_packed_layers(recipe, path):
    base = tiny(recipe).contents.write(path.with_stem("base"))
    before = logits_of(model := adapted(load_gguf(base)))
    saved(model, path)
    assert torch.equal(logits_of(model), before)
    merged = model.merge_and_unload()
    assert worst_weight(path, merged) < 1e-5 and worst_weight(base, merged) > 0.1


@pytest.mark.parametrize("how", ["adapter", "merged", "dense"])
def test_a_format_does_not_round_a_fine_tune_away(how, path):
    stock = tiny(Recipe("qwen3", "F16")).dense()
    model = load_gguf(saved(stock, path, "Q4_0"), activations="float", packed=how != "dense")
    base, model = logits_of(model), adapted(model, 0.003, target_modules=["up_proj", "v_proj"])
    change = logits_of(model) - base
    with pytest.warns(UserWarning, match="4 matrices, such as 'blk.0.attn_v.weight', are written"):
        saved(model.merge_and_unload() if how == "merged" else model, path, "Q4_0")
    found = logits_of(load_gguf(path, activations="float")) - base
    assert 0.8 < (found * change).sum() / change.square().sum() < 1.2
    assert types_of(path)["blk.0.ffn_gate.weight"] == "Q4_0"


def test_patched_and_compiled_models(path, tmp_path):
    expected = saved(model := dense("qwen35moe"), tmp_path / "plain.gguf").read_bytes()
    cpuops.patch(model)
    assert saved(torch.compile(model, backend="eager"), path).read_bytes() == expected


@pytest.mark.parametrize("name", [name for name in FAMILIES if "," not in name or "gemma4" in name])
def test_each_family_is_written_packed_and_again_as_it_was_loaded(name, path, tmp_path):
    model = copy.deepcopy(original(name))
    cpuops.quantize(model, "Q8_0", activations="float")
    first = tensors_of(saved(model, path))
    assert first["token_embd.weight"].tensor_type.name == "Q8_0"
    assert error_of(path, model) < 1e-4
    again = tensors_of(saved(load_gguf(path), tmp_path / "again.gguf"))
    assert again.keys() == first.keys()
    assert all(x.data.tobytes() == again[key].data.tobytes() for key, x in first.items())


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_runs_each_family_in_blocks(name, path):
    pytest.importorskip("llama_cpp")
    found = llama_cpp_logits(saved(original(name), path, "Q8_0"))
    assert relative_error(found, logits_of(load_gguf(path, activations="float"))) < 0.08
