from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_cpuops as cpuops
from tests import oracles
from tests.pairwise import pairwise
from tests.support import (
    BACKENDS,
    DTYPES,
    ISAS,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    draw_layout,
    random_rotation,
    relaid,
    ternary,
    threads,
)
from torch_cpuops import pq2

PRECISIONS = ["int8", "float"]


def product(x, weight, activations="int8"):
    return (oracles.int8_activations(x) if activations == "int8" else x.double()) @ weight.T


@pairwise(
    isa=ISAS,
    dtype=DTYPES,
    activations=PRECISIONS,
    shape=[(1, 128), (15, 384), (17, 128), (200, 1152)],
)
def test_every_row_count(isa, dtype, activations, shape):
    blocks, weight = ternary(*shape)
    x, bias = torch.randn(200, shape[1]).to(dtype), torch.randn(shape[0]).to(dtype)
    gemm = partial(cpuops.pq2_gemm, packed=pq2.pack(blocks), bias=bias, activations=activations)
    whole = gemm(x)
    assert whole.dtype == dtype
    assert_near(whole, product(x, weight, activations) + bias.double())
    for rows in [*range(41), 95, 96, 97]:
        assert_same_bits(gemm(x[200 - rows :]), whole[200 - rows :])


@pairwise(backend=BACKENDS, activations=PRECISIONS, shape=[(1, 151_669), (3, 151_669), (1201, 70)])
def test_a_whole_vocabulary_and_several_slabs(backend, activations, shape):
    rows, outputs = shape
    blocks, weight = ternary(min(outputs, 997), 128)
    picks = torch.arange(outputs) % len(weight)
    x = torch.randn(rows, 128)
    result = cpuops.pq2_gemm(x, pq2.pack(blocks[picks]), activations=activations)
    assert_near(result, product(x, weight, activations)[:, picks])


@pairwise(isa=ISAS, rows=[29, 32, 128, 129, 250, 577], outputs=[2400, 4700])
@pytest.mark.parametrize("stray_code_3", [False, True])  # each half runs another kernel
def test_wide_ternary_matrices(isa, rows, outputs, stray_code_3):
    """Without a byte dot product these go by table lookup, which must not show."""
    codes, scales = torch.randint(3, (outputs, 256)), torch.randn(outputs, 2)
    codes[0], codes[1], codes[-1, -1] = 0, 2, 3 * stray_code_3
    packed, bias = pq2.pack(oracles.pq2_blocks(codes, scales)), torch.randn(outputs)
    x = torch.randn(rows, 256)
    x[0], x[5, 9], x[-1] = 3, float("nan"), -3
    with threads(1):
        result = cpuops.pq2_gemm(x, packed, bias)
    assert_near(result[6:], product(x[6:], oracles.pq2_weight(codes, scales)) + bias)
    in_pieces = torch.cat([cpuops.pq2_gemm(few, packed, bias) for few in x.split(9)])
    assert_same_bits(result, in_pieces, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 128])
def test_many_rows_go_by_lookup_where_there_is_no_byte_dot_product(isa, rows):
    """Only the tables cannot hold code 3, so a header that denies it shows which kernel ran."""
    packed, x = pq2.pack(ternary(4096, 128)[0]), torch.randn(rows, 128)
    honest = cpuops.pq2_gemm(x, packed)
    packed.data[24] = True  # is_ternary
    with threads(1):
        by_lookup = not torch.equal(cpuops.pq2_gemm(x, packed), honest)
    assert by_lookup == (rows > 1 and isa in ("portable", "avx2", "avx512_bw", "neon"))


@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_saturate(backend, rows, code, sign):
    scales = torch.tensor([[1.0], [-0.5], [0.0], [2.0**-24]]).repeat(5, 2)
    packed = pq2.pack(oracles.pq2_blocks(torch.full((20, 256), code), scales))
    result = cpuops.pq2_gemm(torch.full((rows, 256), sign * 127.0), packed)
    assert_same_bits(result, (sign * 127 * 256 * (code - 1) * scales[:, 0]).expand(rows, 20))


@pytest.mark.parametrize("activations", PRECISIONS)
def test_rows_of_any_size_are_each_accurate(backend, activations):
    blocks, weight = ternary(40, 256)
    x = torch.randn(5, 256) * torch.tensor([[0], [1e-30], [1e30], [1], [1]])
    x[4, 77] = 1e4
    result = cpuops.pq2_gemm(x, pq2.pack(blocks), activations=activations)
    for row, expected in zip(result, product(x, weight, activations), strict=True):
        assert_near(row, expected)
    dense = x[1:].double() @ weight.T
    assert ((result[1:] - dense).norm(dim=1) < 0.01 * dense.norm(dim=1)).all()


