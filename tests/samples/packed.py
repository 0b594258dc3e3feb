"""The packed_* ops."""

from functools import partial

import torch

import torch_cpuops as cpuops
from tests.blocks import FORMATS, block_size, random_blocks
from tests.samples import packed_answers as answers
from tests.samples.entry import Op
from torch_cpuops import packed
from torch_cpuops.packed.quantizers import WRITTEN

_IN_BLOCKS = FORMATS[::-1]
_FORMATS = [*_IN_BLOCKS, "R8"]


def blocks_of(draw, format, outputs, inputs):
    blocks = random_blocks(format, outputs, inputs, draw.generator)
    if format == "PQ2_0" and draw.option("ternary", False, True):
        codes = blocks.view(outputs, inputs // 128, 34)[..., 2:]
        codes &= ~((codes & 0x55) << 1)  # turns code 3 into code 1
    return blocks


def _data(draw, format, outputs, inputs):
    return packed.pack(blocks_of(draw, format, outputs, inputs), format).data


def _inputs(draw, *formats, large=256):
    step = max(block_size(format)[0] for format in formats)
    if step == 1:
        return draw.size(5, 150, large=300)
    return draw.size(step, 5 * step if step == 32 else 256, large=large)


def _dense(draw):
    format = draw.option("format", *WRITTEN)
    weight = draw.floats(draw.size(1, 17, 70, large=200), _inputs(draw, format))
    return {"weight": weight, "format": format}


def _rotation(draw, features, prefix=""):
    signs = draw.maybe(f"{prefix}rotated", (2 * draw.below(2, features) - 1).to(torch.int8))
    sizes = [size for size in (32, 1, 128) if features % size == 0]
    block_size = 0 if signs is None else draw.option("block_size", *sizes)
    return {f"{prefix}signs": signs, f"{prefix}block_size": block_size}


def _matrices(draw):
    """One matrix's arguments, and `pair`: those that differ for two matrices on one input."""
    format, other = (draw.option(name, *_FORMATS) for name in ("format", "other_format"))
    outputs, inputs = draw.size(1, 17, 70, large=200), _inputs(draw, format, other)
    indices = draw.below(outputs, *draw.leading_axes()) if outputs else draw.below(1, 0)
    blocks, more = blocks_of(draw, format, outputs, inputs), draw.size(5, large=384)
    one = {
        "x": draw.floats(*draw.leading_axes(), inputs),
        "blocks": blocks,
        "data": packed.pack(blocks, format).data,
        "format": format,
        "out_features": outputs,
        "bias": draw.maybe("bias", draw.floats(outputs)),
        "activations": draw.option("activations", "float", "int8"),
        "indices": draw.integers(indices),
        "num_embeddings": outputs,
        "dtype": draw.dtype(),
        **_rotation(draw, inputs),
    }
    pair = {
        "data": [one["data"], _data(draw, other, more, inputs)],
        "formats": [format, other],
        "out_features": [outputs, more],
        "bias": [one["bias"], draw.maybe("bias", draw.floats(more))],
    }
    return one, one | pair


def _mlp(draw, formats=_FORMATS):
    gate, up, down = (draw.option(f"{part}_format", *formats) for part in ("gate", "up", "down"))
    inputs, hidden = _inputs(draw, gate, up), _inputs(draw, down, large=512)
    outputs = draw.size(9, 70, large=130)
    curves = (
        "situ",
        "silu",
        "gelu_none",
        "gelu_tanh",
        "gelu_quick",
        "relu",
        "relu2",
        "sigmoid",
        "tanh",
    )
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
    parts = {
        "gate": (gate, hidden, inputs),
        "up": (up, hidden, inputs),
        "down": (down, outputs, hidden),
    }
    for part, (format, *shape) in parts.items():
        arguments[f"{part}_format"] = format
        arguments[f"{part}_data"] = _data(draw, format, *shape)
        arguments[f"{part}_bias"] = draw.maybe("bias", draw.floats(shape[0]))
    return arguments


def _experts(draw):
    arguments, count = _mlp(draw, _IN_BLOCKS), draw.size(1, 3, large=3, may_be_zero=False)
    tokens, top_k = draw.tokens(1, 2, 5), draw.size(1, 2, large=2)
    inputs, hidden = arguments["x"].shape[-1], arguments["hidden_features"]
    shapes = {
        "gate": (hidden, inputs),
        "up": (hidden, inputs),
        "down": (arguments["out_features"], hidden),
    }
    for part, shape in shapes.items():
        rows = [_data(draw, arguments[f"{part}_format"], *shape) for _ in range(count)]
        arguments[f"{part}_data"] = torch.stack(rows)
        arguments[f"{part}_bias"] = draw.maybe("bias", draw.floats(count, shape[0]))
    arguments |= {"alpha": 1.0, "gate_limit": None, "up_limit": None, "up_offset": 0.0}
    form = draw.option("form", "gated", "clamped", "ungated")
    if form == "clamped":
        arguments |= {"alpha": 1.7, "gate_limit": 0.5, "up_limit": 0.7, "up_offset": 1.0}
        arguments["activation"] = "silu"
    elif form == "ungated":
        arguments |= {"gate_data": None, "gate_format": "", "gate_bias": None}
    return arguments | {
        "x": draw.floats(tokens, inputs),
        "indices": draw.integers(draw.below(count, tokens, top_k)),
        "weights": draw.floats(tokens, top_k),
    }


def _as_rotation(signs, block_size):
    return None if signs is None else packed.Rotation(block_size, signs)


def _function(data, format, out_features, signs, block_size, **options):
    options["rotation"] = _as_rotation(signs, block_size)
    matrix = packed.PackedMatrix(data, format, out_features)
    return partial(cpuops.packed_linear, matrix=matrix, **options)


def _layer(data, format, out_features, bias, activations, signs, block_size):
    options = {"activations": activations, "rotation": _as_rotation(signs, block_size)}
    kind = cpuops.PQ2Linear if format == "PQ2_0" else cpuops.PackedLinear
    return kind.from_matrix(packed.PackedMatrix(data, format, out_features), bias, **options)


def _project(**arguments):
    return partial(packed.project, layers=answers.projections(_layer, **arguments))


def _embedding(data, format, num_embeddings, dtype, signs, block_size):
    matrix = packed.PackedMatrix(data, format, num_embeddings)
    kind = cpuops.PQ2Embedding if format == "PQ2_0" else cpuops.PackedEmbedding
    layer = kind.from_matrix(matrix, dtype, rotation=_as_rotation(signs, block_size))
    return lambda indices: layer(indices)


def _situ_mlp(beta, linear_beta, **arguments):
    return cpuops.PackedMLP(
        *answers.mlp_parts(_layer, arguments), cpuops.SituGLU(beta, linear_beta)
    )


def _experts_layer(**arguments):
    stacks, options = answers.experts_arguments(**arguments)
    layer = cpuops.PackedExperts(*stacks, **options)
    return lambda x, indices, weights: layer(x, indices, weights)


def _one(draw):
    return _matrices(draw)[0]


def _two(draw):
    return _matrices(draw)[1]


_BY_LOOKUP = {"activations": "int8", "ternary": True}  # where the instruction set has one
_MIXED = {"gate_format": "Q4_K", "up_format": "PQ2_0", "down_format": "Q6_K"}
_LINEARS = {
    "packed": {"format": "Q5_K", "bias": True, "rotated": True},
    "packed_int8": {"format": "Q8_0", "activations": "int8"},
    "r8": {"format": "R8", "activations": "int8", "bias": True},
    "ternary": {"format": "PQ2_0", **_BY_LOOKUP},
}
_PROJECTS = {"packed_project": {"format": "Q4_0", "other_format": "IQ4_XS"}}
_EMBEDDINGS = {"packed_embedding": {"format": "Q3_K", "rotated": True}}
_MLPS = {"packed_mlp": _MIXED, "ternary_mlp": dict.fromkeys(_MIXED, "PQ2_0") | _BY_LOOKUP}
_EXPERTS = {
    "experts": _MIXED,
    "ungated_experts": {"form": "ungated", "activation": "relu2"},
}

OPS = [
    Op("packed_quantize", _dense, answers.unrounded),
    Op("packed_pack", _one, answers.dequantized),
    Op("packed_unpack", _one, answers.dense),
    Op("packed_linear", _one, answers.linear, _LINEARS, _function),
    Op("packed_project", _two, answers.project, _PROJECTS, _project),
    Op("packed_embedding", _one, answers.embedding, _EMBEDDINGS, _embedding),
    Op("packed_mlp", _mlp, answers.mlp, _MLPS, _situ_mlp),
    Op("packed_experts", _experts, answers.experts, _EXPERTS, _experts_layer),
]
