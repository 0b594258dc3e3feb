"""Loaded models against an independently built dense model, and against llama.cpp."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.transformers.generation.models import planned
from torch_cpuops.gguf import load_gguf
from torch_cpuops.transformers import growing_cache
from torch_cpuops.transformers.generation.generate import plan_of

from .comparing import logits_of, relative_error
from .encoders import FLOAT_TYPES, KERNEL_TYPES, TERNARY_TYPES
from .record_llama_cpp import QKV, RECIPES, RECORDINGS
from .tiny_models import PROMPT, Recipe, TinyModel
from .writer import RawTensor

VERSION_2 = Recipe(rotation_block=128, tied=True)
MORE_RECIPES = {
    "one value head to a key head": dataclasses.replace(VERSION_2, value_heads=2),
    "value heads smaller than a block": Recipe(value_heads=8, delta_head_size=32),
    "qwen35 with yarn": Recipe(yarn=True),
    "Q8_0 tied embedding": dataclasses.replace(VERSION_2, embedding_type="Q8_0"),
    "dense matrices": Recipe(matrix_type="F16"),
    "dense matrices, tiled": Recipe(matrix_type="BF16", rotation_block=256, grouped=False),
    **{f"{name} side tensors": Recipe(side_type=name) for name in FLOAT_TYPES},
    **{name: Recipe(matrix_type=name, binary=name == "Q1_0") for name in TERNARY_TYPES},
    "every format, qwen35": Recipe(matrix_type=KERNEL_TYPES, side_type="Q4_K"),
    "every format, llama": Recipe("llama", KERNEL_TYPES[::-1], tied=True),
    "rotated formats": dataclasses.replace(VERSION_2, matrix_type=("Q4_K", "PQ2_0", "Q5_0")),
    "ssm_out in blocks of two heads": Recipe(matrix_type="Q4_K"),
    "ssm_out in four blocks a head": Recipe(matrix_type="Q4_0", tied=True),
    "llama with some biases": Recipe("llama", "Q4_0", biases=(*QKV, "ffn_up")),
    "dense llama": Recipe("llama", "F16", biases=QKV, tied=True),
}


@pytest.mark.parametrize("name", RECIPES | MORE_RECIPES)
def test_matches_the_dense_model(path, name):
    tiny = TinyModel((RECIPES | MORE_RECIPES)[name])
    dense = tiny.dense()
    model = load_gguf(tiny.contents.write(path), activations="float", packed=True)
    assert isinstance(model, type(dense))
    assert relative_error(logits_of(model), logits_of(dense)) < 1e-4


@pytest.mark.parametrize("name", RECIPES)
def test_matches_llama_cpp(path, name):
    recorded = torch.from_numpy(np.load(RECORDINGS / "logits.npz")[name]).float()
    model = load_gguf(TinyModel(RECIPES[name]).contents.write(path))
    assert relative_error(logits_of(model), recorded) < 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(path, dtype):
    tiny = TinyModel(VERSION_2)
    model = load_gguf(tiny.contents.write(path), dtype=dtype)
    assert model.dtype == model(PROMPT).logits.dtype == dtype
    assert relative_error(logits_of(model), logits_of(tiny.dense())) < 0.05


def test_prediction_layers_are_skipped(path, contents):
    expected = logits_of(load_gguf(contents.write(path)))
    contents.metadata |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    contents.metadata["prism.hadamard.weight_names"].append("blk.2.ffn_up.weight")
    for name, type_id in (("ffn_up", 42), ("nextn.eh_proj", 12), ("nextn.enorm", 999)):
        contents.tensors[f"blk.2.{name}.weight"] = RawTensor((7, 99), type_id, np.ones(5, np.uint8))
    assert torch.equal(logits_of(load_gguf(contents.write(path))), expected)


@pytest.mark.parametrize("integer_type", [np.int8, np.int16, np.int64])
def test_signs_of_any_integer_type_and_another_alignment(path, contents, integer_type):
    expected = logits_of(load_gguf(contents.write(path)))
    key = "prism.hadamard.sign_values"
    contents.metadata[key] = np.array(contents.metadata[key], integer_type)
    contents.metadata["general.alignment"] = 256
    assert torch.equal(logits_of(load_gguf(contents.write(path))), expected)


@pytest.mark.parametrize(
    "options", [{"dtype": torch.int8}, {"activations": "int4"}, {"packed": "no"}, {"packed": None}]
)
def test_bad_arguments(path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        load_gguf(path, **options)


@pytest.mark.parametrize("name", RECIPES | MORE_RECIPES)
@torch.inference_mode()
def test_the_plans_steps_match_the_dense_model(path, name):
    tiny = TinyModel((RECIPES | MORE_RECIPES)[name])
    model = load_gguf(tiny.contents.write(path), activations="float", packed=True)
    plan, cache = plan_of(model), growing_cache(model.config)
    with planned() as counts:
        steps = [plan(input_ids=token, cache=cache).logits for token in PROMPT.split(1, dim=1)]
    assert counts.layers == 2 * len(steps)
    assert relative_error(torch.cat(steps, dim=1)[0], logits_of(tiny.dense())) < 1e-4
