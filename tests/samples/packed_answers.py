"""The packed ops in terms of their composites, with the raw ops' arguments."""

from functools import partial

import torch

import torch_cpuops as cpuops
from tests.blocks import block_size, weights_of
from torch_cpuops.packed import Curve, PackedMatrix, composite
from torch_cpuops.packed.matrix import check_blocks, check_header, check_size
from torch_cpuops.packed.rotation import check_rotation, hadamard


def dequantized(blocks, format):
    if 0 in (shape := check_blocks(blocks, format)):
        return torch.zeros(shape)
    return weights_of(blocks, format).float()


def unrounded(weight, format):
    assert weight.dim() == 2 and weight.shape[1] % block_size(format)[0] == 0
    return weight


def dense(data, out_features, format):
    matrix = PackedMatrix(data, format, out_features)
    check_size(matrix)
    check_header(matrix)
    return composite.embedding(torch.arange(out_features), matrix, torch.float32, None, 0)


def linear(x, data, out_features, format, **options):
    return composite.linear(x, PackedMatrix(data, format, out_features), **options)


def projections(make, data, out_features, bias, formats, **options):
    """`make` of the arguments that `packed_linear` takes for each layer."""
    layers = zip(data, formats, out_features, bias, strict=True)
    return [make(data=d, format=f, out_features=n, bias=b, **options) for d, f, n, b in layers]


def project(x, **arguments):
    return projections(partial(linear, x), **arguments)


def embedding(indices, data, num_embeddings, dtype, signs, block_size, format):
    table = dense(data, num_embeddings, format).double()
    check_rotation(signs, block_size, table.shape[1])
    rows = torch.nn.functional.embedding(indices, table)
    return rows if signs is None else hadamard(rows, block_size) * signs


def mlp_parts(make, arguments):
    """The gate, up and down layers: `make` of the arguments that `packed_linear` takes for each."""

    def part(name, outputs, prefix=""):
        return make(
            data=arguments[f"{name}_data"],
            format=arguments[f"{name}_format"],
            out_features=arguments[outputs],
            bias=arguments[f"{name}_bias"],
            activations=arguments["activations"],
            signs=arguments[f"{prefix}signs"],
            block_size=arguments[f"{prefix}block_size"],
        )

    hidden = [part(name, "hidden_features") for name in ("gate", "up")]
    return *hidden, part("down", "out_features", "down_")


def mlp(x, activation, beta, linear_beta, **arguments):
    gate, up, down = mlp_parts(lambda **layer: partial(linear, **layer), arguments)
    curve = Curve(activation, beta, linear_beta)
    curve.check()
    return down(curve(gate(x), up(x)))


def experts_arguments(hidden_features, out_features, **options):
    """The three stacks, and the keywords that are left."""
    stacks = []
    for part, rows in (("gate", hidden_features), ("up", hidden_features), ("down", out_features)):
        data, format = options.pop(f"{part}_data"), options.pop(f"{part}_format")
        stacks.append(None if data is None and part == "gate" else PackedMatrix(data, format, rows))
    return stacks, options


def experts(x, indices, weights, **arguments):
    stacks, options = experts_arguments(**arguments)
    return cpuops.packed_experts(x, *stacks, indices, weights, **options)
