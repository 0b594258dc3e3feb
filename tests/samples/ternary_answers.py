"""The pq2 ops in terms of their composites, with the raw ops' arguments."""

from functools import partial

import torch
from torch_cpuops.pq2.rotation import check_rotation, hadamard

import torch_cpuops as cpuops
from torch_cpuops import pq2
from torch_cpuops.pq2.gemm import gemm
from torch_cpuops.pq2.packing import check_header, check_size, dense_rows


def dense(data, out_features):
    packed = pq2.PackedWeight(data, out_features)
    check_size(packed)
    check_header(packed)
    return dense_rows(packed, torch.arange(out_features))


def project(x, data, out_features, bias, **options):
    return [gemm(x, *layer, **options) for layer in zip(data, out_features, bias, strict=True)]


def embedding(indices, data, num_embeddings, dtype, signs, block_size):
    table = dense(data, num_embeddings).double()
    check_rotation(signs, block_size, table.shape[1])
    rows = torch.nn.functional.embedding(indices, table)
    return rows if signs is None else hadamard(rows, block_size) * signs


def mlp_parts(make, arguments):
    """The gate, up and down layers: `make` of the arguments that `pq2_gemm` takes for each."""

    def part(name, outputs, prefix=""):
        return make(
            data=arguments[f"{name}_data"],
            out_features=arguments[outputs],
            bias=arguments[f"{name}_bias"],
            activations=arguments["activations"],
            signs=arguments[f"{prefix}signs"],
            block_size=arguments[f"{prefix}block_size"],
        )

    hidden = [part(name, "hidden_features") for name in ("gate", "up")]
    return *hidden, part("down", "out_features", "down_")


def mlp(x, activation, beta, linear_beta, **arguments):
    gate, up, down = mlp_parts(lambda **layer: partial(gemm, **layer), arguments)
    if activation == "silu":
        return down(cpuops.silu_and_mul(gate(x), up(x)))
    if activation == "situ":
        return down(cpuops.situ_glu(gate(x), up(x), beta=beta, linear_beta=linear_beta))
    return down(cpuops.gelu_and_mul(gate(x), up(x), approximate=activation.removeprefix("gelu_")))
