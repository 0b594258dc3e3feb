"""R8: its bytes, its quantizer and its products, against the format's definition in float64."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_cpuops as cpuops
from tests import oracles
from tests.blocks import r8_blocks, random_blocks, random_matrix, weights_of
from tests.pairwise import pairwise
from tests.support import (
    BACKENDS,
    DTYPES,
    OpsCalled,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    jobs_of,
    random_rotation,
    relaid,
    threads,
)
from torch_cpuops import PackedLinear, packed

WIDTHS = [1, 2, 7, 32, 100, 128, 300, 576, 1100]


def error(result, expected):
    return float((result.detach().double() - expected).norm() / expected.detach().norm())


def layer_of(weight):
    return PackedLinear.from_blocks(packed.quantize(weight, "R8"), "R8")


def exact_inputs(rows, column_bytes):
    """Those that the rotation takes to int8 levels, give or take a third of a step."""
    levels = torch.randint(-127, 128, (rows, len(column_bytes))).double()
    levels[:, 0] = 127
    noisy = levels + (levels.abs() < 127) * (torch.rand(levels.shape) - 0.5) / 1.5
    return torch.linalg.solve(oracles.r8_rotation(column_bytes), noisy.T).T.float(), levels


def without_dead_columns(blocks):
    blocks[-1, 4:] += 64 * (blocks[-1, 4:] % 128 == 0).byte()
    return blocks


@pytest.mark.parametrize("inputs", [0, *WIDTHS])
def test_blocks_survive_packing_and_give_their_values(backend, inputs):
    for outputs in (0, 1, 70):
        blocks, weight = random_matrix("R8", outputs, inputs)
        matrix = packed.pack(relaid(blocks), "R8")
        assert (matrix.out_features, matrix.in_features) == (outputs, inputs)
        assert torch.equal(packed.unpack(matrix), blocks)
        assert_near(packed.dequantize(blocks, "R8"), weight)


def test_dequantize_gives_every_slice_the_columns():
    blocks, weight = random_matrix("R8", 7100, 300)
    assert_near(packed.dequantize(blocks, "R8"), weight)


@pytest.mark.parametrize("inputs", WIDTHS)
def test_the_product_rounds_each_rotated_row(backend, inputs):
    blocks, bias = without_dead_columns(random_blocks("R8", 81, inputs)), torch.randn(81)
    x, levels = exact_inputs(100, blocks[-1, 4:])
    linear = partial(cpuops.packed_linear, matrix=packed.pack(blocks, "R8"), bias=bias)
    assert_near(linear(x), levels @ oracles.r8_rows(blocks).T + bias)
    assert_near(linear(x, activations="float"), x.double() @ weights_of(blocks, "R8").T + bias)


@pytest.mark.parametrize("activations", ["int8", "float"])
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(isa, activations):
    matrix, x = packed.pack(random_blocks("R8", 200, 1100), "R8"), torch.randn(600, 1100)
    linear = partial(cpuops.packed_linear, matrix=matrix, activations=activations)
    with threads(1):
        whole = linear(x)
    assert all(torch.equal(linear(x[600 - rows :]), whole[600 - rows :]) for rows in range(20))
    with threads(8):
        assert all(torch.equal(linear(relaid(x[:rows])), whole[:rows]) for rows in (1, 13))


@pytest.mark.parametrize("inputs", [256, 140_032])
def test_the_largest_sums_neither_saturate_nor_overflow(isa, inputs):
    pairs = torch.tensor([[64, 64], [-64, -64], [127, 1], [-128, 0], [127, -128], [-128, 127]])
    codes = pairs.repeat(1, inputs // 2)
    matrix = packed.pack(r8_blocks(torch.ones(6, 1), codes, torch.full([inputs], 64)), "R8")
    levels = 127.0 * torch.tensor([[1, 1], [-1, -1], [1, -1], [-1, 1]]).repeat(1, inputs // 2)
    hadamard = oracles.rotation_matrix(128, torch.ones(128))
    x = (levels.double().view(4, -1, 128) @ hadamard).flatten(1).float()
    assert_near(cpuops.packed_linear(x, matrix), levels.double() @ codes.double().T)


@pairwise(activations=["int8", "float"], bad=[float("nan"), float("inf")], backend=BACKENDS)
def test_a_non_finite_input_spoils_its_row_and_no_other(activations, bad, backend):
    matrix, x = packed.pack(random_blocks("R8", 70, 300), "R8"), torch.randn(9, 300)
    clean = cpuops.packed_linear(x, matrix, activations=activations)
    x[-1, 133] = bad
    result = cpuops.packed_linear(x, matrix, activations=activations)
    assert not result[-1].isfinite().any()
    assert_same_bits(result[:-1], clean[:-1])


def test_inputs_of_any_size(backend):
    weight, x = torch.randn(40, 200), torch.randn(4, 200)
    sizes = torch.tensor([1e-30, 1, 1e30, 0])[:, None]
    result = layer_of(weight)(x * sizes)
    assert error(result[:3] / sizes[:3], x[:3] @ weight.T) < 0.02
    assert not result[3].any()


@pairwise(backend=BACKENDS, dtype=DTYPES, rotated=[False, True], rows=[1, 7, 600])
def test_gradients_pass_straight_through(backend, dtype, rotated, rows):
    inputs = 160 if rotated else 300
    blocks, weight = random_matrix("R8", 70, inputs)
    rotation = random_rotation(inputs, 32) if rotated else None
    dense = oracles.rotation_matrix(32, rotation.signs) @ weight.T if rotated else weight.T
    assert_gradients_near(
        lambda x, bias: cpuops.packed_linear(x, packed.pack(blocks, "R8"), bias, rotation=rotation),
        lambda x, bias: x @ dense + bias,
        relaid(torch.randn(rows, inputs).to(dtype)),
        torch.randn(70).to(dtype),
    )


@pytest.mark.parametrize("inputs", WIDTHS)
def test_quantize_is_a_percent_off(inputs, dtype):
    weight = torch.randn(500, inputs).to(dtype)
    assert error(weights_of(packed.quantize(weight, "R8"), "R8"), weight.double()) < 0.011


def test_quantize_gives_the_same_bytes_under_any_setting():
    weight = relaid(torch.randn(50, 300))
    blocks = packed.quantize(weight.contiguous(), "R8")
    with torch.autocast("cpu"), torch.device("meta"):
        assert torch.equal(packed.quantize(weight, "R8"), blocks)
    assert packed.quantize(weight.to("meta"), "R8").shape == blocks.shape


@pytest.mark.parametrize("column", [0, 299])
@pytest.mark.parametrize("sizes", [(5e4, 1e-5), (1e-4, 1e4), (1e6, 0), (300, 1), (1, 300)])
def test_raw_features_and_outliers_cost_about_a_percent(column, sizes):
    x, weight = torch.randn(64, 300), torch.randn(100, 300)
    x[:, column] *= sizes[0]
    weight[:, column] *= sizes[1]
    assert error(layer_of(weight)(x), x.double() @ weight.double().T) < 0.016


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_raw_features_in_a_narrow_tall_layer(size):
    sizes = torch.ones(32).index_put([torch.tensor([0, 9, 20])], torch.tensor([size, 300, 1e-3]))
    x, weight = torch.randn(64, 32) / sizes, torch.randn(4096, 32) * sizes
    assert error(layer_of(weight)(x), x.double() @ weight.double().T) < 0.016


def with_dead_rows_and_columns(weight, columns=20):
    """As weight decay leaves them before a batch norm, which then magnifies the dead rows."""
    weight[:50] *= 1e-12
    weight[50:, :columns] *= 1e-12


def with_one_huge_weight(weight):
    weight[3, 5] = 1e5


def with_a_column_for_one_row(weight):
    weight[1:, 5] *= 1e-6


def with_blocks_of_two_sizes(weight):
    weight[:100, 40:], weight[100:, :40] = 0, 0
    weight[100:] *= 1e4


@pytest.mark.parametrize(
    "shape",
    [
        with_dead_rows_and_columns,
        partial(with_dead_rows_and_columns, columns=45),
        with_one_huge_weight,
        with_a_column_for_one_row,
        with_blocks_of_two_sizes,
    ],
)
def test_no_output_pays_for_anothers_weights(shape):
    x, weight = torch.randn(200, 64), torch.randn(1000, 64)
    shape(weight)
    expected = x.double() @ weight.double().T
    assert ((layer_of(weight)(x) - expected).norm(dim=0) / expected.norm(dim=0)).max() < 0.025


def test_rows_and_columns_of_zeros_stay_zero():
    weight = torch.randn(9, 300)
    weight[3], weight[:, :200] = 0, 0
    values = packed.dequantize(packed.quantize(weight, "R8"), "R8")
    assert torch.equal(values == 0, weight == 0) and error(values, weight) < 0.011
    assert not layer_of(torch.zeros(9, 300))(torch.randn(300)).any()
    assert not PackedLinear(300, 9, format="R8")(torch.randn(300)).any()


def test_layers_share_their_input_unless_their_columns_differ():
    weights, x = torch.randn(3, 64, 256), torch.randn(40, 256)
    weights[2, :, 5] *= 100
    layers = [layer_of(weight) for weight in weights]
    layers.append(PackedLinear.from_blocks(packed.quantize(weights[0], "Q8_0"), "Q8_0"))
    assert_same_bits(packed.project(x, layers), tuple(layer(x) for layer in layers))
    # One job prepares the input, and one multiplies.
    assert [len(jobs_of(partial(packed.project, x, layers[:n]))) for n in (2, 3, 4)] == [2, 4, 6]


@pairwise(up=["alike", "other columns", "Q8_0"], down=["R8", "Q8_0"], rows=[1, 9, 600])
def test_an_mlp_equals_its_layers(isa, up, down, rows):
    def layer(outputs, inputs, kind):
        dense = nn.Linear(inputs, outputs)
        dense.weight.data[:, 5] *= 100 if kind == "other columns" else 1
        return PackedLinear.from_linear(dense, "Q8_0" if kind == "Q8_0" else "R8")

    hidden = 75 if down == "R8" else 96
    parts = layer(hidden, 160, "R8"), layer(hidden, 160, up), layer(33, hidden, down)
    x, seed = torch.randn(rows, 160, requires_grad=True), torch.randn(rows, 33)
    with OpsCalled() as recorder:
        fused = cpuops.PackedMLP(*parts, cpuops.SiluAndMul())(x)
    assert recorder.names == ["packed_mlp"]
    apart = parts[2](cpuops.silu_and_mul(parts[0](x), parts[1](x)))
    assert_same_bits(fused, apart)
    assert_near(*(torch.autograd.grad(out, x, seed)[0] for out in (fused, apart)))


def test_a_layer_is_saved_and_takes_other_formats():
    dense, x = nn.Linear(96, 20), torch.randn(3, 96)
    layer, other = (PackedLinear.from_linear(dense, format) for format in ("R8", "Q8_0"))
    torch.save(layer, file := io.BytesIO())
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), layer(x))
    for old, new in ((layer, other), (other, layer)):
        (loaded := copy.deepcopy(old)).load_state_dict(new.state_dict())
        assert loaded.format == new.format
        assert_same_bits(loaded(x), new(x))
    state = layer.state_dict()
    state["blocks"][3, :4] = 255
    with pytest.raises(RuntimeError, match="NaN"):
        layer.load_state_dict(state)


@pytest.mark.parametrize("inputs", [100, 768])
def test_a_change_far_below_a_step_survives(inputs):
    layer = layer_of(torch.randn(400, inputs))
    old, change = layer.weight.clone(), 0.002 * torch.randn(400, inputs)

    def kept(new):
        return float(((new - old) * change).sum() / change.square().sum())

    assert kept(layer_of(old + change).weight) < 0.7  # by rounding to the nearest code
    dense = nn.Linear(inputs, 400)
    dense.weight.data = old + change
    assert kept(PackedLinear.from_linear(dense, "R8").weight) == pytest.approx(1, abs=0.07)
    layer.weight.add_(change)
    assert layer.format == "R8" and kept(layer.weight) == pytest.approx(1, abs=0.07)
    layer.weight.sub_(change)
    assert ((layer.weight - old).abs().amax(1) < 1e-5).float().mean() > 0.8


def test_a_write_keeps_the_other_rows_and_follows_new_columns():
    layer = layer_of(torch.randn(40, 300))
    old, row = layer.weight.clone(), 3 * torch.randn(300)
    layer.weight[7] = row
    assert error(layer.weight[7], row) < 0.012
    assert_same_bits(layer.weight[8:].clone(), old[8:])
    for _ in range(30):  # which takes every row past its scale
        layer.weight[8:].mul_(1.01)
    growth = (layer.weight[8:] * old[8:]).sum() / old[8:].square().sum()
    assert float(growth) == pytest.approx(1.01**30, rel=0.005)

    fresh, weight = PackedLinear(300, 40, bias=False, format="R8"), torch.randn(40, 300)
    weight[:, 0] *= 1e-5
    for each in (fresh, layer):
        each.load_state_dict({"weight": weight})
        x = torch.randn(5, 300).index_fill(1, torch.tensor(0), 5e4)
        assert error(each(x), F.linear(x, weight)) < 0.016


def test_what_r8_cannot_hold_is_refused():
    for bad in (float("nan"), float("inf"), 1e31):
        with pytest.raises(ValueError, match="must be finite"):
            packed.quantize(torch.ones(3, 5).index_fill(0, torch.tensor(1), bad), "R8")
    for pair in ([127, 2], [-128, -1]):
        blocks = r8_blocks(torch.ones(2, 1), torch.tensor([[0, 0], pair]), torch.full([2], 64))
        with pytest.raises(ValueError, match=r"at most 128.*row 1"):
            packed.pack(blocks, "R8")
    with pytest.raises(ValueError, match=r"\[N \+ 1, 4 \+ K\]"):
        packed.pack(blocks[:0], "R8")
    with pytest.raises(ValueError, match=r"experts.*Q8_0"):
        packed.quantize(torch.ones(2, 32, 32), "R8")


def test_experts_and_cut_data_are_refused(backend):
    matrix = packed.pack(random_blocks("R8", 32, 32), "R8")
    stack, x = matrix._replace(data=matrix.data[None]), torch.ones(1, 32)
    with pytest.raises(ValueError, match=r"experts.*Q8_0"):
        cpuops.packed_experts(x, stack, stack, stack, torch.zeros(1, 1).long(), x[:, :1])
    for cut in (1, 4):
        with pytest.raises(ValueError):
            cpuops.packed_linear(x, matrix._replace(data=matrix.data[:-cut]))
