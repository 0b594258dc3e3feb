"""Train LoRA adapters on a small language model whose own weights stay packed at 2 bits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_cpuops as cpuops
from torch_cpuops import pq2

WIDTH, VOCABULARY = 256, 64


def ternary_blocks(outputs: int, inputs: int) -> Tensor:
    return pq2.quantize(torch.randint(-1, 2, (outputs, inputs)) * inputs**-0.5)


class LoRA(nn.Module):
    def __init__(self, base: pq2.PQ2Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


torch.manual_seed(0)
gate, up, down = (pq2.PQ2Linear.from_blocks(ternary_blocks(WIDTH, WIDTH)) for _ in range(3))
mlp = pq2.PQ2MLP(gate, up, down, cpuops.SiluAndMul())
mlp.gate_proj, mlp.down_proj = LoRA(gate), LoRA(down)
embedding = pq2.PQ2Embedding.from_blocks(ternary_blocks(VOCABULARY, WIDTH))
norm = cpuops.RMSNorm(WIDTH).requires_grad_(False)
model = nn.Sequential(embedding, norm, mlp, pq2.PQ2Linear.from_packed(embedding.packed))

optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
for step in range(61):
    tokens = torch.randint(VOCABULARY, (128,))
    loss = F.cross_entropy(model(tokens), (tokens + 1) % VOCABULARY)  # learn to count
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step:2}: loss {loss.item():.3f}")
