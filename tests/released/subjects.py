"""The layers and models whose stored forms are promises, and how each is called."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import torch_cpuops as cpuops
from tests import samples
from tests.gguf_files.tiny_models import PROMPT, Recipe, TinyModel
from tests.models import small_models
from tests.support import delta_inputs, random_rotation, ternary, ternary_linear


def _randomized(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def _mlp():
    options = {"activations": "float", "rotation": random_rotation(128)}
    return cpuops.PQ2MLP(*(ternary_linear(128, 128, **options) for _ in range(3)), cpuops.SituGLU())


def _tied():
    packed = cpuops.pq2.pack(ternary(40, 128)[0])
    head = cpuops.PQ2Linear.from_packed(packed, activations="float")
    return nn.Sequential(cpuops.PQ2Embedding.from_packed(packed), head)


def _patched(family, dtype=torch.float32):
    model = small_models.build(family).to(dtype)
    cpuops.patch(model)
    return model


def _loaded(recipe):
    with tempfile.TemporaryDirectory() as folder:
        path = TinyModel(recipe).contents.write(Path(folder, "model.gguf"))
        return cpuops.load_gguf(path, activations="float")


def _rows(*shape):
    return lambda: [torch.randn(shape)]


def _tokens():
    return [torch.randint(3, 40, (2, 9))]


# For each name, what builds the module with random weights, and what makes its inputs.
SUBJECTS = {
    "SiluAndMul": (lambda: cpuops.SiluAndMul(swapped=True), _rows(3, 40)),
    "SituGLU": (lambda: cpuops.SituGLU(3.0, 2.0, swapped=True), _rows(3, 40)),
    "GeluAndMul": (lambda: cpuops.GeluAndMul("tanh", swapped=True), _rows(3, 40)),
    "GELU": (lambda: cpuops.GELU("quick"), _rows(3, 40)),
    "GatedDeltaRule": (lambda: cpuops.GatedDeltaRule(0.3, True), delta_inputs),
    "CausalConv1d": (lambda: cpuops.CausalConv1d(24, 4, activation="silu"), _rows(2, 24, 9)),
    "RMSNorm": (lambda: _randomized(cpuops.RMSNorm(40, 0.1, zero_centered=True)), _rows(3, 40)),
    "PQ2Linear": (lambda: ternary_linear(256, 70), _rows(9, 256)),
    "PQ2Embedding": (
        lambda: cpuops.PQ2Embedding.from_blocks(ternary(40, 128)[0], rotation=random_rotation(128)),
        _tokens,
    ),
    "PQ2MLP": (_mlp, _rows(3, 128)),
    "tied": (_tied, _tokens),
    "block": (samples.Block, _rows(2, 20, 128)),
    "patched_qwen3_5_moe": (lambda: _patched("qwen3_5_moe"), _tokens),
    "patched_qwen4_moe": (lambda: _patched("qwen4_moe"), _tokens),
    "patched_gpt2": (lambda: _patched("gpt2"), _tokens),
    "patched_llama_float16": (lambda: _patched("llama", torch.float16), _tokens),
    "gguf_qwen35": (
        lambda: _loaded(Recipe(rotation_block=128, tied=True, value_heads=4, delta_head_size=32)),
        lambda: [PROMPT],
    ),
    "gguf_qwen3": (lambda: _loaded(Recipe("qwen3", tied=True)), lambda: [PROMPT]),
}
EXPORTED = ("block", "PQ2Linear", "tied")


@torch.no_grad()
def results_of(module, inputs):
    """A model also decodes its last token from a cache, which runs its fused step."""
    if not hasattr(module, "generate"):
        return [x for x in samples.as_tuple(module(*inputs)) if x is not None]
    (tokens,) = inputs
    prefilled = module(tokens[:, :-1], use_cache=True)
    return [prefilled.logits, module(tokens[:, -1:], cache=prefilled.cache).logits]
