"""The pq2 ops. Their descriptions take the weights' format, so other formats can share them."""

from functools import partial

import torch

import torch_cpuops as cpuops
from tests.samples import ternary_answers as answers
from tests.samples.entry import Op
from torch_cpuops import pq2


def ternary_blocks(draw, outputs, inputs):
    """Every code, and scales of both signs."""
    blocks = draw.below(256, outputs, inputs // 128, 34).to(torch.uint8)
    if draw.option("ternary", False, True):
        blocks &= ~((blocks & 0x55) << 1)  # turns code 3 into code 1
    scales = draw.floats(outputs, inputs // 128, 1, dtype=torch.float16, low=-0.125, high=0.125)
    blocks[..., :2] = scales.view(torch.uint8)
    return blocks.flatten(1)


def _pq2_weights(draw, outputs, inputs):
    blocks = ternary_blocks(draw, outputs, inputs)
    return {"blocks": blocks, "data": pq2.pack(blocks).data}


def _rotation(draw, features, prefix=""):
    signs = draw.maybe(f"{prefix}rotated", (2 * draw.below(2, features) - 1).to(torch.int8))
    block_size = 0 if signs is None else draw.option("block_size", 32, 1, 128)
    return {f"{prefix}signs": signs, f"{prefix}block_size": block_size}


def matrix(draw, weights=_pq2_weights):
    outputs, inputs = draw.size(1, 17, 70, large=200), draw.size(128, 256, large=256)
    indices = draw.below(outputs, *draw.leading_axes()) if outputs else draw.below(1, 0)
    return {
        "x": draw.floats(*draw.leading_axes(), inputs),
        "out_features": outputs,
        "bias": draw.maybe("bias", draw.floats(outputs)),
        "activations": draw.option("activations", "float", "int8"),
        "indices": draw.integers(indices),
        "num_embeddings": outputs,
        "dtype": draw.dtype(),
        **weights(draw, outputs, inputs),
        **_rotation(draw, inputs),
    }


def two_matrices(draw, weights=_pq2_weights):
    first, outputs = matrix(draw, weights), draw.size(5, large=384, may_be_zero=False)
    return first | {
        "data": [first["data"], weights(draw, outputs, first["x"].shape[-1])["data"]],
        "out_features": [first["out_features"], outputs],
        "bias": [first["bias"], draw.maybe("bias", draw.floats(outputs))],
    }


def mlp(draw, weights=_pq2_weights):
    inputs, hidden = draw.size(128, 256, large=256), draw.size(128, 256, large=384)
    outputs = draw.size(9, 70, large=130)
    curves = "situ", "silu", "gelu_none", "gelu_tanh", "gelu_quick"
    arguments = {
        "x": draw.floats(*draw.leading_axes(), inputs),
        "hidden_features": hidden,
        "out_features": outputs,
        "activation": draw.option("activation", *curves),
        "beta": 4.0,
        "linear_beta": draw.option("linear_beta", 25.0, None),
        "activations": draw.option("activations", "float", "int8"),
        **_rotation(draw, inputs),
        **_rotation(draw, hidden, "down_"),
    }
    shapes = {"gate": (hidden, inputs), "up": (hidden, inputs), "down": (outputs, hidden)}
    for part, shape in shapes.items():
        arguments[f"{part}_data"] = weights(draw, *shape)["data"]
        arguments[f"{part}_bias"] = draw.maybe("bias", draw.floats(shape[0]))
    return arguments


def _as_rotation(signs, block_size):
    return None if signs is None else pq2.Rotation(block_size, signs)


def _gemm(data, out_features, signs, block_size, **options):
    packed, rotation = pq2.PackedWeight(data, out_features), _as_rotation(signs, block_size)
    return partial(cpuops.pq2_gemm, packed=packed, rotation=rotation, **options)


def _linear(data, out_features, bias, activations, signs, block_size):
    options = {"activations": activations, "rotation": _as_rotation(signs, block_size)}
    return pq2.PQ2Linear.from_packed(pq2.PackedWeight(data, out_features), bias, **options)


def _project(data, out_features, bias, **options):
    layers = [_linear(*layer, **options) for layer in zip(data, out_features, bias, strict=True)]
    return partial(pq2.project, layers=layers)


def _embedding(data, num_embeddings, dtype, signs, block_size):
    packed, rotation = pq2.PackedWeight(data, num_embeddings), _as_rotation(signs, block_size)
    layer = pq2.PQ2Embedding.from_packed(packed, rotation=rotation).to(dtype)
    return lambda indices: layer(indices)


def _situ_mlp(beta, linear_beta, **arguments):
    return pq2.PQ2MLP(*answers.mlp_parts(_linear, arguments), cpuops.SituGLU(beta, linear_beta))


_INT8 = {"activations": "int8", "ternary": True}
_GEMMS = {"gemm": {"bias": True, "rotated": True}, "gemm_int8": _INT8}

OPS = [
    Op("pq2_pack", matrix, pq2.dequantize),
    Op("pq2_unpack", matrix, answers.dense),
    Op("pq2_gemm", matrix, answers.gemm, _GEMMS, _gemm),
    Op("pq2_project", two_matrices, answers.project, {"project": {}}, _project),
    Op("pq2_embedding", matrix, answers.embedding, {"embedding": {"rotated": True}}, _embedding),
    Op("pq2_mlp", mlp, answers.mlp, {"mlp": {}, "mlp_int8": _INT8}, _situ_mlp),
]
