"""A delta-net step under `torch.compile`: one graph, and the state advanced in place."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cpuops as cpuops


def step(x: Tensor, gates: Tensor, state: Tensor) -> Tensor:
    q, k, v = x.chunk(3, dim=2)
    g, beta = -F.softplus(gates[..., 0]), gates[..., 1].sigmoid()
    return cpuops.gated_delta_rule_update(q, k, v, g, beta, state, use_qk_l2norm_in_kernel=True)


compiled = torch.compile(step, fullgraph=True, dynamic=True)
x, gates = torch.randn(1, 40, 3 * 16, 128), torch.randn(1, 40, 16, 2)

state = torch.zeros(1, 16, 128, 128)
pieces = zip(x.split([30, 6, 4], dim=1), gates.split([30, 6, 4], dim=1), strict=True)
in_pieces = torch.cat([compiled(a.clone(), b.clone(), state) for a, b in pieces], dim=1)

at_once = step(x, gates, torch.zeros_like(state))
print(f"largest difference: {(in_pieces - at_once).abs().max():.1e}")
