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

        def packed_linear(format):
            blocks = blocks_of(draw, format, 128, 128)
            return cpuops.PackedLinear.from_blocks(blocks, format, activations=activations)

        def stack(format):
            return blocks_of(draw, format, 3 * 128, 128).unflatten(0, (3, 128)), format

        self.table = cpuops.PackedEmbedding.from_blocks(blocks_of(draw, "Q5_1", 50, 128), "Q5_1")
        self.router = packed_linear("IQ4_NL")
        parts = map(packed_linear, ("Q4_0", "Q8_0", "MXFP4"))
        self.shared = cpuops.PackedMLP(*parts, cpuops.SiluAndMul())
        stacks = map(stack, ("Q4_1", "PQ2_0", "Q5_0"))
        self.experts = cpuops.PackedExperts.from_blocks(*stacks, activations=activations)

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens))
        heads = self.conv(x.mT)[0].mT.unflatten(-1, (4, 32))
        g, beta = -heads[..., 0].abs(), heads[..., 1].abs().clamp(max=1)
        mixed = self.rule(heads, heads, heads, g, beta)[0].flatten(2)
        y = self.mlp(self.linear(mixed))
        for gate in self.gates:
            y = gate(x, y)
        return self.gelu(y) + self.mixture(x + self.table(tokens), tokens)

    def mixture(self, x, tokens):
        """The tokens choose the experts, so that rounding cannot."""
        chosen = torch.stack([tokens % 3, tokens // 17], -1).flatten(0, 1)
        weights = self.router(x)[..., :2].softmax(-1).flatten(0, 1)
        return self.shared(x) + self.experts(x.flatten(0, 1), chosen, weights).view_as(x)
