"""Any spelling of a step is matched, and a near miss is not. The oracle is the spelling itself."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_cpuops as cpuops
from tests.support import assert_near
from torch_cpuops.graph import Bound, Part, Reading

WIDTH = 24


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w, self.b = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))

    def forward(self, x, cos, sin):
        return self.function(self, x, cos, sin)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.table, self.angles = nn.Embedding(8, WIDTH), nn.Embedding(64, 16)
        self.layers = nn.ModuleList([Layer(function)])

    def forward(self, tokens, positions):
        return self.layers[0](self.table(tokens), *self.angles(positions).chunk(2, -1))


class NoSeams:
    def adjust(self, module):
        pass

    def is_idle(self, hook):
        return False

    def registered(self, classes):
        return []

    def functions(self):
        return []

    def logits(self, model, recorder, past, tokens, positions):
        return model(tokens, positions)


def heads(x, size=8):
    return x.unflatten(-1, (-1, size))


def rms(x, eps=1e-2):
    return x * (x.pow(2).mean(-1, keepdim=True) + eps) ** -0.5


def halves(x):
    return torch.cat([-x[..., x.size(-1) // 2 :], x[..., : x.size(-1) // 2]], -1)


def rotated(x, cos, sin, turn=halves):
    return x * cos[:, :, None] + turn(x) * sin[:, :, None]


def in_pairs(_, x, cos, sin):
    even, odd, cos, sin = (
        heads(x)[..., ::2],
        heads(x)[..., 1::2],
        cos[:, :, None, :4],
        sin[:, :, None, :4],
    )
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(2)


def at_the_end(_, x, cos, sin):
    passed, part = heads(x, 12).split([4, 8], -1)
    return torch.cat([passed, rotated(part, cos, sin)], -1).flatten(2)


def in_place(_, x, *__):
    y = 2 * x
    y.clamp_(-1, 1)
    y += x
    return y


def through_a_view(_, x, *__):
    y = 2 * x
    y[..., :4].mul_(3)
    return y + x


# Each with the steps that it becomes, apart from inputs and joins.
SPELLINGS = {
    "rms": (lambda m, x, *_: m.w * rms(x), "Norm"),
    "zero-centred": (lambda m, x, *_: rms(x) * (1 + m.w), "Norm"),
    "torch's rms": (lambda m, x, *_: F.rms_norm(x, [WIDTH], m.w, 0.1), "Norm"),
    "our rms": (lambda m, x, *_: cpuops.rms_norm(x, m.w, eps=0.1), "Norm"),
    "layer norm": (lambda m, x, *_: F.layer_norm(x, [WIDTH], m.w, m.b), "Norm"),
    "by hand": (lambda m, x, *_: m.b + rms(x - x.mean(-1, keepdim=True)) * m.w, "Norm"),
    "groups": (lambda m, x, *_: rms(heads(x)).flatten(2) * m.w, "Norm Multiply"),
    "rotary": (lambda _, x, *angles: rotated(heads(x), *angles).flatten(2), "Rotate"),
    "backwards": (lambda _, x, cos, sin: rotated(heads(x), sin, -cos).flatten(2), "Rotate"),
    "pairs": (in_pairs, "Rotate"),
    "a part": (at_the_end, "Rotate"),
    "swiglu": (lambda _, x, *__: F.silu(x[..., 12:]) * x[..., :12], "Activate"),
    "swapped": (lambda _, x, *__: x[..., :12] * F.gelu(x[..., 12:]), "Activate"),
    "situ": (lambda _, x, *__: cpuops.situ_glu(*x.chunk(2, -1), beta=2, linear_beta=3), "Activate"),
    "a cap": (lambda _, x, *__: torch.tanh(x / 1.5) * 1.5, "Activate"),
    "clip": (lambda _, x, *__: x.clip(max=0.5), "Clamp"),
    "hardtanh": (lambda _, x, *__: F.hardtanh(x), "Clamp"),
    "in place": (in_place, "Clamp Add"),
    "a difference": (lambda m, x, *_: (x - x.flip(-1)) * m.w + m.b, "Add Multiply Add"),
    "one column": (lambda _, x, *__: x[..., :1].sigmoid() * x, "Activate Multiply"),
}
NEAR_MISSES = {
    "another axis": (lambda _, x, *__: rms(x.mT).mT, "across tokens|no step|shape"),
    "eps outside": (lambda _, x, *__: x / (x.pow(2).mean(-1, True).sqrt() + 1e-6), "no step"),
    "a sum": (lambda _, x, *__: x * (x.pow(2).sum(-1, True) + 1e-6).rsqrt(), "no step"),
    "the largest of all": (lambda _, x, *__: x / x.abs().max(), "no step"),
    "a fake quantizer": (lambda _, x, *__: (x * 1000).round() / 1000, "no step"),
    "a guard": (lambda _, x, *__: x.nan_to_num(), "no step"),
    "a long call": (lambda _, x, *__: 2 * x if x.numel() > 1 << 20 else x, "shape of the call"),
    "another slope": (lambda _, x, *__: F.leaky_relu(x), "no step"),
    "a late clamp": (lambda _, x, *__: F.mish(x).clamp(max=1e4), "no step"),
    "an earlier token": (lambda _, x, *__: x + x.roll(1, 1), "across tokens"),
    "another sequence": (lambda _, x, *__: x.flip(0), "another order"),
    "the number of tokens": (lambda _, x, *__: x * (1 + x.size(1)), "shape of the call"),
    "the place in the call": (lambda _, x, *__: x + torch.arange(x.size(1))[:, None], "place"),
    "dropout": (lambda _, x, *__: F.dropout(x, 0.5), "no step"),
    "a value in Python": (lambda _, x, *__: x if x.sum() > 0 else -x, "reads a value"),
    "a write through a view": (through_a_view, "another view"),
    "a write to a weight": (lambda m, x, *_: x + m.b.data.add_(1), "tensor of its own"),
    "a rounding": (lambda _, x, *__: x.to(torch.int8).float(), "no step"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling(name):
    function, steps = SPELLINGS[name]
    model = Model(function).eval()
    whole = Reading(model, NoSeams()).whole
    assert isinstance(whole, Bound), whole
    found = [type(step).__name__ for step in whole.match.steps]
    assert [each for each in found if each not in ("Input", "Join")] == ["Embed", *steps.split()]
    tokens, positions = torch.randint(8, (3, 7)), torch.randint(64, (3, 7))
    angles = [model.angles(positions).flatten(0, 1).detach()] * len(whole.match.inputs)
    part = Part(3, 7, 0, None, 7, [], [], [], [])
    out = whole.program.run(tokens.flatten(), angles, [part], torch.float32)
    assert_near(out, model(tokens, positions).flatten(0, 1).detach(), 1e-5)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss(name):
    function, reason = NEAR_MISSES[name]
    model = Model(function).eval()
    before = model.layers[0].b.clone()
    reading = Reading(model, NoSeams())
    assert isinstance(reading.whole, str)
    assert re.search(reason, reading.layers["layers.0"])
    assert torch.equal(model.layers[0].b, before)
