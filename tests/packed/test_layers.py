"""Layers of any format: their fusion across formats, and their stored forms."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn

import torch_cpuops as cpuops
from tests import oracles
from tests.blocks import FORMATS, random_matrix
from tests.pairwise import pairwise
from tests.support import (
    BACKENDS,
    DTYPES,
    OpsCalled,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    threads,
)
from torch_cpuops import PackedEmbedding, PackedLinear, PackedMLP, packed


def linear(format, inputs, outputs, **options):
    """A layer, and its float64 function."""
    (blocks, weight), bias = random_matrix(format, outputs, inputs), torch.randn(outputs)
    layer = PackedLinear.from_blocks(blocks, format, bias, **options).requires_grad_(False)
    return layer, lambda x: x @ weight.T + bias


@pairwise(format=FORMATS, backend=BACKENDS, dtype=DTYPES)
def test_an_embedding_gives_the_exact_rows(format, backend, dtype):
    blocks, weight = random_matrix(format, 70, 768)
    indices = torch.randperm(70).view(2, 35)
    rows = PackedEmbedding.from_blocks(blocks, format, dtype)(indices)
    assert_same_bits(rows, weight[indices].float().to(dtype))


@pytest.mark.parametrize("rows", [1, 5, 130])
@pytest.mark.parametrize("activations", ["int8", "float"])
def test_every_format_shares_one_input(isa, rows, activations):
    layers = [linear(f, 256, 7 + 31 * i, activations=activations)[0] for i, f in enumerate(FORMATS)]
    x = torch.randn(rows, 256)
    with OpsCalled() as recorder:
        results = packed.project(x, layers)
    assert recorder.names == ["packed_project"]
    assert_same_bits(results, tuple(layer(x) for layer in layers))


def test_the_op_that_shares_an_input_gives_gradients():
    (first, a), (second, b) = random_matrix("Q4_0", 7, 64), random_matrix("Q8_0", 20, 64)
    data = [packed.pack(first, "Q4_0").data, packed.pack(second, "Q8_0").data]

    def shared(x, bias, formats=("Q4_0", "Q8_0")):
        return tuple(torch.ops.cpuops.packed_project(x, data, formats, [7, 20], [None, bias]))

    def dense(x, bias):
        return x @ a.T, x @ b.T + bias

    x, bias = torch.randn(3, 64), torch.randn(20)
    assert_gradients_near(shared, dense, x, bias)
    assert_same_bits(shared(x, bias), shared(x, bias.requires_grad_()))
    with pytest.raises(ValueError, match="must have one length"):
        shared(x, bias, ["Q4_0"])


MIXES = {
    "k-quants": ("Q4_K", "Q5_K", "Q6_K", 512),
    "ternary gate": ("PQ2_0", "IQ4_XS", "Q8_0", 608),
    "ternary up": ("Q2_K", "PQ2_0", "Q5_1", 32),
    "ternary down": ("MXFP4", "Q4_1", "PQ2_0", 384),
}


@pairwise(mix=MIXES, backend=BACKENDS, rows=[1, 6, 130])
def test_an_mlp_is_fused_across_formats(mix, backend, rows):
    *formats, hidden = mix
    shapes = [(256, hidden), (256, hidden), (hidden, 70)]
    parts = [
        linear(f, *shape, activations="float") for f, shape in zip(formats, shapes, strict=True)
    ]
    layers, (gate, up, down) = zip(*parts, strict=True)
    mlp, x = PackedMLP(*layers, cpuops.SiluAndMul()), torch.randn(rows, 256)

    def oracle(x):
        return down(oracles.silu_and_mul(gate(x), up(x)))

    with OpsCalled() as recorder:
        assert_near(mlp(x), oracle(x.double()))
    assert recorder.names == ([] if backend == "composite" else ["packed_mlp"])
    assert_gradients_near(mlp, oracle, x)
    for layer in layers:
        layer.activations = "int8"
    assert_same_bits(mlp(x), layers[2](cpuops.silu_and_mul(layers[0](x), layers[1](x))))


@pytest.mark.parametrize("order", [1, -1])
def test_a_wide_ternary_matrix_beside_another_format(isa, order):
    """Alone it might go by lookup, which the other cannot."""
    blocks = cpuops.pq2.quantize(torch.randint(-1, 2, (4096, 128)) / 16)
    pair = [cpuops.PQ2Linear.from_blocks(blocks), linear("Q4_0", 128, 4096)[0]][::order]
    down, x = linear("Q8_0", 4096, 8)[0], torch.randn(128, 128)
    with threads(1):
        gate, up = packed.project(x, pair)
        assert_same_bits((gate, up), tuple(layer(x) for layer in pair))
        expected = down(cpuops.silu_and_mul(gate, up))
        assert_same_bits(PackedMLP(*pair, down, cpuops.SiluAndMul())(x), expected)


@pytest.mark.parametrize(("format", "error"), [("Q8_0", 0.01), ("Q4_0", 0.1)])
def test_from_linear(format, error):
    dense, x = nn.Linear(576, 40).eval(), torch.randn(3, 576)
    layer = PackedLinear.from_linear(dense, format)
    assert (layer.format, layer.training) == (format, False)
    assert f"format='{format}'" in repr(layer)
    assert torch.equal(layer.blocks, packed.quantize(dense.weight, format))
    assert (layer(x) - dense(x)).norm() < error * dense(x).norm()


@pytest.mark.parametrize("format", FORMATS)
def test_stored_forms_hold_the_blocks_and_the_format(format):
    (blocks, _), x = random_matrix(format, 20, 256), torch.randn(3, 256)
    layer = PackedLinear.from_blocks(blocks, format, torch.randn(20))
    state = load(save(layer.state_dict()))
    assert torch.equal(state["blocks"], blocks)
    assert int(state.get("format", 142)) == packed.describe(format).type_id
    blank = PackedLinear(256, 20, format=format)
    assert not blank(x).any()
    blank.load_state_dict(state)
    stored = pickle.dumps(layer)
    assert blocks.numpy().tobytes() in stored
    for clone in (blank, pickle.loads(stored), copy.deepcopy(layer)):
        assert clone.format == format
        assert_same_bits(clone(x), layer(x))


@pytest.mark.parametrize("saved", ["IQ4_NL", "Q4_K", "PQ2_0"])
def test_a_layer_adopts_the_stored_format(saved):
    layer, (other, oracle) = linear("Q4_0", 256, 20)[0], linear(saved, 256, 20)
    layer.load_state_dict(other.state_dict())
    layer.activations, x = "float", torch.randn(3, 256)
    assert layer.format == saved
    assert_near(layer(x), oracle(x.double()))


@pytest.mark.parametrize("fault", ["format", "scale"])
def test_blocks_that_do_not_fit_are_an_error_and_change_nothing(fault):
    layer, state = linear("Q4_0", 256, 20)[0], linear("Q8_0", 256, 20)[0].state_dict()
    before = copy.deepcopy(layer.state_dict())
    if fault == "format":
        del state["format"]
    else:
        state["blocks"][3, 35] = 0x7E
    with pytest.raises(RuntimeError, match=r"blocks: (expected a matrix|it holds a NaN)"):
        layer.load_state_dict(state)
    assert_same_bits(layer.state_dict(), before)


def test_a_ternary_layer_is_built_from_no_other_format():
    layer = linear("Q8_0", 128, 4)[0]
    with pytest.raises(ValueError, match="must hold PQ2_0, got Q8_0"):
        cpuops.PQ2Linear.from_matrix(layer.matrix)
    merged = cpuops.PQ2Linear(128, 4)
    merged.load_state_dict(layer.state_dict())
    with pytest.raises(ValueError, match="must hold PQ2_0, got Q8_0"):
        merged.packed  # noqa: B018


def test_ties_survive_pickle_and_export():
    blocks, weight = random_matrix("Q6_K", 40, 256)
    matrix, tokens, file = packed.pack(blocks, "Q6_K"), torch.tensor([[3, 39]]), io.BytesIO()
    head = PackedLinear.from_matrix(matrix, activations="float")
    model = pickle.loads(pickle.dumps(nn.Sequential(PackedEmbedding.from_matrix(matrix), head)))
    assert model[0].packed_data is model[1].packed_data
    torch.export.save(torch.export.export(model, (tokens,)), file)
    file.seek(0)
    assert_near(torch.export.load(file).module()(tokens), F.linear(weight[tokens], weight))
