"""Calls that are large enough to be shared between threads, and a model of every layer."""

import torch
from torch import nn

import torch_cpuops as cpuops
from tests.misuse.calls import Draw, run_on_copies, ternary_blocks
from torch_cpuops import pq2


def large_calls():
    draw = Draw("large")
    x = draw.floats(48, 1024, dtype=torch.float32)
    data = pq2.pack(ternary_blocks(draw, 1024, 1024)).data
    rule = {name: draw.floats(2, 24, 4, 64) for name in "qkv"} | {
        "g": draw.floats(2, 24, 4, high=0),
        "beta": draw.floats(2, 24, 4, low=0),
        "scale": None,
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": None,
    }
    state = draw.floats(2, 4, 64, 64, dtype=torch.float32)
    gradients = {"grad": rule["v"], "grad_final_state": state, "output_final_state": True}
    conv = {"x": draw.floats(2, 1024, 48), "weight": draw.floats(1024, 4)}
    mlp = {f"{part}_data": data for part in ("gate", "up", "down")}
    mlp |= {f"{part}_bias": None for part in ("gate", "up", "down")}
    mlp |= {"hidden_features": 1024, "out_features": 1024, "activation": "silu"}
    return [
        ("situ_glu", {"x": x.repeat(8, 1)}),
        ("rms_norm", {"x": x.repeat(8, 1), "weight": x[0]}),
        ("gated_delta_rule", rule),
        ("gated_delta_rule_update", {**rule, "state": state}),
        ("gated_delta_rule_backward", {**rule, **gradients, "initial_state": state}),
        ("causal_conv1d_update", {**conv, "state": draw.floats(2, 1024, 3)}),
        ("pq2_gemm", {"x": x, "data": data, "out_features": 1024}),
        ("pq2_mlp", {"x": x, **mlp}),
    ]


def run_all(calls):
    return [run_on_copies(*call) for call in calls]


class EveryLayer(nn.Module):
    """Token numbers below 50, `[B, T]`, to `[B, T, 128]`."""

    def __init__(self, activations="int8"):
        super().__init__()
        draw = Draw("model")

        def linear(bias=None):
            blocks = ternary_blocks(draw, 128, 128)
            return cpuops.PQ2Linear.from_blocks(blocks, bias, activations=activations)

        self.embedding = cpuops.PQ2Embedding.from_blocks(ternary_blocks(draw, 50, 128))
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
