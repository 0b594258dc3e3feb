"""`packed_linear` in every format, against float64 products with the `gguf` package's weights."""

from functools import partial

import pytest
import torch

import torch_cpuops as cpuops
from tests import oracles
from tests.blocks import FORMATS, block_size, random_matrix, weights_of, with_scales
from tests.pairwise import pairwise
from tests.support import (
    BACKENDS,
    DTYPES,
    OpsCalled,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    random_rotation,
    relaid,
    threads,
)
from torch_cpuops import packed

each_format = pytest.mark.parametrize("format", FORMATS)
PRECISIONS = ["int8", "float"]


def product(x, weight, activations="int8"):
    return (oracles.int8_activations(x) if activations == "int8" else x.double()) @ weight.T


def widths(format):
    """Those that end in part of a block, where the format allows that."""
    step = block_size(format)[0]
    return (32, 576, 608) if step == 32 else (step, 3 * step, 2 * step)


@each_format
@pytest.mark.parametrize("activations", PRECISIONS)
def test_every_row_count_and_tail(isa, format, activations):
    for outputs, inputs in zip((1, 17, 100), widths(format), strict=True):
        (blocks, weight), x = random_matrix(format, outputs, inputs), torch.randn(100, inputs)
        matrix, bias = packed.pack(blocks, format), torch.randn(outputs)
        linear = partial(cpuops.packed_linear, matrix=matrix, bias=bias, activations=activations)
        whole = linear(x)
        assert_near(whole, product(x, weight, activations) + bias)
        assert all(torch.equal(linear(x[100 - rows :]), whole[100 - rows :]) for rows in range(41))


@each_format
def test_narrow_items_on_many_threads_give_the_same_bits(isa, format):
    matrix = packed.pack(random_matrix(format, 200, 1024)[0], format)
    for rows in (1, 3, 13):
        x = torch.randn(rows, 1024)
        with threads(1):
            expected = cpuops.packed_linear(x, matrix)
        with threads(8):
            assert_same_bits(cpuops.packed_linear(x, matrix), expected)


@each_format
def test_the_largest_sums_do_not_saturate(isa, format):
    """Each row repeats one byte, so every code fills some row, the largest and -128 among them."""
    weights, size = block_size(format)
    blocks = torch.arange(256, dtype=torch.uint8)[:, None, None].repeat(1, 256 // weights, size)
    if format == "MXFP4":
        blocks[..., 0] = 128
    blocks = with_scales(blocks, format, torch.ones(blocks.shape[:2]))
    weight, matrix = weights_of(blocks, format), packed.pack(blocks, format)
    runs = [torch.arange(256) // run % 2 * 2 - 1 for run in (256, 1, 2, 4, 8, 16)]
    x = 127.0 * torch.stack([sign * run for run in runs for sign in (1, -1)])
    for rows in (2, 12):
        assert_near(cpuops.packed_linear(x[:rows], matrix), x[:rows].double() @ weight.T, 1e-7)


@pairwise(format=["Q8_0", "Q4_K", "Q5_0"], backend=BACKENDS, rows=[1, 3], activations=PRECISIONS)
def test_a_whole_vocabulary(format, backend, rows, activations):
    blocks, weight = random_matrix(format, 997, block_size(format)[0])
    picks, x = torch.arange(151_669) % 997, torch.randn(rows, weight.shape[1])
    result = cpuops.packed_linear(x, packed.pack(blocks[picks], format), activations=activations)
    assert_near(result, product(x, weight, activations)[:, picks])


@pairwise(format=FORMATS, activations=PRECISIONS, bad=[float("nan"), float("inf")], rows=[1, 9])
def test_a_non_finite_input_spoils_its_row_and_no_other(format, activations, bad, rows):
    matrix, x = packed.pack(random_matrix(format, 70, 256)[0], format), torch.randn(rows, 256)
    clean = cpuops.packed_linear(x, matrix, activations=activations)
    x[-1, 133] = bad
    result = cpuops.packed_linear(x, matrix, activations=activations)
    assert not result[-1].isfinite().any()
    assert_same_bits(result[:-1], clean[:-1])


@pairwise(format=FORMATS, backend=BACKENDS, dtype=DTYPES, rotated=[False, True], rows=[1, 7, 600])
def test_gradients_pass_straight_through(format, backend, dtype, rotated, rows):
    inputs = widths(format)[2]
    blocks, weight = random_matrix(format, 70, inputs)
    rotation = random_rotation(inputs, 32) if rotated else None
    dense = oracles.rotation_matrix(32, rotation.signs) @ weight.T if rotated else weight.T
    assert_gradients_near(
        lambda x, bias: cpuops.packed_linear(
            x, packed.pack(blocks, format), bias, rotation=rotation
        ),
        lambda x, bias: x @ dense + bias,
        relaid(torch.randn(rows, inputs).to(dtype)),
        torch.randn(70).to(dtype),
    )


@each_format
def test_the_kernel_runs_and_nothing_is_expanded(format):
    matrix = packed.pack(random_matrix(format, 1024, 1024)[0], format)
    x = torch.randn(9, 1024, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile, OpsCalled() as recorder:
        cpuops.packed_linear(x, matrix).sum().backward()
    assert recorder.names == ["packed_linear", "packed_linear_backward"]
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < matrix.data.nbytes


def test_data_of_another_format_of_the_same_size_is_refused(backend):
    data = packed.pack(random_matrix("Q4_0", 5, 256)[0], "Q4_0").data
    for format in ("IQ4_NL", "Q4_K"):
        with pytest.raises(ValueError, match=f"data must .*{format}"):
            cpuops.packed_linear(torch.ones(256), packed.PackedMatrix(data, format, 5))
