from torch import nn

import torch_cpuops as cpuops
from tests.support import random_rotation, ternary_linear


class Block(nn.Module):
    """Every layer once."""

    def __init__(self):
        super().__init__()
        self.norm = cpuops.RMSNorm(128)
        self.project = ternary_linear(128, 256, activations="float", rotation=random_rotation(128))
        self.conv = cpuops.CausalConv1d(256, 4, activation="silu")
        self.rule = cpuops.GatedDeltaRule(use_qk_l2norm_in_kernel=True)
        self.glu = cpuops.SituGLU()
        parts = (ternary_linear(128, 128, activations="float") for _ in range(3))
        self.mlp = cpuops.PQ2MLP(*parts, cpuops.SiluAndMul())

    def forward(self, x):
        mixed = self.conv(self.project(self.norm(x)).mT)[0].mT
        q, k = mixed.unflatten(-1, (4, 64)).chunk(2, dim=2)
        out, _ = self.rule(
            q, k, self.glu(mixed).unflatten(-1, (2, 64)), -x[..., :2].abs(), x[..., 2:4].sigmoid()
        )
        return self.mlp(out.flatten(2))
