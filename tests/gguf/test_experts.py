"""Mixtures of experts give the dense model's logits, or are refused by name."""

import copy
import functools
import itertools
import re

import numpy as np
import pytest
import torch

from tests.models.small_models import native_calls
from torch_cpuops.gguf import load_gguf, reader
from torch_cpuops.packed import PackedExperts, matrix
from torch_cpuops.runtime import Sampling
from torch_cpuops.transformers import PrefixCache, engine_on

from . import variants
from .comparing import logits_of, relative_error
from .tiny_models import EXPERT_FFN, EXPERTS, HIDDEN, PROMPT, Recipe, TinyModel
from .writer import RawTensor

QWEN3 = Recipe("qwen3moe", "Q8_0", tied=True, stack_types=("Q8_0", "Q8_0", "Q8_0"))
QWEN35 = Recipe("qwen35moe", "Q4_K", value_heads=4, delta_head_size=64, attention_first=True)


@functools.cache
def built(recipe):
    tiny = TinyModel(recipe)
    if recipe.attention_first:
        variants.list_recurrent_layers(tiny.contents)
    return tiny.contents, tiny.dense()


def contents_of(recipe):
    return copy.deepcopy(built(recipe)[0])


def error_of(model, recipe):
    return relative_error(logits_of(model), logits_of(built(recipe)[1]))


def with_stacks(*types):
    return Recipe("qwen3moe", "Q4_0", stack_types=types)


def formats_of(model):
    experts = model.model.layers[1].mlp.experts
    return [stack.format for stack in experts.stacks]


