"""Which matrices stay packed, and the warnings where that costs memory."""

import pickle
import sys
import warnings

import pytest
import torch
from torch import nn

from torch_cpuops import PQ2Embedding, PQ2Linear
from torch_cpuops.commands.cli import main
from torch_cpuops.gguf import load_gguf
from torch_cpuops.packed import PackedEmbedding, PackedLinear, PackedModule
from torch_cpuops.runtime import Engine

from .comparing import logits_of, relative_error
from .encoders import KERNEL_TYPES, encode_floats
from .tiny_models import Recipe, TinyModel

MIXED = Recipe(matrix_type="Q8_0", embedding_type="PQ2_0", value_heads=2)


def load_with_warnings(path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return load_gguf(path, activations="float", **options), caught


def test_each_tensor_keeps_its_format_and_its_bytes(path):
    tiny = TinyModel(Recipe("qwen3", (*KERNEL_TYPES, "PQ2_0"), tied=True))
    model, caught = load_with_warnings(tiny.contents.write(path))
    layers = [module for module in model.modules() if isinstance(module, PackedModule)]
    assert not caught and len(layers) == 16
    assert {layer.format for layer in layers} == {*KERNEL_TYPES, "PQ2_0"}
    assert all(isinstance(layer, PQ2Linear) == (layer.format == "PQ2_0") for layer in layers)
    stored = {tensor.data.tobytes() for tensor in tiny.contents.tensors.values()}
    assert all(layer.blocks.numpy().tobytes() in stored for layer in layers)
    for each in (model, pickle.loads(pickle.dumps(model))):
        each.tie_weights()
        assert type(each.model.embed_tokens) is PackedEmbedding
        assert each.lm_head.packed_data.data_ptr() == each.model.embed_tokens.packed_data.data_ptr()


@pytest.mark.parametrize(("options", "kind"), [({}, PackedLinear), ({"packed": False}, nn.Linear)])
def test_q8_0_stays_packed_unless_asked_and_ternary_always(path, options, kind):
    tiny = TinyModel(MIXED)
    model, caught = load_with_warnings(tiny.contents.write(path), **options)
    assert not caught and type(model.lm_head) is kind
    assert type(model.model.embed_tokens) is PQ2Embedding
    assert relative_error(logits_of(model), logits_of(tiny.dense())) < 1e-4


def test_the_command_line_keeps_q8_0_packed(path, monkeypatch):
    file, models = TinyModel(MIXED).contents.write(path), []

    def stream(engine, *_):
        models.append(engine.prefixes.model)
        yield 1

    monkeypatch.setattr(Engine, "stream", stream)
    assert main(["generate", str(file), "-p", "a", "--raw", "-n", "1"]) == 0
    assert models[0].lm_head.format == "Q8_0"


def test_unpacked_matrices_are_exact_and_trainable(path):
    tiny = TinyModel(Recipe(matrix_type=("Q4_K", "IQ3_S", "MXFP4"), tied=True))
    model, caught = load_with_warnings(tiny.contents.write(path), packed=False)
    assert not caught and model.lm_head.weight is model.model.embed_tokens.weight
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), tiny.dense().state_dict(), rtol=1e-6, atol=0)


def test_types_without_a_kernel_become_q8_0_with_one_warning(path, monkeypatch):
    tiny = TinyModel(Recipe("llama", ("IQ3_S", "IQ2_XS", "Q4_K")))
    model, (warning,) = load_with_warnings(tiny.contents.write(path))
    tensors = [each for each in tiny.contents.tensors.values() if each.type_id in (17, 21)]
    before = sum(each.data.nbytes for each in tensors) / 1e6
    after = sum(each.shape[0] * each.shape[1] // 32 * 34 for each in tensors) / 1e6
    assert "IQ2_XS, IQ3_S" in str(warning.message)
    assert f"{before:.1f} MB in the file to {after:.1f} MB" in str(warning.message)
    assert model.model.embed_tokens.format == model.lm_head.format == "Q8_0"
    dense = tiny.dense()
    for name, layer in model.named_modules():
        if getattr(layer, "format", None) == "Q8_0":
            weight = dense.get_submodule(name).weight.detach().numpy()
            weight[:] = encode_floats(weight, "Q8_0")[1]
    assert relative_error(logits_of(model), logits_of(dense)) < 1e-4

    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"IQ3_S tensors needs gguf.*`transformers` extra"):
        load_gguf(path)
