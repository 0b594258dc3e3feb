"""Ops in place of plain code, through both doors. The uncompiled function is the oracle."""

import math
from functools import partial
from random import Random

import pytest
import torch
import torch.nn.functional as F

from tests.graph.compiling import spellings
from tests.graph.compiling.harness import DOORS, Interpreted, assert_agree

SEEDS = range(12)
WIDTH = 24


@pytest.fixture(params=DOORS.values(), ids=list(DOORS))
def door(request):
    return request.param


def check(door, cases, *inputs, tolerance=2e-5):
    """One graph for all `(op, function)`, which must call just these ops."""
    own = [[x.clone() for x in inputs] for _ in cases]  # or they would share values

    def together(*flat):
        starts = range(0, len(flat), len(inputs))
        return [f(*flat[i : i + len(inputs)]) for (_, f), i in zip(cases, starts, strict=True)]

    flat = [x for each in own for x in each]
    results, ran = door(together, *flat)
    assert_agree(results, together(*flat), tolerance)
    assert sorted(ran.elements()) == sorted(name for name, _ in cases if name)


def gated_case(random):
    (name, function), cut = spellings.gated(random), spellings.halves(random)
    return name, lambda x: function(*cut(x))


def test_gated_activations(door):
    check(door, [gated_case(Random(seed)) for seed in range(24)], 6 * torch.randn(2, 3, WIDTH))


def test_gelu(door):
    randoms = map(Random, SEEDS)
    cases = [("gelu", spellings.product(r, *spellings.gelu_factors(r))) for r in randoms]
    check(door, cases, 3 * torch.randn(5, WIDTH))


def test_rms_norm(door):
    cases = [("rms_norm", spellings.rms_norm(Random(seed))) for seed in SEEDS]
    check(door, cases, 0.1 * torch.randn(2, 3, WIDTH), torch.randn(WIDTH))


def layer_norm_case(random):
    norm, modulate = spellings.layer_norm(random), spellings.modulation(random)
    has_residual, is_modulated = random.random() < 0.5, random.random() < 0.6

    def function(x, residual, weight, bias, condition):
        normed = norm(x + residual if has_residual else x, weight, bias)
        return modulate(normed, *condition[:, None].chunk(2, -1)) if is_modulated else normed

    return "layer_norm", function


LAYER_NORM_SHAPES = (2, 3, WIDTH), (2, 3, WIDTH), (WIDTH,), (WIDTH,), (2, 2 * WIDTH)


def test_layer_norm(door):
    cases = [layer_norm_case(Random(seed)) for seed in SEEDS]
    check(door, cases, *map(torch.randn, LAYER_NORM_SHAPES))


@pytest.mark.parametrize("seed", range(6))
def test_layer_norm_takes_its_residual_and_its_modulation(seed):
    compiled = Interpreted(layer_norm_case(Random(seed))[1])
    compiled(*map(torch.randn, LAYER_NORM_SHAPES))
    assert [entry.op for entry in compiled.report.matched] == ["cpuops.layer_norm"]
    assert not compiled.report.missed


def attention_inputs():
    """The last sequence has no key to see."""
    mask = torch.arange(7) < torch.tensor([7, 3, 0])[:, None]
    return torch.randn(3, 2, 5, 8), torch.randn(3, 2, 7, 8), torch.randn(3, 2, 7, 8), mask


def test_attention(door):
    functions = [spellings.attention(Random(seed)) for seed in range(24)]
    unmasked = [lambda q, k, v, _, f=f: f(q, k, v, None) for f in functions[:6]]
    cases = [("encoder_attention", function) for function in functions + unmasked]
    check(door, cases, *attention_inputs(), tolerance=1e-3)  # Adding -1e4 rounds the scores.


def test_causal_and_grouped_attention(door):
    sdpa = F.scaled_dot_product_attention
    cases = [
        ("decode_attention", lambda q, k: sdpa(q, k, k * 2, is_causal=True, enable_gqa=True)),
        ("encoder_attention", lambda q, k: sdpa(q, k, k * 2, enable_gqa=True)),
        ("encoder_attention", lambda q, k: (q[0] @ q[1].mT).softmax(-1) @ q[0]),
    ]
    check(door, cases, torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8))