@pytest.mark.parametrize("recipe", [QWEN3, QWEN35], ids=lambda recipe: recipe.architecture)
def test_packed_experts_run_and_generate_as_the_dense_model(path, recipe):
    model = load_gguf(contents_of(recipe).write(path), activations="float")
    dense = built(recipe)[1]
    assert type(model) is type(dense)
    with native_calls() as calls:
        logits = logits_of(model)
    assert calls["packed_experts"] == 2
    assert relative_error(logits, logits_of(dense)) < 1e-4

    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    expected = dense.generate(PROMPT, **options)
    assert torch.equal(model.generate(PROMPT, **options), expected)
    stream = engine_on(PrefixCache(model, 0)).stream(PROMPT[0].tolist(), Sampling())
    with native_calls() as calls:
        assert list(itertools.islice(stream, 4)) == expected[0, -4:].tolist()
    assert calls["program"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_activations(path, dtype):
    model = load_gguf(contents_of(QWEN3).write(path), dtype=dtype)
    assert model.model.layers[0].mlp.experts.activations == "int8"
    found, expected = logits_of(model), logits_of(built(QWEN3)[1])
    # The median, since rounding can send a token to another expert.
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


def test_each_stack_has_its_own_format(path):
    recipe = with_stacks("TQ1_0", "MXFP4", "Q5_K")
    model = load_gguf(contents_of(recipe).write(path), activations="float")
    assert formats_of(model) == ["PQ2_0", "MXFP4", "Q5_K"]
    assert error_of(model, recipe) < 1e-4


def test_ternary_experts_stay_packed_as_ternary_layers_do(path):
    recipe = with_stacks("PQ2_0", "Q2_0", "PQ2_0")
    model = load_gguf(contents_of(recipe).write(path), activations="float", packed=False)
    assert formats_of(model) == ["PQ2_0"] * 3
    assert error_of(model, recipe) < 1e-4


def test_a_type_without_a_kernel_is_rounded(path):
    recipe = with_stacks("Q2_0", "IQ3_S", "Q4_0")
    with pytest.warns(UserWarning, match="no kernel for IQ3_S"):
        model = load_gguf(contents_of(recipe).write(path), activations="float")
    assert formats_of(model) == ["PQ2_0", "Q8_0", "Q4_0"]
    assert error_of(model, recipe) < 0.02


@pytest.mark.parametrize("packed", [True, False])
def test_every_variant_at_once(tmp_path, packed):
    contents = contents_of(QWEN35)
    del contents.metadata["qwen35moe.attention.recurrent_layers"]
    for rewrite in ("merge_stacks", "merge_delta_net", "fuse_qkv", "as_ollama"):
        getattr(variants, rewrite)(contents)
    contents.metadata |= {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    contents.tensors["blk.2.ffn_up_exps.weight"] = RawTensor((2, 7, 99), 999, np.ones(5, np.uint8))
    contents.tensors["blk.0.ffn_gate_inp_shexp.weight"].shape = (1, HIDDEN)
    first, *_ = variants.write_parts(variants.split(contents), tmp_path)
    model = load_gguf(first, activations="float", packed=packed)
    assert isinstance(model.model.layers[0].mlp.experts, PackedExperts) == packed
    assert error_of(model, QWEN35) < 1e-4


def test_float_stacks_are_dense_and_trainable(path):
    recipe = with_stacks("F32", "F16", "BF16")
    model = load_gguf(contents_of(recipe).write(path), activations="float")
    assert model.model.layers[0].mlp.experts.gate_up_proj.requires_grad
    assert error_of(model, recipe) < 1e-4


def test_a_float_stack_makes_only_its_own_layer_dense(path):
    contents, name = contents_of(QWEN3), "blk.0.ffn_down_exps.weight"
    expected = built(QWEN3)[1].model.layers[0].mlp.experts
    contents.tensors[name] = RawTensor.of_floats(expected.down_proj.detach())
    with pytest.warns(UserWarning, match=r"'blk.0.ffn_gate_exps.weight'.* 1.4 MB .* 5.2 MB"):
        model = load_gguf(contents.write(path), activations="float")
    assert torch.equal(model.model.layers[0].mlp.experts.gate_up_proj, expected.gate_up_proj)
    assert formats_of(model) == ["Q8_0"] * 3
    assert error_of(model, QWEN3) < 1e-4


def test_each_expert_is_packed_before_the_next_is_read(path, monkeypatch):
    contents, events, pack = contents_of(QWEN3), [], matrix.pack
    variants.merge_stacks(contents)

    def reading(stream, tensor, *options):
        weights = reader.read_tensor(stream, tensor, *options)
        if "_exps" in tensor.name:
            events.append(weights.data.numel())
        return weights

    monkeypatch.setattr("torch_cpuops.gguf.model.read_tensor", reading)
    monkeypatch.setattr(matrix, "pack", lambda *args: events.append("pack") or pack(*args))
    load_gguf(contents.write(path))
    embedding, expert = ["pack"], [EXPERT_FFN * HIDDEN // 32 * 34, "pack"]
    assert events == embedding + expert * (2 * 3 * EXPERTS)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("expert_gating_func", 2),
        ("expert_weights_scale", 2.5),
        ("expert_weights_norm", False),
        ("expert_group_count", 4),
        ("expert_shared_feed_forward_length", 256),
        ("experts_per_group", 2),
        ("swiglu_clamp_exp", [7.0, 7.0]),
        ("leading_dense_block_count", 1),
        ("expert_count", 0),
        ("expert_count", 4097),
        ("expert_used_count", EXPERTS + 1),
        ("expert_feed_forward_length", 1 << 21),
    ],
)
def test_other_arithmetic_and_counts_are_refused(path, key, value):
    contents = contents_of(QWEN3)
    contents.metadata[f"qwen3moe.{key}"] = value
    with pytest.raises(ValueError, match=re.escape(f"model.gguf: key 'qwen3moe.{key}'")):
        load_gguf(contents.write(path))


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("ffn_up_exps.weight", None, "is missing"),
        ("ffn_down_exps.weight", (EXPERTS, 2, 32), r"has shape \[5, 2, 32\].*\[5, 256, 512\]"),
        ("ffn_gate_up_exps.weight", (EXPERTS, 2, 32), "has no place"),  # beside gate and up
        ("ffn_down_exps.scale", (EXPERTS,), "scales a Q8_0 matrix"),
        ("exp_probs_b.bias", (EXPERTS,), "has no place"),
    ],
)
def test_other_tensors_are_refused(path, name, shape, cause):
    contents = contents_of(QWEN3)
    contents.tensors.pop(f"blk.1.{name}", None)
    if shape:
        contents.tensors[f"blk.1.{name}"] = RawTensor.of_floats(np.ones(shape))
    with pytest.raises(ValueError, match=f"tensor 'blk.1.{name}' {cause}"):
        load_gguf(contents.write(path))


def test_a_nan_in_the_last_expert_is_refused(path):
    contents = contents_of(QWEN3)
    contents.tensors["blk.1.ffn_up_exps.weight"].data[-1, :2] = 255
    with pytest.raises(ValueError, match=r"'blk.1.ffn_up_exps.weight': it holds a NaN"):
        load_gguf(contents.write(path))


def test_other_matrices_may_be_rotated_but_not_experts(path):
    recipe = Recipe("qwen3moe", rotation_block=128)
    contents = contents_of(recipe)
    assert error_of(load_gguf(contents.write(path), activations="float"), recipe) < 1e-4
    contents.metadata["prism.hadamard.weight_names"].append("blk.0.ffn_up_exps.weight")
    with pytest.raises(ValueError, match=r"'blk.0.ffn_up_exps.weight', which cannot be rotated"):
        load_gguf(contents.write(path))
