from functools import partial

import pytest
import torch
import torch.nn.functional as F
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
    relaid,
)

APPROXIMATIONS = ["none", "tanh", "quick"]


def _both(name, **options):
    pair = partial(getattr(cpuops, name), **options), partial(getattr(oracles, name), **options)
    return {"-".join([name, *map(str, options.values())]): pair}


SIGMOID_GATED = {
    **_both("silu_and_mul"),
    **_both("situ_glu"),
    **_both("situ_glu", beta=0.7, linear_beta=None),
    **_both("situ_glu", beta=1e4, linear_beta=0.01),
}
GATED = dict(SIGMOID_GATED)
for approximation in APPROXIMATIONS:
    GATED |= _both("gelu_and_mul", approximate=approximation)

each_gated = pytest.mark.parametrize(("function", "oracle"), GATED.values(), ids=GATED)
each_sigmoid_gated = pytest.mark.parametrize(
    ("function", "oracle"), SIGMOID_GATED.values(), ids=SIGMOID_GATED
)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def spread_out(count):
    """Both signs: evenly over the bends, and over every magnitude."""
    magnitudes = torch.cat([torch.linspace(0, 110, count), torch.logspace(-30, 30, count)])
    return torch.cat([magnitudes, -magnitudes])


def assert_contract(result, expected, gate):
    """2e-6 relative in float32 and one unit in the last place otherwise; zero where all is tiny."""
    info, rounded = torch.finfo(result.dtype), expected.to(result.dtype)
    unit = torch.exp2(expected.abs().clamp(min=info.tiny).log2().floor()) * info.eps
    allowed = 2e-6 * expected.abs() if result.dtype == torch.float32 else unit
    error = (result.double() - expected).abs()
    negligible = (expected.abs() < 1e-35) & (error < 1e-35)
    flushed = (torch.sigmoid(gate.double()) < 1e-37) & (result == 0)
    good = (error <= allowed) | negligible | flushed | (result == rounded)
    good |= result.isnan() & rounded.isnan()
    assert good.all(), f"{gate[~good][:5]} gave {result[~good][:5]}, not {expected[~good][:5]}"


@each_sigmoid_gated
def test_float32_accuracy(isa, function, oracle):
    gate = spread_out(50_000)
    for up in (torch.randn_like(gate) * 30, gate[torch.randperm(len(gate))].clamp(-1e6, 1e6)):
        assert_contract(function(gate, up), oracle(gate, up), gate)


@each_sigmoid_gated
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_every_half_precision_value(isa, function, oracle, half):
    values = every_value(half)
    others = (torch.randn(len(values)) * 10).to(half)
    for gate, up in ((values, torch.ones_like(values)), (values, others), (others, values)):
        assert_contract(function(gate, up), oracle(gate, up), gate)


@pytest.mark.parametrize("approximate", APPROXIMATIONS)
def test_gelu_is_no_worse_than_pytorch(isa, dtype, approximate):
    x = spread_out(50_000) if dtype == torch.float32 else every_value(dtype)
    x = x[x.isfinite() & (x.abs() < 1e38)]
    expected = oracles.gelu(x, approximate)
    quick = approximate == "quick"
    theirs = x * torch.sigmoid(1.702 * x) if quick else F.gelu(x, approximate=approximate)

    def worst(result):
        return ((result.double() - expected).abs() / x.double().abs().clamp(min=1)).max()

    assert worst(cpuops.gelu(x, approximate=approximate)) <= worst(theirs)


@each_gated
def test_extremes_follow_float64(backend, dtype, function, oracle):
    inf, nan = float("inf"), float("nan")
    values = torch.tensor([100, -100, 1e30, -1e30, 1e-4, -1e-4, 0, inf, -inf, nan]).to(dtype)
    ups = torch.tensor([1e-4, -3, 0, nan]).to(dtype)
    gate, up = torch.cartesian_prod(values, ups).unbind(1)
    result, expected = function(gate, up), oracle(gate, up).to(dtype)
    # What PyTorch's own GELU makes of +inf depends on the CPU.
    known = (gate != inf) | (backend != "composite") | (function.func is not cpuops.gelu_and_mul)
    rtol = max(2e-6, torch.finfo(dtype).eps)
    torch.testing.assert_close(
        result[known], expected[known], rtol=rtol, atol=1e-35, equal_nan=True
    )


def test_bfloat16_results_are_the_float32_ones_rounded_to_even(isa):
    """Every gate, NaN payloads included. From 17 on, SiLU is exact, so the products hold ties."""
    gate = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).repeat(4, 1)
    up = torch.stack([gate[0].flip(0), *(torch.full_like(gate[0], c) for c in (1.5, -3, 1.25))])
    expected = cpuops.silu_and_mul(gate.float(), up.float()).bfloat16()
    assert_same_bits(cpuops.silu_and_mul(gate, up), expected, equal_nan=True)


@each_gated
def test_infinite_up_follows_the_composite(isa, function, oracle):
    gate, up = torch.tensor([2.0, -2, 0, 2]), torch.tensor([1.0, 1, 1, -1]) * float("inf")
    result = function(gate, up)
    with cpuops.disabled():
        torch.testing.assert_close(result, function(gate, up), equal_nan=True)


