"""What each step means, in float64, on one whole sequence with no cache and no padding."""

import math

import torch

from tests import oracles
from tests.blocks import weights_of
from torch_cpuops import packed
from torch_cpuops.graph import steps as s

CURVES = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu_none": oracles.gelu,
    "gelu_tanh": lambda x: oracles.gelu(x, "tanh"),
    "gelu_quick": lambda x: oracles.gelu(x, "quick"),
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
    "sigmoid": torch.sigmoid,
}


def evaluate(steps, result, tokens, inputs, mask=None):
    buffers, cache, inputs = [], {}, iter(inputs)

    def read(x):
        if isinstance(x, s.Span):
            return buffers[x.buffer][:, x.first : x.first + x.width]
        return None if x is None else x.double().flatten()

    for step in steps:
        match step:
            case s.Input():
                out = next(inputs).double()
            case s.Embed(table):
                out = weight_of(table)[tokens]
            case s.Join(parts, factors):
                out = torch.cat([read(x) * f for x, f in zip(parts, factors, strict=True)], 1)
            case s.Add(x, other):
                out = read(x) + read(other)
            case s.Multiply(x, other):
                out = read(x) * read(other)
            case s.Activate(x, up, curve, beta, linear_beta):
                out = activate(read(x), read(up), curve, beta, linear_beta)
            case s.Clamp(x, low, high):
                out = read(x).clamp(low, high)
            case s.Norm():
                out = norm(step, read(step.x), read(step.weight), read(step.bias))
            case s.Project(x, matrix, bias):
                out = read(x) @ weight_of(matrix).T + (0 if bias is None else read(bias))
            case s.Rotate():
                out = rotate(step, read(step.x), read(step.cos), read(step.sin))
            case s.Store(keys, values, heads, layer):
                out = cache[layer] = [read(x).unflatten(1, (heads, -1)) for x in (keys, values)]
            case s.Attend():
                out = attend(step, read(step.queries), *cache[step.layer])
            case s.SelfAttend():
                out = self_attend(step, *map(read, (step.queries, step.keys, step.values)), mask)
            case s.DeltaNet():
                out = delta_net(step, *map(read, (step.qkv, step.z, step.a, step.b)))
            case s.Route():
                out = route(step, read(step.scores))
            case s.Experts(x, index, arguments):
                out = experts(read(x), buffers[index], **dict(arguments))
        buffers.append(out)
    return read(result)


def weight_of(matrix):
    if matrix.format is None:
        return matrix.data.double()
    blocks = packed.unpack(packed.PackedMatrix(matrix.data, matrix.format, matrix.outputs))
    weight = weights_of(blocks, matrix.format)
    if matrix.signs is None:
        return weight
    return weight @ oracles.rotation_matrix(matrix.block_size, matrix.signs).T


def activate(x, up, curve, beta=1.0, linear_beta=None):
    up = torch.ones_like(x) if up is None else up
    if curve == "situ":
        return oracles.situ_glu(x, up, beta, linear_beta)
    return (beta * torch.tanh(x / beta) if curve == "tanh" else CURVES[curve](x)) * up


def norm(step, x, weight, bias):
    x = x.unflatten(1, (-1, step.size))
    if step.subtracts_mean:
        x = x - x.mean(2, keepdim=True)
    x = x / (x.square().mean(2, keepdim=True) + step.eps).sqrt()
    if weight is not None:
        x = x * (weight.view(-1, step.size) + step.zero_centered)
    return (x if bias is None else x + bias.view(-1, step.size)).flatten(1)


