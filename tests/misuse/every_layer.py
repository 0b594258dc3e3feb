import torch
from torch import nn

import torch_cpuops as cpuops
from tests.samples.draw import Draw
from tests.samples.packed import blocks_of


class EveryLayer(nn.Module):
    """Token numbers below 50, `[B, T]`, to `[B, T, 128]`."""

    def __init__(self, activations="int8"):
        super().__init__()
        draw = Draw("model")

        def linear(bias=None):
            blocks = blocks_of(draw, "PQ2_0", 128, 128)
            return cpuops.PQ2Linear.from_blocks(blocks, bias, activations=activations)

        self.embedding = cpuops.PQ2Embedding.from_blocks(blocks_of(draw, "PQ2_0", 50, 128))
        self.norm = cpuops.RMSNorm(128)
        self.conv = cpuops.CausalConv1d(128, 4, bias=False, activation="silu")
        self.conv.weight.data = draw.floats(128, 4, dtype=torch.float32)
        self.rule = cpuops.GatedDeltaRule(use_qk_l2norm_in_kernel=True)
        self.linear = linear(draw.floats(128, dtype=torch.float32))
        self.mlp = cpuops.PQ2MLP(linear(), linear(), linear(), cpuops.SiluAndMul())
        self.gates = nn.ModuleList([cpuops.SiluAndMul(), cpuops.SituGLU(), cpuops.GeluAndMul()])
        self.gelu = cpuops.GELU()

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens))
        heads = self.conv(x.mT)[0].mT.unflatten(-1, (4, 32))
        g, beta = -heads[..., 0].abs(), heads[..., 1].abs().clamp(max=1)
        mixed = self.rule(heads, heads, heads, g, beta)[0].flatten(2)
        y = self.mlp(self.linear(mixed))
        for gate in self.gates:
            y = gate(x, y)
        return self.gelu(y)
