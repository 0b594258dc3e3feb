"""Loaded models against an independently built dense model, and against llama.cpp."""

import dataclasses

import numpy as np
import pytest
import torch

from torch_cpuops.gguf import load_gguf
from torch_cpuops.transformers import prepare_step
from torch_cpuops.transformers.growing_cache import growing_cache

from .encoders import FLOAT_TYPES, TERNARY_TYPES
from .record_llama_cpp import RECIPES, RECORDINGS
from .tiny_models import PROMPT, Recipe, TinyModel
from .writer import RawTensor

VERSION_2 = Recipe(rotation_block=128, tied=True)
MORE_RECIPES = {
    "one value head to a key head": dataclasses.replace(VERSION_2, value_heads=2),
    "value heads smaller than a block": Recipe(value_heads=8, delta_head_size=32),
    "qwen35 with yarn": Recipe(yarn=True),
    "dense tied embedding": dataclasses.replace(VERSION_2, embedding_type="Q8_0"),
    "dense matrices": Recipe(matrix_type="F16"),
    "dense matrices, tiled": Recipe(matrix_type="BF16", rotation_block=256, grouped=False),
    **{f"{name} side tensors": Recipe(side_type=name) for name in FLOAT_TYPES},
    **{name: Recipe(matrix_type=name, binary=name == "Q1_0") for name in TERNARY_TYPES},
}


@torch.no_grad()
def logits_of(model):
    return model(PROMPT).logits[0].float()


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", RECIPES | MORE_RECIPES)
def test_matches_the_dense_model(path, name):
    tiny = TinyModel((RECIPES | MORE_RECIPES)[name])
    dense = tiny.dense()
    model = load_gguf(tiny.contents.write(path), activations="float")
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


@pytest.mark.parametrize("options", [{"dtype": torch.int8}, {"activations": "int4"}])
def test_bad_arguments(path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        load_gguf(path, **options)


@pytest.mark.parametrize("name", RECIPES | MORE_RECIPES)
@torch.inference_mode()
def test_the_command_lines_steps_match_the_dense_model(path, name):
    tiny = TinyModel((RECIPES | MORE_RECIPES)[name])
    model = load_gguf(tiny.contents.write(path), activations="float")
    step, cache = prepare_step(model), growing_cache(model.config)
    step(PROMPT[0, :1].tolist(), 0, cache)
    steps = [step([int(PROMPT[0, i])], i, cache) for i in range(1, PROMPT.shape[1])]
    assert relative_error(torch.cat(steps, dim=1)[0], logits_of(tiny.dense())[1:]) < 1e-4
