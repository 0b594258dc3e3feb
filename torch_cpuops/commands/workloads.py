"""Inputs like a real model's, and the ops as a user would write them in eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..packed import TERNARY, describe


def eager_silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def eager_situ_glu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (25 * torch.tanh(up / 25))


def eager_delta_rule(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The token loop, in the dtype of `state`. For one token, nothing in PyTorch is quicker."""
    q, k, v, g, beta = (x.to(state.dtype).unsqueeze(3) for x in inputs)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    outs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        update = beta[:, t, :, :, None] * (v[:, t] - k[:, t] @ state)
        state.addcmul_(k[:, t].mT, update)
        outs.append((q[:, t] @ state).squeeze(2) * q.shape[-1] ** -0.5)
    return torch.stack(outs, dim=1).to(inputs[2].dtype), state


def eager_chunked_delta_rule(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The same for many tokens. It is quicker than the composite, which also guards each reset."""
    q, k, v, g, beta = (x.to(state.dtype).transpose(1, 2) for x in inputs)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    whole = q * q.shape[-1] ** -0.5, k, v, g[..., None], beta[..., None]
    outs = []
    for q, k, v, g, beta in zip(*(x.split(32, dim=2) for x in whole), strict=True):
        total = g.cumsum(2)
        so_far, since = total.exp(), (total - total.mT).tril().exp().tril()
        links, news = beta * (k @ k.mT) * since, beta * (v - (k * so_far) @ state)
        updates = torch.linalg.solve_triangular(links, news, upper=False, unitriangular=True)
        outs.append((q * so_far) @ state + (q @ k.mT * since) @ updates)
        state = so_far[:, :, -1:] * state + (k * since[:, :, -1, :, None]).mT @ updates
    return torch.cat(outs, dim=2).transpose(1, 2).contiguous().to(inputs[2].dtype), state


def delta_rule_inputs(
    batch: int, tokens: int, key_heads: int, value_heads: int, size: int = 128
) -> tuple[list[Tensor], Tensor]:
    """`[q, k, v, g, beta]` in Qwen3.5's dtypes, with unit keys and mild decay, and a state."""
    q, k = (F.normalize(torch.randn(batch, tokens, key_heads, size), dim=-1) for _ in range(2))
    v = torch.randn(batch, tokens, value_heads, size)
    g, beta = -0.1 * torch.rand(batch, tokens, value_heads), torch.rand(batch, tokens, value_heads)
    state = 0.1 * torch.randn(batch, value_heads, size, size)
    return [q.bfloat16(), k.bfloat16(), v.bfloat16(), g, beta.bfloat16()], state


def ternary_blocks(outputs: int, inputs: int) -> Tensor:
    """The PQ2_0 blocks of a random ternary matrix."""
    ternary = [b for b in range(256) if all((b >> shift) & 3 != 3 for shift in (0, 2, 4, 6))]
    format = describe(TERNARY)
    shape = (outputs, inputs // format.block_weights)
    picks = torch.randint(len(ternary), (*shape, format.block_bytes - 2), dtype=torch.int32)
    scales = (0.5 + torch.rand(*shape, 1)).mul(inputs**-0.5).bfloat16().half()
    codes = torch.tensor(ternary, dtype=torch.uint8)[picks]
    return torch.cat([scales.view(torch.uint8), codes], dim=-1).flatten(1)
