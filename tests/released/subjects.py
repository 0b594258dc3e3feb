"""The layers and models whose stored forms are promises, and how each is called."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torch_cpuops as cpuops
from tests import samples
from tests.gguf.encoders import random_blocks
from tests.gguf.tiny_models import PROMPT, Recipe, TinyModel
from tests.models import small_models
from tests.support import delta_inputs, random_rotation, ternary, ternary_linear
from torch_cpuops.models.value_heads import TileValueHeads, tiled_linear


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


def _packed(inputs, outputs, format, **options):
    blocks = torch.from_numpy(random_blocks(np.random.RandomState(0), outputs, inputs, format)[0])
    return cpuops.PackedLinear.from_blocks(blocks, format, torch.randn(outputs), **options)


def _packed_mlp():
    parts = (_packed(256, 256, name, activations="float") for name in ("Q4_K", "Q5_0", "Q6_K"))
    return cpuops.PackedMLP(*parts, cpuops.GeluAndMul("tanh"))


def _packed_tied():
    matrix = cpuops.packed.pack(cpuops.packed.quantize(torch.randn(40, 64), "Q4_0"), "Q4_0")
    head = cpuops.PackedLinear.from_matrix(matrix, activations="float")
    return nn.Sequential(cpuops.PackedEmbedding.from_matrix(matrix), head)


def _experts():
    stacks = ((cpuops.packed.quantize(torch.randn(3, 32, 32), "Q8_0"), "Q8_0") for _ in range(3))
    return cpuops.PackedExperts.from_blocks(*stacks, activation="gelu", activations="float")


def _routed():
    weights, indices = torch.randn(5, 3).softmax(-1).topk(2)
    return [torch.randn(5, 32), indices, weights]


def _quantized(family, format, dtype=torch.float32, **overrides):
    model = small_models.build(family, **overrides).to(dtype)
    cpuops.quantize(model, format)
    for module in model.modules():
        if hasattr(module, "activations"):
            module.activations = "float"  # or a last bit could change a rounding
    return model


def _tiled():
    layer = ternary_linear(128, 8, activations="float", rotation=random_rotation(128))
    return tiled_linear(TileValueHeads(2, 4), layer)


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
    "tiled": (_tiled, _rows(3, 128)),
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
    "PackedLinear": (lambda: _packed(256, 70, "Q4_K"), _rows(9, 256)),
    "PackedEmbedding": (lambda: _packed_tied()[0], _tokens),
    "PackedMLP": (_packed_mlp, _rows(3, 256)),
    "PackedExperts": (_experts, _routed),
    "DecodeAttention": (lambda: cpuops.DecodeAttention(0.3), lambda: [*torch.randn(3, 1, 2, 5, 8)]),
    "packed_tied": (_packed_tied, _tokens),
    "traced": (lambda: torch.fx.symbolic_trace(_packed_tied()), _tokens),
    "quantized_llama": (
        lambda: _quantized("llama", "Q4_0", intermediate_size=64, tie_word_embeddings=True),
        _tokens,
    ),
    "quantized_qwen3_float16": (
        lambda: _quantized("qwen3", "Q8_0", torch.float16, intermediate_size=64),
        _tokens,
    ),
    "quantized_qwen3_5_moe": (
        lambda: _quantized(
            "qwen3_5_moe", "Q8_0", moe_intermediate_size=32, shared_expert_intermediate_size=32
        ),
        _tokens,
    ),
    "quantized_gpt2": (lambda: _quantized("gpt2", "Q8_0", tie_word_embeddings=True), _tokens),
    "gguf_tiled": (
        lambda: _loaded(Recipe(matrix_type="Q2_K", value_heads=4, delta_head_size=64, tied=True)),
        lambda: [PROMPT],
    ),
}
EXPORTED = ("block", "PQ2Linear", "tied", "PackedMLP", "PackedExperts", "packed_tied")


@torch.no_grad()
def results_of(module, inputs):
    """A model also decodes its last token from a cache, which runs its fused step."""
    if not hasattr(module, "generate"):
        return [x for x in samples.as_tuple(module(*inputs)) if x is not None]
    (tokens,) = inputs
    prefilled = module(tokens[:, :-1], use_cache=True)
    return [prefilled.logits, module(tokens[:, -1:], cache=prefilled.cache).logits]
