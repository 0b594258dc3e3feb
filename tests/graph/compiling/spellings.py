"""Ways to write each kernel, drawn from a `random.Random`, and code that only looks like one."""

import math

import torch
import torch.nn.functional as F

SIGMOIDS = (
    torch.sigmoid,
    lambda x: 1 / (1 + torch.exp(-x)),
    lambda x: (1 + (-x).exp()).reciprocal(),
)
SQUARES = (torch.square, lambda x: x * x, lambda x: x**2, lambda x: x.pow(2.0))
MEANS = (
    lambda x: x.mean(-1, keepdim=True),
    lambda x: x.mean(x.dim() - 1).unsqueeze(-1),
    lambda x: x.sum(-1)[..., None] / x.shape[-1],
)
OVER_ROOTS = (
    lambda x, v: x * torch.rsqrt(v),
    lambda x, v: x / v.sqrt(),
    lambda x, v: v.pow(-0.5) * x,
)


def product(random, *factors):
    """Multiplies functions' results in a random order."""
    first, *others = random.sample(factors, len(factors))

    def multiply(*args):
        result = first(*args)
        for other in others:
            result = result * other(*args)
        return result

    return multiply


def gelu_factors(random):
    kind, sigmoid = random.choice(["none", "tanh", "quick"]), random.choice(SIGMOIDS)
    if kind == "quick":
        return [lambda x, *_: x, lambda x, *_: sigmoid(1.702 * x)]
    if random.random() < 0.3:
        return [lambda x, *_: F.gelu(x, approximate=kind)]
    curves = {
        "none": [lambda x: torch.erf(x / math.sqrt(2)), lambda x: (x * 0.5**0.5).erf()],
        "tanh": [
            lambda x: torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))),
            lambda x: (0.7978845608 * x * (1 + 0.044715 * x * x)).tanh(),
        ],
    }
    curve = random.choice(curves[kind])
    return [lambda x, *_: 0.5 * x, lambda x, *_: 1 + curve(x)]


def gated(random):
    """The op's name, and a function of the gate and of `up`."""
    name, sigmoid = random.choice(["silu_and_mul", "gelu_and_mul", "situ_glu"]), SIGMOIDS
    sigmoid, beta = random.choice(sigmoid), random.choice([0.7, 4.0, 11])
    cap = random.choice([None, 2.5, 25]) if name == "situ_glu" else None
    factors = {
        "silu_and_mul": random.choice(
            [[lambda g, u: F.silu(g)], [lambda g, u: g, lambda g, u: sigmoid(g)]]
        ),
        "gelu_and_mul": gelu_factors(random),
        "situ_glu": [lambda g, u: beta * torch.tanh(g / beta), lambda g, u: sigmoid(g)],
    }[name]
    return name, product(random, *factors, lambda g, u: cap * (u / cap).tanh() if cap else u)


def halves(random):
    cut = random.choice(
        [
            lambda x: x.chunk(2, -1),
            lambda x: x.split(x.shape[-1] // 2, -1),
            lambda x: (x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]),
            lambda x: x.unflatten(-1, (2, -1)).unbind(-2),
            lambda x: (x[..., ::2], x[..., 1::2]),
        ]
    )
    step = random.choice([1, -1])
    return lambda x: cut(x)[::step]


def rms_norm(random):
    """A function of `x` and a weight."""
    eps, square = random.choice([1e-5, 1e-6, 0.01]), random.choice(SQUARES)
    mean, over_root = random.choice(MEANS), random.choice(OVER_ROOTS)
    normed = random.choice(
        [
            lambda x: over_root(x.float(), mean(square(x.float())) + eps).to(x.dtype),
            lambda x: over_root(x, eps + x.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1]),
            lambda x: F.rms_norm(x, x.shape[-1:], eps=eps),
        ]
    )
    scaled = random.choice([lambda n, w: n, lambda n, w: w * n, lambda n, w: n * (1 + w)])
    return lambda x, weight: scaled(normed(x), weight)


def layer_norm(random):
    """A function of `x`, a weight and a bias."""
    eps, square = random.choice([1e-5, 1e-12, 0.01]), random.choice(SQUARES)
    mean, over_root = random.choice(MEANS), random.choice(OVER_ROOTS)
    return random.choice(
        [
            lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b, eps),
            lambda x, w, b: F.layer_norm(x, x.shape[-1:], eps=eps) * w,
            lambda x, w, b: b + w * over_root(x - mean(x), mean(square(x - mean(x))) + eps),
            lambda x, w, b: over_root(x - mean(x), x.var(-1, False, keepdim=True) + eps) * w + b,
        ]
    )


def modulation(random):
    return random.choice(
        [
            lambda n, scale, shift: n * (1 + scale) + shift,
            lambda n, scale, shift: shift + (scale + 1.0) * n,
            lambda n, scale, shift: n + n * scale + shift,
            lambda n, scale, shift: torch.addcmul(shift, n, 1 + scale),
            lambda n, scale, shift: n * (1 + scale),
        ]
    )


def rotary(random):
    """A function of `[batch, heads, tokens, size]` and of `[tokens, size / 2, 2]`: cos and sin."""

    def in_halves(x, table):
        cos, sin = (torch.cat([each, each], -1) for each in table.unbind(-1))
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def in_pairs(x, table):
        (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), table[..., 0], table[..., 1]
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)

    def as_complex(x, table):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.view_as_complex(table)).flatten(-2).type_as(x)

    def in_part(x, table):
        half = x.shape[-1] // 2
        return torch.cat([in_halves(x[..., :half], table[:, : half // 2]), x[..., half:]], -1)

    return random.choice([in_halves, in_pairs, as_complex, in_part])


def attention(random):
    """A function of q, k, v and a bool `[batch, keys]`, or None."""
    hidden = random.choice([-math.inf, -1e9, -1e4, torch.finfo(torch.float32).min])
    hide = random.choice(
        [
            lambda s, m: s.masked_fill(~m[:, None, None], hidden),
            lambda s, m: s.masked_fill(m.long().unsqueeze(1).unsqueeze(2) == 0, hidden),
            lambda s, m: torch.where(m[:, None, None, :].expand_as(s), s, hidden),
            lambda s, m: s + torch.where(m, 0, hidden)[:, None, None],
            lambda s, m: s + (1 - m[:, None, None].float()) * max(hidden, -1e30),
        ]
    )
    scores = random.choice(
        [
            lambda q, k: q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1]),
            lambda q, k: torch.einsum("bhtd,bhsd->bhts", q, k) * 0.3,
            lambda q, k: (q * 0.25) @ k.mT,
        ]
    )

    def written_out(q, k, v, mask):
        s = scores(q, k)
        return F.dropout((s if mask is None else hide(s, mask)).softmax(-1), 0.5, False) @ v

    def fused(q, k, v, mask):
        mask = None if mask is None else mask[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask)

    def fused_additive(q, k, v, mask):
        if mask is not None:
            mask = torch.where(mask, 0, hidden)[:, None, None].expand(-1, 1, q.shape[2], -1)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.2)

    return random.choice([written_out, written_out, fused, fused_additive])