def rotate(step, x, cos, sin):
    heads, width = x.unflatten(1, (-1, step.size)).clone(), cos.shape[1]
    partners = [i ^ 1 if step.is_interleaved else (i + width // 2) % width for i in range(width)]
    own = slice(step.first, step.first + width)
    part = heads[..., own].clone()
    heads[..., own] = part * cos[:, None] + part[..., partners] * sin[:, None]
    return heads.flatten(1)


def attend(step, queries, keys, values):
    queries, group = queries.unflatten(1, (step.heads, -1)), step.heads // keys.shape[1]
    keys, values = (x.repeat_interleave(group, 1) for x in (keys, values))
    scores = torch.einsum("thd,shd->hts", queries, keys) * step.scale
    if step.softcap:
        scores = step.softcap * torch.tanh(scores / step.softcap)
    back = torch.arange(len(queries))[:, None] - torch.arange(len(keys))
    hidden = (back.abs() >= (step.window or math.inf)) | ((back < 0) & step.is_causal)
    sinks = torch.full([step.heads], -math.inf) if step.sinks is None else step.sinks
    sinks = sinks.double()[:, None, None].expand(-1, len(queries), 1)
    weights = torch.cat([scores.masked_fill(hidden, -math.inf), sinks], 2).softmax(2)[..., :-1]
    return torch.einsum("hts,shd->thd", weights, values).flatten(1)


def self_attend(step, queries, keys, values, mask):
    queries, group = queries.unflatten(1, (step.heads, -1)), step.heads // step.key_heads
    keys, values = (
        x.unflatten(1, (step.key_heads, -1)).repeat_interleave(group, 1) for x in (keys, values)
    )
    weights = (torch.einsum("thd,shd->hts", queries, keys) * step.scale).exp()
    weights = weights.tril() if step.is_causal else weights
    weights = weights * mask if step.is_masked and mask is not None else weights
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-300)
    return torch.einsum("hts,shd->thd", weights, values).flatten(1)


def delta_net(step, qkv, z, a, b):
    heads, keys, values = step.state_shape
    mixed = oracles.causal_conv1d(qkv.T[None], step.conv_weight[:, 0], None, "silu")[0].mT
    q, k = mixed[..., : -heads * values].unflatten(2, (2, -1, keys)).unbind(2)
    v = mixed[..., -heads * values :].unflatten(2, (heads, values))
    g = -step.A_log.double().exp() * (a + step.dt_bias.double()).exp().log1p()
    out, _ = oracles.gated_delta_rule(q, k, v, g[None], b.sigmoid()[None], None, None, True)
    return oracles.rms_norm(out, step.norm_weight, step.eps, gate=z.view(out.shape))[0].flatten(1)


def route(step, scores):
    """Each token's weight for every expert."""
    shares = scores.softmax(1) if step.curve == "softmax" else scores.sigmoid()
    ranks = (shares if step.bias is None else shares + step.bias).unflatten(1, (step.groups, -1))
    order = ranks.sort(2).values[..., -2:].sum(2).argsort(1, descending=True).argsort(1)
    ranks = ranks.masked_fill(order[..., None] >= step.kept_groups, -math.inf).flatten(1)
    weights = shares * (ranks.argsort(1, descending=True).argsort(1) < step.top_k)
    if step.renormalizes:
        weights = weights / weights.sum(1, keepdim=True)
    return weights * step.scale * (1 if step.expert_scales is None else step.expert_scales)


def experts(x, weights, hidden_features, out_features, activation="silu", **given):
    def product(x, name, expert, outputs):
        matrix = s.Matrix(given[f"{name}_data"][expert], given[f"{name}_format"], outputs)
        bias = given.get(f"{name}_bias")
        return x @ weight_of(matrix).T + (0 if bias is None else bias[expert])

    total = 0
    for expert, weight in enumerate(weights.T):
        up = product(x, "up", expert, hidden_features)
        if given["gate_data"] is None:
            hidden = activate(up, None, activation)
        elif "alpha" in given:
            gate = product(x, "gate", expert, hidden_features).clamp(max=given["gate_limit"])
            up = up.clamp(-given["up_limit"], given["up_limit"]) + given["up_offset"]
            hidden = gate * (given["alpha"] * gate).sigmoid() * up
        else:
            hidden = activate(product(x, "gate", expert, hidden_features), up, activation)
        total = total + weight[:, None] * product(hidden, "down", expert, out_features)
    return total
