"""The ops' definitions in float64, written as plainly as possible and without the package."""

import math
from itertools import pairwise

import numpy as np
import torch


def silu_and_mul(gate, up):
    gate, up = gate.double(), up.double()
    return gate * torch.sigmoid(gate) * up


def situ_glu(gate, up, beta=4.0, linear_beta=25.0):
    gate, up = gate.double(), up.double()
    up = up if linear_beta is None else linear_beta * torch.tanh(up / linear_beta)
    return beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * up


def gelu(x, approximate="none"):
    x = x.double()
    if approximate == "none":
        return x * torch.erfc(-x / math.sqrt(2)) / 2
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y), which does not cancel
        return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * torch.sigmoid(1.702 * x)


def gelu_and_mul(gate, up, approximate="none"):
    return gelu(gate, approximate) * up.double()


def _pieces(batch, tokens, cu_seqlens):
    if cu_seqlens is None:
        return [(b, 0, tokens) for b in range(batch)]
    return [(0, start, end) for start, end in pairwise(cu_seqlens.tolist())]


def gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None
):
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / torch.sqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    heads = v.shape[2]
    key_head = [j // (heads // q.shape[2]) for j in range(heads)]
    q, k = q[:, :, key_head], k[:, :, key_head]
    decay = torch.exp(g if g.dim() == 4 else g[..., None])

    outs, states = [], []
    for n, (b, start, end) in enumerate(_pieces(*q.shape[:2], cu_seqlens)):
        state = v.new_zeros(heads, q.shape[-1], v.shape[-1])
        state = state if initial_state is None else initial_state[n].double()
        for q_t, k_t, v_t, decay_t, beta_t in zip(
            *(x[b, start:end].unbind() for x in (q, k, v, decay, beta)), strict=True
        ):
            state = decay_t[:, :, None] * state
            update = beta_t[:, None] * (v_t - (state * k_t[:, :, None]).sum(1))
            state = state + k_t[:, :, None] * update[:, None, :]
            outs.append(scale * (state * q_t[:, :, None]).sum(1))
        states.append(state)
    return torch.stack(outs).view(v.shape) if outs else v.clone(), torch.stack(states)


def causal_conv1d(x, weight, bias=None, activation=None, initial_state=None, cu_seqlens=None):
    x, weight = x.double(), weight.double()
    channels, taps = weight.shape
    outs, states = [], []
    for n, (b, start, end) in enumerate(_pieces(x.shape[0], x.shape[2], cu_seqlens)):
        state = x.new_zeros(channels, taps - 1) if initial_state is None else initial_state[n]
        for t in range(start, end):
            window = torch.cat([state.double(), x[b, :, t : t + 1]], dim=1)
            outs.append((window[:, -taps:] * weight).sum(1))
            state = window[:, 1:]
        states.append(state.double())
    out = torch.stack(outs).view(x.mT.shape).mT if outs else x.clone()
    out = out if bias is None else out + bias.double()[:, None]
    return out * torch.sigmoid(out) if activation else out, torch.stack(states)


def rms_norm(x, weight, eps=1e-6, zero_centered=False, gate=None, gate_activation="silu"):
    x, weight = x.double(), weight.double()
    out = x / torch.sqrt((x * x).mean(-1, keepdim=True) + eps) * (weight + zero_centered)
    if gate is None:
        return out
    return out * torch.sigmoid(gate.double()) * (gate if gate_activation == "silu" else 1)


def layer_norm(x, weight=None, bias=None, eps=1e-5, residual=None, scale=None, shift=None):
    def given(tensor, default):
        return default if tensor is None else tensor.double()

    x = x.double() + given(residual, 0)
    x = x - x.mean(-1, keepdim=True)
    out = x / torch.sqrt((x * x).mean(-1, keepdim=True) + eps) * given(weight, 1) + given(bias, 0)
    return out * (1 + given(scale, 0)) + given(shift, 0)


def delta_net_step(x, qkv, z, conv_state, state, conv, a, b, A_log, dt_bias, norm, eps):
    """The result and the two new states."""
    _, heads, keys, values = state.shape
    mixed, conv_state = causal_conv1d(qkv.mT, conv[:, 0], None, "silu", conv_state)
    width = (qkv.shape[-1] - heads * values) // 2
    q, k, v = mixed.mT.split([width, width, heads * values], dim=-1)
    q, k, v = q.unflatten(-1, (-1, keys)), k.unflatten(-1, (-1, keys)), v.unflatten(-1, (heads, -1))
    step = torch.logaddexp(x.double() @ a.double().T + dt_bias.double(), torch.tensor(0.0))
    g, beta = -torch.exp(A_log.double()) * step, torch.sigmoid(x.double() @ b.double().T)
    out, state = gated_delta_rule(q, k, v, g, beta, None, state, use_qk_l2norm_in_kernel=True)
    return rms_norm(out, norm, eps, gate=z.view(out.shape)).flatten(2), conv_state, state


def decode_attention(q, k, v, scale=None, starts=None, gate=None):
    (batch, heads, tokens, size), positions = q.shape, k.size(2)
    out = torch.zeros(batch, heads, tokens, v.size(3), dtype=torch.float64)
    k, v = (x.double().repeat_interleave(heads // x.size(1), dim=1) for x in (k, v))
    for b in range(batch):
        for t in range(tokens):
            seen = slice(0 if starts is None else int(starts[b]), positions - tokens + t + 1)
            scores = (k[b, :, seen] * q[b, :, t, None]).sum(-1) * (scale or size**-0.5)
            out[b, :, t] = (scores.softmax(-1)[..., None] * v[b, :, seen]).sum(1)
    return out if gate is None else out * torch.sigmoid(gate.double())


def encoder_attention(q, k, v, mask=None, scale=None):
    (batch, heads, tokens, size), positions = q.shape, k.size(2)
    out = torch.zeros(batch, tokens, heads, v.size(3), dtype=torch.float64)
    k, v = (x.double().repeat_interleave(heads // x.size(1), dim=1) for x in (k, v))
    mask = torch.tensor(True) if mask is None else mask
    for t, seen in enumerate(mask.expand(batch, heads, tokens, positions).unbind(2)):
        scores = (k * q[:, :, t, None]).sum(-1) * (scale or size**-0.5)
        weights = scores.exp() * seen
        out[:, t] = (weights[..., None] * v).sum(2) / weights.sum(-1, keepdim=True).clamp(min=1e-99)
    return out


def pq2_blocks(codes, scales):
    """GGUF's bytes for `[N, K]` codes and `[N, K / 128]` scales."""
    fours = codes.numpy().reshape(*scales.shape, 32, 4)
    code_bytes = (fours * np.array([1, 4, 16, 64])).sum(-1).astype(np.uint8)
    scale_bytes = scales.numpy().astype("<f2")[..., None].view(np.uint8)
    return torch.from_numpy(np.concatenate([scale_bytes, code_bytes], -1)).flatten(1)


def pq2_weight(codes, scales):
    return (codes.double() - 1) * scales.half().double().repeat_interleave(128, dim=1)


def int8_activations(x):
    """Rounded as the contract says, in float32, with a straight-through gradient."""
    groups = x.detach().float().numpy().reshape(-1, 32)
    scales = np.abs(groups).max(-1, keepdims=True, initial=0) / np.float32(127)
    steps = np.rint(groups / np.where(scales == 0, np.float32(1), scales))
    rounded = torch.from_numpy(steps.astype(np.float64) * scales).view(x.shape)
    return rounded + (x.double() - x.detach().double())


def rotation_matrix(block_size, signs):
    """`R` such that the rotated input is `x @ R`."""
    index = range(block_size)
    rows = [[(-1.0) ** (i & j).bit_count() for j in index] for i in index]
    block = torch.tensor(rows, dtype=torch.float64) / math.sqrt(block_size)
    return signs.double()[:, None] * torch.block_diag(*[block] * (len(signs) // block_size))


def r8_rotation(column_bytes):
    """The `[K, K]` matrix that takes an input to the one that R8's codes multiply."""
    count, exponents = len(column_bytes), (column_bytes % 128).double()
    signs = 1 - 2 * (column_bytes // 128).double()
    matrix = torch.diag(signs * 2 ** (exponents - 64) * (exponents > 0))
    size = min(2 ** max(count.bit_length() - 1, 0), 128)
    for first in range(0, count - size + 1, size):
        run = slice(first, first + size)
        matrix[run] = rotation_matrix(size, torch.ones(size)).T @ matrix[run]
    if count % size:
        matrix[-size:] = rotation_matrix(size, signs[-size:]).T @ matrix[-size:]
    return matrix


def r8_rows(blocks):
    """Codes times scales."""
    scales = blocks[:-1, :4].flatten().clone().view(torch.float32)
    return blocks[:-1, 4:].view(torch.int8).double() * scales[:, None]
