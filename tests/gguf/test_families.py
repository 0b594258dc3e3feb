"""Each family's files beside llama.cpp's converter and its logits, in both directions."""

import functools
import json
import pickle
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

from torch_cpuops import PackedEmbedding, PackedExperts, load_gguf, save_gguf
from torch_cpuops.commands.cli import main
from torch_cpuops.transformers import describe_plan

from .comparing import logits_of, relative_error
from .families import FAMILIES, LAST, ORIGINAL_CONTEXT, WINDOW, original, tiny_model
from .family_variants import VARIANTS, changed
from .record_families import digests, llama_cpp_logits, read_back
from .record_llama_cpp import RECORDINGS
from .saved import tiny_tokenizer
from .tiny_models import PROMPT
from .writer import Contents, RawTensor

CONVERTED = json.loads((RECORDINGS / "family_files.json").read_text())
LOGITS = np.load(RECORDINGS / "family_logits.npz")
# The recordings are float16, and so is llama.cpp's table for GELU.
ROUNDING = 2e-3
# llama.cpp's converter writes these, and its models never read them.
IDLE_KEYS = "vocab_size", "rope_pattern", "yarn_attn_factor"


def save(model, path, format="F32"):
    save_gguf(model, tiny_tokenizer(), path, format)
    return path


@functools.cache
def saved(name):
    with tempfile.TemporaryDirectory() as folder:
        return read_back(save(original(name), Path(folder, "model.gguf")))


@functools.cache
def converted(name):
    """The converter's file: its own keys, and tensors that have its digests."""
    tensors, expected = dict(saved(name).tensors), CONVERTED[name]["tensors"]
    for merged in [each for each in expected if "gate_up_exps" in each]:
        halves = [tensors.pop(merged.replace("gate_up", part)) for part in ("gate", "up")]
        values = [half.data.view(np.float32).reshape(half.shape) for half in halves]
        tensors[merged] = RawTensor.of_floats(np.concatenate(values, axis=1))
    contents = Contents(CONVERTED[name]["keys"], tensors)
    assert digests(contents) == expected
    return contents


def from_llama_cpp(logits, name):
    return relative_error(logits[-LAST:], torch.from_numpy(LOGITS[name]).float())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_converted_file_gives_llama_cpps_logits(path, name):
    logits = logits_of(load_gguf(converted(name).write(path)))
    assert from_llama_cpp(logits, name) < ROUNDING
    assert relative_error(logits, logits_of(original(name))) < 1e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_a_saved_file_has_the_converters_keys(name):
    ours, layers = saved(name).metadata, original(name).config.num_hidden_layers
    for key, value in converted(name).metadata.items():
        if not key.endswith((*IDLE_KEYS, "tokenizer.ggml.model")):
            assert ours[key] in (value, pytest.approx(value), layers * [value]), key


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_runs_a_saved_file(path, name):
    pytest.importorskip("llama_cpp")
    logits = llama_cpp_logits(save(original(name), path))
    assert relative_error(logits, logits_of(original(name))) < ROUNDING


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "NVFP4"])
def test_variants(path, name):
    family, change = VARIANTS[name]
    logits = logits_of(load_gguf(change(converted(family)).write(path)))
    assert from_llama_cpp(logits, name) < ROUNDING


def test_nvfp4_is_multiplied_by_its_scales(path):
    family, change = VARIANTS["NVFP4"]
    change(converted(family)).write(path)
    with pytest.warns(UserWarning, match="no kernel for NVFP4"):
        rounded = load_gguf(path, activations="float")
    for model in (rounded, load_gguf(path, packed=False)):
        assert from_llama_cpp(logits_of(model), "NVFP4") < 0.03  # Its activations are int8.


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi3", {"sliding_window": WINDOW}),
        (
            "gpt-oss",
            {"rope_parameters": FAMILIES["gpt-oss"][1]["rope_parameters"] | {"truncate": False}},
        ),
    ],
)
def test_keys_that_llama_cpp_ignores_give_the_original(path, name, settings):
    kind, usual = FAMILIES[name]
    model = tiny_model(kind, usual | settings)
    logits = logits_of(load_gguf(save(model, path)))
    assert relative_error(logits, logits_of(model)) < 1e-5
    assert relative_error(logits, logits_of(original(name))) > 1e-4


@torch.no_grad()
def test_an_answer_goes_on_past_phi3s_original_context(path, capsys):
    model, text = original("phi3, LongRoPE"), "hello there"
    tokens = prompt = tiny_tokenizer()(text, return_tensors="pt")["input_ids"]
    for _ in range(8):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    assert prompt.size(1) < ORIGINAL_CONTEXT < tokens.size(1) - 4
    main(["generate", str(save(model, path)), "-p", text, "--raw", "--temperature=0", "-n8"])
    assert capsys.readouterr().out == tiny_tokenizer().decode(tokens[0, prompt.size(1) :]) + "\n"


def quantized(contents):
    def rounded(name, tensor):
        if len(tensor.shape) == 1 or re.search("bias|gate_inp|conv.conv", name):
            return tensor
        kind = gguf.GGMLQuantizationType["MXFP4" if "_exps" in name else "Q8_0"]
        values = tensor.data.view(np.float32).reshape(tensor.shape)
        return RawTensor(tensor.shape, kind, gguf.quantize(values, kind))

    return changed(contents, tensors={n: rounded(n, x) for n, x in contents.tensors.items()})