def test_subnormal_activations_stay_finite_and_close(backend):
    (blocks, weight), x = ternary(8, 128), torch.randn(3, 128) * 1e-39
    assert_near(cpuops.pq2_gemm(x, pq2.pack(blocks)), x.double() @ weight.T, 0.02)


@pairwise(
    backend=BACKENDS,
    dtype=DTYPES,
    activations=PRECISIONS,
    rows=[1, 2, 8],
    bad=[float("nan"), float("inf"), -float("inf")],
)
def test_a_non_finite_input_spoils_its_row_and_no_other(backend, dtype, activations, rows, bad):
    gemm = partial(cpuops.pq2_gemm, packed=pq2.pack(ternary(70, 256)[0]), activations=activations)
    x = torch.randn(rows, 256).to(dtype)
    clean = gemm(x)
    x[-1, 133] = bad
    assert not gemm(x)[-1].isfinite().any()
    assert_same_bits(gemm(x)[:-1], clean[:-1])


@given(data=st.data())
def test_any_shape_and_strides(isa, data):
    shape = data.draw(st.lists(st.integers(0, 5), max_size=3))
    outputs, inputs = data.draw(st.integers(0, 140)), 128 * data.draw(st.integers(0, 3))
    (blocks, weight), x, bias = (
        ternary(outputs, inputs),
        torch.randn(*shape, inputs),
        torch.randn(outputs),
    )
    packed = pq2.PackedWeight(draw_layout(data, pq2.pack(blocks).data), outputs)
    result = cpuops.pq2_gemm(draw_layout(data, x), packed, draw_layout(data, bias))
    assert result.is_contiguous()
    assert_near(result, product(x, weight) + bias)


@pairwise(backend=BACKENDS, block_size=[1, 2, 4, 8, 16, 32, 128, 512], rows=[1, 5])
def test_rotation(backend, block_size, rows):
    (blocks, weight), x = ternary(30, 1024), torch.randn(rows, 1024)
    rotation = random_rotation(1024, block_size)
    expected = x.double() @ oracles.rotation_matrix(block_size, rotation.signs) @ weight.T
    gemm = partial(cpuops.pq2_gemm, x, pq2.pack(blocks), rotation=rotation)
    assert_near(gemm(activations="float"), expected)
    assert (gemm() - expected).norm() < 0.01 * expected.norm()


@pairwise(
    backend=BACKENDS,
    dtype=DTYPES,
    activations=PRECISIONS,
    rotated=[False, True],
    shape=[(1, 1), (7, 131), (600, 20)],
)
def test_gradients_pass_straight_through(backend, dtype, activations, rotated, shape):
    rows, outputs = shape
    blocks, weight = ternary(outputs, 256)
    rotation = random_rotation(256) if rotated else None
    dense = oracles.rotation_matrix(64, rotation.signs) @ weight.T if rotated else weight.T
    options = {"activations": activations, "rotation": rotation}
    assert_gradients_near(
        lambda x, bias: cpuops.pq2_gemm(x, pq2.pack(blocks), bias, **options),
        lambda x, bias: x @ dense + bias,
        relaid(torch.randn(rows, 256).to(dtype)),
        torch.randn(outputs).to(dtype),
    )


def test_the_forward_pass_is_the_same_with_a_gradient(isa):
    packed, x = pq2.pack(ternary(20, 128)[0]), torch.randn(3, 128)
    assert_same_bits(cpuops.pq2_gemm(x, packed), cpuops.pq2_gemm(x.requires_grad_(), packed))


def test_autograd_keeps_no_expanded_weights(backend):
    packed, saved = pq2.pack(ternary(512, 256)[0]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        cpuops.pq2_gemm(torch.randn(2, 256, requires_grad=True), packed)
    assert 0 < sum(t.nbytes for t in saved) < 2 * packed.data.nbytes


def test_autocast_casts_as_linear_does(backend):
    packed, x, bias = pq2.pack(ternary(20, 128)[0]), torch.randn(3, 128), torch.randn(20)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        result = cpuops.pq2_gemm(x.requires_grad_(), packed, bias.requires_grad_())
        assert cpuops.pq2_gemm(x.double(), packed).dtype == torch.float64
    assert_same_bits(result, cpuops.pq2_gemm(x.bfloat16(), packed, bias.bfloat16()))
    result.sum().backward()
    assert_same_bits(bias.grad, torch.full((20,), 3.0))
    assert x.grad.dtype == torch.float32
