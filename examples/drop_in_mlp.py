"""A Llama-style MLP whose activation is one fused kernel. It trains and moves like any other."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_cpuops as cpuops


class MLP(nn.Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(hidden, 2 * intermediate, bias=False)
        self.activation = cpuops.SiluAndMul()
        self.down_proj = nn.Linear(intermediate, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_up_proj(x)))


mlp, x = MLP(1024, 3584), torch.randn(8, 1024)
gate, up = mlp.gate_up_proj(x).chunk(2, dim=-1)
plain = mlp.down_proj(F.silu(gate) * up)
print(f"{cpuops.isa()} kernels; largest difference: {(mlp(x) - plain).abs().max():.1e}")