@pairwise(backend=BACKENDS, dtype=DTYPES, functions=GATED, width=[1, 9, 513, 2049, 3420, 14337])
def test_calling_forms_at_any_width_and_alignment(backend, dtype, functions, width):
    function, oracle = functions
    x = (torch.randn(3 * 2 * width + 1) * 30).to(dtype)[1:].view(3, 2 * width)  # past both caps
    gate, up = x[:, :width], x[:, width:]
    result = function(x)
    assert result.dtype == dtype
    assert result.is_contiguous()
    assert_near(result, oracle(gate, up), 1e-6)
    assert_near(function(x, swapped=True), oracle(up, gate), 1e-6)
    assert_same_bits(function(gate, up), result)


@pytest.mark.parametrize("function", [cpuops.silu_and_mul, cpuops.situ_glu, cpuops.gelu])
@given(data=st.data())
def test_any_shape_and_strides(isa, function, data):
    shape = data.draw(st.lists(st.integers(0, 4), max_size=3))
    x = torch.randn(*shape, 2 * data.draw(st.integers(0, 70))).bfloat16()
    result = function(draw_layout(data, x))
    assert result.is_contiguous()
    assert_same_bits(result, function(x))


def test_broadcast_and_scalar_inputs(backend):
    gate, up = torch.randn(1, 40).expand(3, 40), torch.randn(3, 1).expand(3, 40)
    assert_near(cpuops.silu_and_mul(gate, up), oracles.silu_and_mul(gate, up))
    assert_near(cpuops.silu_and_mul(gate[0, 0], up[0, 0]), oracles.silu_and_mul(gate, up)[0, 0])
    assert_near(cpuops.gelu(gate[0, 0]), oracles.gelu(gate[0, 0]))


@pairwise(backend=BACKENDS, dtype=DTYPES, name=["silu_and_mul", "situ_glu", "gelu_and_mul"])
def test_out_is_written_whole_and_nothing_around_it(backend, dtype, name):
    function = getattr(cpuops, name)
    for width in range(131):
        x = torch.randn(2, 2 * width).to(dtype)
        room = torch.full((4, width + 2), float("nan"), dtype=dtype)
        out = room[1:3, 1 : width + 1]
        assert function(x, out=out) is out
        assert_same_bits(out, function(x))
        assert room.isnan().sum() == room.numel() - out.numel()


@pytest.mark.parametrize("shift", [0, 1, 40, 64])
def test_out_may_overlap_the_input(backend, shift):
    x = torch.randn(5, 128)
    expected = cpuops.silu_and_mul(x)
    assert_same_bits(cpuops.silu_and_mul(x, out=x[:, shift : shift + 64]), expected)


def test_out_may_be_transposed(backend):
    x = torch.randn(2, 5, 20)
    assert_same_bits(cpuops.situ_glu(x, out=relaid(torch.zeros(2, 5, 10))), cpuops.situ_glu(x))


def test_offsets_past_two_to_the_31():
    room = torch.empty(2**31 + 64, dtype=torch.bfloat16)  # only the touched pages are ever mapped
    x = room.as_strided((2, 32), (2**31, 1)).copy_(torch.randn(2, 32))
    assert_same_bits(cpuops.silu_and_mul(x), cpuops.silu_and_mul(x.contiguous()))


@pairwise(isa=ISAS, dtype=DTYPES, functions=GATED)
def test_gradients(isa, dtype, functions):
    function, oracle = functions
    x = (torch.randn(3, 2 * 37) * 5).to(dtype)
    assert_gradients_near(function, lambda x: oracle(x[:, :37], x[:, 37:]), x)
    assert_gradients_near(
        partial(function, swapped=True), lambda x: oracle(x[:, 37:], x[:, :37]), x
    )
    assert_gradients_near(function, oracle, relaid(x), x.flip(0))


@each_gated
def test_gradients_far_out(isa, function, oracle):
    gate = torch.tensor([100, -100, 1e30, -1e30, 1e-4, 0])
    for one in gate.split(1):
        assert_gradients_near(
            function, oracle, torch.cat([one, torch.ones(1)]), torch.ones(2) / 200
        )


@pytest.mark.parametrize("approximate", APPROXIMATIONS)
def test_gelu_gradients(isa, dtype, approximate):
    functions = (partial(module.gelu, approximate=approximate) for module in (cpuops, oracles))
    assert_gradients_near(*functions, (torch.randn(4, 50) * 3).to(dtype))


def test_layers_pass_their_options_on(backend):
    x = torch.randn(3, 16) * 9
    first, second = x.chunk(2, -1)
    assert_near(cpuops.SiluAndMul(swapped=True)(x), oracles.silu_and_mul(second, first))
    assert_near(cpuops.SiluAndMul(swapped=True)(first, second), oracles.silu_and_mul(first, second))
    assert_near(cpuops.SituGLU(2.0, 3.0, True)(x), oracles.situ_glu(second, first, 2, 3))
    assert_near(cpuops.GeluAndMul("quick", True)(x), oracles.gelu_and_mul(second, first, "quick"))
    assert_near(cpuops.GELU("quick")(x), oracles.gelu(x, "quick"))


def test_gelu_into_out(backend, dtype):
    x = torch.randn(5, 70).to(dtype)
    expected = cpuops.gelu(x, approximate="tanh")
    for out in (torch.empty_like(x), torch.empty_like(x.T.contiguous()).T, x):
        assert cpuops.gelu(x, approximate="tanh", out=out) is out
        assert_same_bits(out, expected)