def test_attention_with_its_heads_in_the_batch(door):
    def attend(q, k, v, mask, beta):
        bias = torch.where(mask, 0, -math.inf)[:, None].expand(-1, 2, -1).reshape(6, 1, 7)
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        return torch.baddbmm(bias, q, k.mT, beta=beta, alpha=0.3).softmax(-1).bmm(v)

    cases = [("encoder_attention", partial(attend, beta=beta)) for beta in (0, 1)]
    check(door, cases, *attention_inputs())


def rms(x, axis=-1):
    return x * (x.square().mean(axis, keepdim=True) + 1e-6).rsqrt()


def shared(function, finish):
    def both(a, b):
        inner = function(a)
        return finish(inner, a, b), inner

    return both


def test_near_misses_of_activations_and_norms(door):
    misses = [
        lambda a, b: F.silu(a) * b[:, :1],
        lambda a, b: F.silu(a[..., :1]) * b,
        lambda a, b: F.silu(a) + b,
        lambda a, b: F.silu(a) * torch.full((), 2.0).sqrt().view(1, 1, 1),
        lambda a, b: F.silu(a.clamp(max=7)) * 1.001 + b,
        lambda a, b: a * torch.sigmoid(1.01 * a) * b,
        lambda a, b: a * torch.sigmoid(b) * b.flip(0).sigmoid(),
        lambda a, b: torch.where(a > 50, a, F.silu(a)) * b,
        lambda a, b: F.silu(a).nan_to_num() * b,
        lambda a, b: F.silu(a).clamp(max=2e9) * b,
        lambda a, b: 4 * torch.tanh(a / 5) * a.sigmoid() * b,
        lambda a, b: 0.5 * a * (1 + torch.tanh(0.8 * (a + 0.044715 * a**3))),
        lambda a, b: (F.silu(a.double()) * b).float(),
        shared(F.silu, lambda inner, a, b: inner * b),
        shared(lambda a: a.square().mean(-1, keepdim=True), lambda v, a, b: a * v.rsqrt()),
        lambda a, b: rms(a, 1),
        lambda a, b: rms(a, (1, 2)),
        lambda a, b: b * (a.square().mean(-1, keepdim=True) + 1e-6).rsqrt(),
        lambda a, b: a * (a.square().mean(-1) + 1e-6).rsqrt()[:, None],
        lambda a, b: a / (a.square().mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda a, b: (a - a.mean(-1, keepdim=True)) / (a.var(-1, keepdim=True) + 1e-5).sqrt(),
        lambda a, b: F.layer_norm(a, a.shape[1:]),
        lambda a, b: F.silu(a.half()).view(torch.bfloat16) * b.bfloat16(),
    ]
    check(door, [(None, miss) for miss in misses], *torch.randn(2, 6, 6, 6))


def test_near_misses_of_attention(door):
    sdpa, rows = F.scaled_dot_product_attention, lambda mask: mask[:, None, :, None]

    def with_weights(q, k, v, mask):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    def with_other_queries_sums(q, k, v, mask):
        scores = q @ k.mT
        powers = (scores - scores.amax(-1, keepdim=True)).exp()
        return (powers / powers.sum(-1, keepdim=True).mT) @ v

    misses = [
        lambda q, k, v, mask: sdpa(q, k, v, mask[:, None, None] & rows(mask)),
        lambda q, k, v, mask: sdpa(q, k, v, rows(mask)),
        lambda q, k, v, mask: sdpa(q, k, v, mask[None, :, None]),
        lambda q, k, v, mask: sdpa(q, k, v, mask[:, None, None].float()),
        lambda q, k, v, mask: sdpa(q, k, v, v[:, :1, None, :, 0]),
        lambda q, k, v, mask: sdpa(q, k, v, torch.ones(6, 6, dtype=torch.bool).triu()),
        lambda q, k, v, mask: sdpa(q[:, :, :4], k, v, is_causal=True),
        lambda q, k, v, mask: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, mask: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v, mask: (q @ k.mT).clamp(-1e3, 1e3).softmax(-1) @ v,
        lambda q, k, v, mask: (50 * (q @ k.mT / 50).tanh()).softmax(-1) @ v,
        lambda q, k, v, mask: ((q @ k.mT).softmax(-1) * mask[:, None, None]) @ v,
        lambda q, k, v, mask: (q @ k.mT).masked_fill(mask[:, None, None], -20).softmax(-1) @ v,
        lambda q, k, v, mask: (q @ k.mT).masked_fill(mask[:, None], -1e9).softmax(-1) @ v,
        lambda q, k, v, mask: (q @ k.mT).masked_fill(mask, -1e9).softmax(-1) @ v,
        with_weights,
        with_other_queries_sums,
    ]
    mask = (torch.rand(6, 6) < 0.6).index_fill(1, torch.tensor(0), True)
    check(door, [(None, miss) for miss in misses], *torch.randn(3, 6, 6, 6, 6), mask)


def test_dropout_in_training_stays(door):
    def function(q, k, v):
        written = F.dropout((q @ k.mT).softmax(-1), 0.5) @ v
        fused = F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
        return written, fused, F.dropout(F.silu(q), 0.5) * k

    ones = torch.ones(1, 2, 16, 8)
    results, ran = door(function, ones, ones.clone(), ones.clone())
    assert not ran and all(result.std() > 0.1 for result in results)


def test_half_types_round_once_and_keep_their_dtype(door):
    cases = [(name, lambda x, w, f=f: f(x)) for name, f in map(gated_case, map(Random, range(4)))]
    cases += [("rms_norm", spellings.rms_norm(Random(seed))) for seed in range(4)]
    cases += [("layer_norm", lambda x, w: F.layer_norm(x + x.flip(0), [WIDTH], w))]
    check(
        door, cases, torch.randn(5, WIDTH).bfloat16(), torch.randn(WIDTH).bfloat16(), tolerance=0.02
    )


def test_a_result_keeps_its_strides(door):
    x = torch.randn(3, 4, WIDTH).transpose(0, 1)
    result, ran = door(lambda x: F.gelu(rms(x)), x)
    assert ran == {"gelu": 1, "rms_norm": 1} and result.stride() == x.stride()
    assert_agree(result, F.gelu(rms(x)))


def test_gradients():
    activations = [gated_case(Random(seed))[1] for seed in range(4)]

    def function(x, weight):
        gated = [activation(x + shift) for shift, activation in enumerate(activations)]
        heads = rms(torch.stack(gated, 1)) * weight
        return F.layer_norm(F.scaled_dot_product_attention(heads, heads, F.gelu(heads)), [12])

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, WIDTH), (12,))]
    compiled, direction = Interpreted(function), torch.randn(2, 4, 5, 12)
    result, expected = compiled(*inputs), function(*inputs)
    assert compiled.ran["gelu"]
    assert_agree(result, expected)
    assert_agree(*(torch.autograd.grad(each, inputs, direction) for each in (result, expected)))


def test_dynamic_shapes_give_one_graph():
    def function(q, k, v, mask):
        scores = (q @ k.mT * 0.3).masked_fill(~mask[:, None, None], -math.inf)
        mixed = rms(scores.softmax(-1) @ v)
        gate, up = F.layer_norm(mixed, q.shape[-1:]).chunk(2, -1)
        return F.silu(gate) * up

    compiled = Interpreted(function, dynamic=True)
    for batch, heads, tokens, size in ((2, 3, 5, 8), (4, 2, 9, 62), (3, 3, 3, 16)):
        inputs = (
            *(torch.randn(batch, heads, tokens, size) for _ in "qkv"),
            torch.rand(batch, tokens) < 2,
        )
        assert_agree(compiled(*inputs), function(*inputs))
        assert set(compiled.ran) == {"encoder_attention", "rms_norm", "layer_norm", "silu_and_mul"}
    assert len(compiled.graphs) == 1
