"""`packed.quantize`, read back by the `gguf` package, and beside llama.cpp's recorded errors."""

import json

import gguf
import pytest
import torch

from tests.blocks import weights_of
from tests.packed import llama_cpp_cases as cases
from tests.pairwise import pairwise
from tests.support import jobs_of, relaid, threads
from torch_cpuops import packed
from torch_cpuops.packed.crowding import is_slightly_changed

PLAIN, SEARCHED = ["Q8_0", "Q4_0"], cases.SEARCHED
each_format = pytest.mark.parametrize("format", PLAIN + SEARCHED)
each_searched = pytest.mark.parametrize("format", SEARCHED)


def rounded(weight, format):
    return weights_of(packed.quantize(weight, format), format).float()


@pytest.mark.parametrize("format", PLAIN)
def test_quantize_gives_llama_cpps_bytes(format, dtype):
    weight = torch.randn(4000, 608) * torch.logspace(-9, 3, 4000)[:, None]
    weight[0] = 0
    weight[1] = torch.arange(608) % 32 * 0.5  # ties, under scales of 1 or -2
    weight[1, ::32] = 127 if format == "Q8_0" else 16
    weight[2], weight[3] = -weight[1], torch.tensor([1.0, -1.0]).repeat(304)
    weight[4] = weight[1].nextafter(torch.zeros(()))
    weight = weight.to(dtype)
    expected = gguf.quantize(weight.float().numpy(), gguf.GGMLQuantizationType[format])
    assert torch.equal(packed.quantize(relaid(weight), format), torch.from_numpy(expected))


@each_searched
def test_the_error_is_no_larger_than_llama_cpps(format):
    theirs = json.loads(cases.RECORDING.read_text())["errors"][format]
    ratios = {
        name: cases.error_of(rounded(weight, format), weight) / theirs[name]
        for name, weight in cases.weights().items()
    }
    assert max(ratios.values()) <= 1, ratios


@pytest.fixture(scope="module")
def reference():
    """Made before any test chooses an instruction set."""
    weight = torch.cat([each[:5] for each in cases.weights().values()])
    return weight, {f: packed.quantize(weight, f) for f in ["R8", *PLAIN, *SEARCHED]}


def test_every_instruction_set_writes_the_same_bytes(reference, isa):
    weight, expected = reference
    for format, blocks in expected.items():
        assert torch.equal(packed.quantize(weight, format), blocks), format


@pytest.mark.parametrize("format", ["R8", "Q5_0", "Q4_K"])
def test_threads_share_the_rows_and_change_nothing(format):
    weight = torch.randn(300, 512)
    weight[:, 5] *= 100
    with threads(1):
        expected = packed.quantize(weight, format)
    with threads(3):
        assert torch.equal(packed.quantize(weight, format), expected)
        assert {planned for _, planned, _ in jobs_of(lambda: packed.quantize(weight, format))} == {
            3
        }


@pairwise(format=["R8", *PLAIN, *SEARCHED], kind=[torch.bfloat16, torch.float16, torch.float64])
def test_only_the_values_count(format, kind):
    weight = torch.randn(37, 512).to(kind)
    expected = packed.quantize(weight.float(), format)
    spread = weight.repeat_interleave(2, 1)[:, ::2]
    for same in (weight, weight.T.contiguous().T, spread, torch.nn.Parameter(weight)):
        assert torch.equal(packed.quantize(same, format), expected)
    assert packed.quantize(weight.to("meta"), format).shape == expected.shape
    if format != "R8":
        assert torch.equal(packed.quantize(weight[20:21], format), expected[20:21])
        stack = weight[:36].view(3, 12, 512).transpose(0, 1)
        assert torch.equal(packed.quantize(stack, format)[5, 2], expected[29])


@pytest.mark.parametrize("format", ["R8", "Q8_0", "Q4_K"])
def test_half_precision_is_not_copied(format):
    weight = torch.randn(2048, 256).bfloat16().T.contiguous().T
    with torch.profiler.profile(profile_memory=True) as profile:
        blocks = packed.quantize(weight, format)
    assert max(event.cpu_memory_usage for event in profile.events()) == blocks.nbytes


def test_a_packed_weight_is_read_as_its_values():
    weight = packed.PackedLinear.from_linear(torch.nn.Linear(256, 20), "Q8_0").weight
    for format in ("R8", "Q4_K"):
        assert torch.equal(packed.quantize(weight, format), packed.quantize(weight.clone(), format))


@each_format
def test_zeros_and_weights_too_small_for_a_scale_become_zero(format):
    assert not rounded(torch.randn(3, 256) * torch.tensor([[0], [1e-40], [1e-20]]), format).any()


@each_format
def test_constant_blocks(format):
    weight = torch.tensor([[1.0], [-1.0], [0.3], [-0.07], [65504], [-65504]]).expand(-1, 256)
    torch.testing.assert_close(rounded(weight, format), weight, rtol=2e-3, atol=0)


@each_searched
def test_small_and_large_weights_are_as_precise(format):
    weight = torch.randn(20, 256).clamp(-4, 4)
    usual = cases.error_of(rounded(weight, format), weight)
    for size in (1e-4, 65504 / 4):
        assert cases.error_of(rounded(size * weight, format), size * weight) < 1.25 * usual


@each_format
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1e8])
def test_quantize_refuses_what_no_scale_can_hold(format, bad):
    weight = torch.ones(40, 512)
    weight[21, 300] = bad
    with pytest.raises(ValueError, match=f"weight must be finite.*{format}, got a value of"):
        packed.quantize(weight, format)


@pytest.mark.parametrize(
    ("shape", "format", "message"),
    [
        ((2, 256), "Q4_K_M", "one of 'R8', 'Q8_0', .*got 'Q4_K_M'"),
        ((2, 48), "Q8_0", "K a multiple of 32"),
        ((2, 288), "Q6_K", "K a multiple of 256"),
        ((256,), "Q5_0", r"shape \[N, K\]"),
    ],
)
def test_refusals(shape, format, message):
    with pytest.raises(ValueError, match=message):
        packed.quantize(torch.ones(shape), format)


@each_searched
def test_only_a_small_change_from_the_levels_is_taken_for_one(format):
    for name, weight in cases.weights().items():
        base = rounded(weight, format)
        for ordinary in (weight, weight.bfloat16(), weight[:1], base, base.bfloat16()):
            assert not is_slightly_changed(ordinary, format), name
    base = rounded(weight := cases.weights()["normal"], format)
    step = 12**0.5 * (base - weight).std()
    for share in (0.005, 0.1):
        assert is_slightly_changed(base + share * step * torch.randn_like(base), format), share
