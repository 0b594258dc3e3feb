"""Other ways to store a model give the dense model's logits, or are refused by name."""

import copy
import re

import numpy as np
import pytest
import torch

from torch_cpuops.gguf import load_gguf

from . import variants
from .comparing import logits_of, relative_error
from .record_llama_cpp import QKV
from .tiny_models import HEAD_SIZE, LLAMA3_ROPE, Recipe, TinyModel
from .writer import RawTensor

QWEN35 = Recipe(matrix_type="Q4_K", side_type="Q6_K")
SWAPPED = Recipe(matrix_type="Q5_0", attention_first=True)
VARIANTS = {
    "merged": (QWEN35, variants.merge_delta_net),
    "merged and rotated": (Recipe(rotation_block=128), variants.merge_delta_net),
    "fused qwen35": (QWEN35, variants.fuse_qkv),
    "fused qwen3": (Recipe("qwen3", "TQ2_0"), variants.fuse_qkv),
    "fused qwen2": (Recipe("qwen2", "Q4_0", biases=QKV), variants.fuse_qkv),
    "fused llama": (Recipe("llama", "Q6_K", biases=QKV), variants.fuse_qkv),
    "recurrent layers": (SWAPPED, variants.list_recurrent_layers),
    "Ollama": (SWAPPED, variants.as_ollama),
}


@pytest.fixture(scope="module")
def llama():
    return TinyModel(Recipe("llama", "Q4_0"))


@pytest.mark.parametrize("name", VARIANTS)
def test_matches_the_dense_model(tmp_path, name):
    recipe, rewrite = VARIANTS[name]
    tiny = TinyModel(recipe)
    before = {*tiny.contents.tensors, *tiny.contents.metadata}
    rewrite(tiny.contents)
    assert {*tiny.contents.tensors, *tiny.contents.metadata} - before
    model = load_gguf(tiny.contents.write(tmp_path / "sha256-0123"), activations="float")
    assert relative_error(logits_of(model), logits_of(tiny.dense())) < 1e-4


def test_llama_3s_factors_become_its_rope_parameters(path):
    tiny = TinyModel(Recipe("llama", llama3_rope=True))
    model = load_gguf(tiny.contents.write(path))
    assert model.config.rope_parameters == pytest.approx(LLAMA3_ROPE | {"rope_theta": 5e4})
    frequencies = (each.model.rotary_emb.inv_freq for each in (model, tiny.dense()))
    torch.testing.assert_close(*frequencies, rtol=1e-6, atol=0)


@pytest.mark.parametrize("linear_factor", [1.0, 2.0])
def test_any_other_factors(path, llama, linear_factor):
    contents, dense = copy.deepcopy(llama.contents), llama.dense()
    factors = np.random.RandomState(0).uniform(0.5, 8, HEAD_SIZE // 2).astype(np.float32)
    contents.tensors["rope_freqs.weight"] = RawTensor.of_floats(factors)
    contents.metadata |= {"llama.rope.scaling.factor": linear_factor, "llama.context_length": 8}
    dense.model.rotary_emb.inv_freq /= torch.from_numpy(factors) * linear_factor
    model = load_gguf(contents.write(path), activations="float")
    assert relative_error(logits_of(model), logits_of(dense)) < 1e-4


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.sliding_window", 512),
        ("attention.causal", False),
        ("attention.head_count_kv", [2, 0]),
        ("attention.head_count", 6),
        ("rope.dimension_count", 32),
        ("rope.scale_linear", 4.0),
        ("logit_scale", 0.5),
    ],
)
def test_other_arithmetic_is_refused(path, llama, key, value):
    contents = copy.deepcopy(llama.contents)
    contents.metadata[f"llama.{key}"] = value
    with pytest.raises(ValueError, match=re.escape(f"'llama.{key}'")):
        load_gguf(contents.write(path))


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("rope_freqs.weight", np.ones(5), "must hold 32 positive"),
        ("rope_freqs.weight", np.zeros(32), "must hold 32 positive"),
        ("blk.0.attn_qkv.weight", np.ones((512, 256)), "has no place"),  # beside q, k and v
        ("blk.0.attn_qkv.bias", np.ones(511), r"has shape \[511\].*\[512\]"),
        ("blk.0.attn_q_norm.weight", np.ones(64), "has no place"),
        ("blk.0.attn_norm.bias", np.ones(256), "has no place"),
        ("output.bias", np.ones(267), "has no place"),
        ("v.blk.0.attn_q.weight", np.ones(4), "has no place"),
    ],
)
def test_other_tensors_are_refused(path, llama, name, values, cause):
    contents = copy.deepcopy(llama.contents)
    contents.tensors[name] = RawTensor.of_floats(values)
    with pytest.raises(ValueError, match=f"tensor '{name}' {cause}"):
        load_gguf(contents.write(path))


def test_qwen2_needs_its_biases(path):
    with pytest.raises(ValueError, match=r"tensor 'blk.0.attn_v.bias' is missing"):
        load_gguf(TinyModel(Recipe("qwen2", biases=QKV[:2])).contents.write(path))