@pytest.mark.parametrize(
    "name", ["gemma3", "gemma4, shared keys", "gemma4, experts", "gpt-oss", "mixtral", "lfm2"]
)
def test_a_packed_model(path, tmp_path, name):
    quantized(converted(name)).write(path)
    model, dense = load_gguf(path, activations="float"), load_gguf(path, packed=False)
    assert isinstance(model.get_input_embeddings(), PackedEmbedding)
    experts = [module for path, module in model.named_modules() if path.endswith(".experts")]
    assert all(isinstance(module, PackedExperts) for module in experts)
    assert name == "lfm2" or not describe_plan(model).left

    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    answer = model.generate(PROMPT, **options)
    with torch.no_grad():
        expected = dense(answer.sequences[:, :-1]).logits[0, -3:]
    assert relative_error(torch.cat(answer.logits), expected) < 1e-4

    model.save_pretrained(tmp_path / "folder")
    for copy in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder"),
        pickle.loads(pickle.dumps(model)),
        load_gguf(save(model, tmp_path / "again.gguf", None), activations="float"),
    ):
        assert relative_error(logits_of(copy), logits_of(model)) < 1e-5


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "rope.global.freq_base", 1e6),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "attention.sliding_window_pattern", [True]),
        ("gemma3, no windows", "rope.scaling.attn_factor", 2.0),
        ("gemma4, shared keys", "attention.shared_kv_layers", 1),
        ("gemma4, shared keys", "attention.shared_kv_layers", 9),
        ("gemma4, shared keys", "attention.sliding_window_pattern", [True, False, True, True]),
        ("gemma4, shared keys", "attention.head_count_kv", [2, 2, 1, 2]),
        ("gemma4, shared keys", "attention.head_count_kv", [0, 2, 0, 2]),
        ("gemma4, shared keys", "feed_forward_length", [96, 192, 96, 192]),
        ("gemma4, experts", "rope.dimension_count_swa", 8),
        ("gemma4, experts", "expert_gating_func", 2),
        ("ministral3", "expert_count", 8),
        ("ministral3", "rope.scaling.attn_factor", 2.0),
        ("mixtral", "expert_weights_scale", 2.0),
        ("gpt-oss", "rope.freq_base_swa", 100.0),
        ("phi3", "rope.scaling.factor", 2.0),
        ("smollm3", "attention.rope_pattern", [True, False, True, False]),
        ("granite", "rope.scaling.finetuned", False),
        ("granite", "expert_count", 8),
        ("lfm2", "attention.sliding_window", WINDOW),
    ],
)
def test_other_arithmetic_is_refused(path, name, key, value):
    with pytest.raises(ValueError, match=re.escape(f".{key}'")):
        load_gguf(changed(converted(name), {key: value}).write(path))


@pytest.mark.parametrize(
    ("name", "tensor", "values", "cause"),
    [
        ("gemma4, experts", "rope_freqs.weight", None, "is missing"),
        ("gemma4, experts", "rope_freqs.weight", np.arange(1, 17), "must hold ones"),
        ("phi3, LongRoPE", "rope_factors_long.weight", None, "is missing"),
        ("phi3, LongRoPE", "rope_factors_short.weight", np.ones(8), "must hold 6"),
        ("gpt-oss", "output.weight", None, "is missing"),
        ("gpt-oss", "blk.1.ffn_up_exps.bias", None, "is missing"),
        ("mixtral", "blk.0.ffn_up_exps.scale", np.ones(1), r"has shape \[1\]; expected \[4\]"),
        ("mixtral", "token_embd.scale", np.ones(1), "has no place"),
    ],
)
def test_other_tensors_are_refused(path, name, tensor, values, cause):
    tensors = {tensor: None if values is None else RawTensor.of_floats(values)}
    with pytest.raises(ValueError, match=f"tensor '{tensor}' {cause}"):
        load_gguf(changed(converted(name), tensors=tensors).write(path))


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("mistral", "sliding_window", WINDOW),
        ("gemma3", "query_pre_attn_scalar", 12),
        ("smollm3", "no_rope_layers", [1, 0, 1, 0]),
        ("gpt-oss", "swiglu_limit", 5.0),
    ],
)
def test_what_no_key_holds_is_not_saved(path, name, field, value):
    kind, settings = FAMILIES[name]
    with pytest.raises(ValueError, match=f"config's {field} is"):
        save(tiny_model(kind, settings | {field: value}), path)
    assert not path.exists()


def test_the_rows_of_gemma4s_embeddings_for_each_layer_count_only_if_it_has_them(path):
    more = {"vocab_size_per_layer_input": 300}
    kind, settings = FAMILIES["gemma4, experts"]
    save(tiny_model(kind, settings | more), path)
    assert digests(read_back(path)) == digests(saved("gemma4, experts"))
    with pytest.raises(ValueError, match=r"per_layer_token_embd\.weight' has shape"):
        save(tiny_model(kind, FAMILIES["gemma4, shared keys"][1] | more), path)


def test_a_tensor_for_each_expert_is_refused(path):
    """As in the first files of Mixtral."""
    stack = (contents := converted("mixtral")).tensors[name := "blk.0.ffn_gate_exps.weight"]
    experts = stack.data.view(np.float32).reshape(stack.shape)
    each = {f"blk.0.ffn_gate.{i}.weight": RawTensor.of_floats(x) for i, x in enumerate(experts)}
    with pytest.raises(ValueError, match=f"tensor '{name}' is missing"):
        load_gguf(changed(contents, tensors=each | {name: None}).write(path))
