"""One list of calls, for the tests that hold for every op."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

import torch_cpuops as cpuops
from tests.support import (
    delta_inputs,
    delta_net_inputs,
    delta_state,
    random_rotation,
    ternary,
    ternary_linear,
)
from torch_cpuops import pq2
from torch_cpuops.delta_rule.net_step import delta_net_step
from torch_cpuops.widened import widened_linear


class Sample(NamedTuple):
    op: str
    function: Callable  # of the tensors that `inputs` makes
    inputs: Callable  # of a number of tokens; the first tensor has them along axis 1
    differentiable: bool = True


def _randn(*shapes):
    return lambda tokens: [torch.randn([tokens if n == "T" else n for n in s]) for s in shapes]


def _delta_inputs(tokens, per_channel=False):
    inputs = delta_inputs(2, tokens, sizes=(48, 64), per_channel=per_channel)
    return [*inputs, delta_state(inputs)]


def _delta_rule(q, k, v, g, beta, state):
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return cpuops.gated_delta_rule(q, k, v, g, beta, initial_state=state, **options)


def _conv(x, weight, bias, state):
    options = {"activation": "silu", "initial_state": state, "output_final_state": True}
    return cpuops.causal_conv1d(x.mT, weight, bias, **options)


def _conv_update(x, state, weight):
    return cpuops.causal_conv1d_update(x.mT, state, weight)


def _net_step_inputs(batch):
    """A step has one token, so the batch stands in for them."""
    x, qkv, z, conv_state, state, *weights = delta_net_inputs(batch, sizes=(48, 64))
    return [x.transpose(0, 1), qkv, z, conv_state, *weights, state]


def _net_step(x, qkv, z, conv_state, *rest):
    return delta_net_step(x.transpose(0, 1), qkv, z, conv_state, rest[-1], *rest[:-1], 1e-6)


def _into(function):
    return lambda x, out: function(x, out=out)


def _pq2_samples():
    torch.manual_seed(0)
    packed, rotation = pq2.pack(ternary(200, 256)[0]), random_rotation(256)
    gate, up = (ternary_linear(256, 384, bias=False, activations="float") for _ in range(2))
    down = ternary_linear(384, 130, bias=False, activations="float")
    embedding = pq2.PQ2Embedding.from_packed(packed, rotation=rotation)
    x = _randn((2, "T", 256))

    def gemm(x, bias):
        return cpuops.pq2_gemm(x, packed, bias, activations="float", rotation=rotation)

    return {
        "gemm": Sample("pq2_gemm", gemm, _randn((2, "T", 256), (200,))),
        "gemm_int8": Sample("pq2_gemm", partial(cpuops.pq2_gemm, packed=packed), x),
        "mlp": Sample("pq2_mlp", pq2.PQ2MLP(gate, up, down, cpuops.SituGLU()), x),
        "project": Sample("pq2_project", partial(pq2.project, layers=[gate, up]), x, False),
        "embedding": Sample(
            "pq2_embedding", embedding, lambda t: [torch.randint(200, (2, t))], False
        ),
    }


_WIDE, _HALF = (2, "T", 600), (2, "T", 300)

FUNCTIONAL = {
    "silu": Sample("silu_and_mul", cpuops.silu_and_mul, _randn(_WIDE)),
    "situ": Sample("situ_glu", partial(cpuops.situ_glu, linear_beta=None), _randn(_HALF, _HALF)),
    "geglu": Sample("gelu_and_mul", cpuops.GeluAndMul("tanh", swapped=True), _randn(_WIDE)),
    "gelu": Sample("gelu", cpuops.gelu, _randn(_HALF)),
    "delta": Sample("gated_delta_rule", _delta_rule, _delta_inputs),
    "kda": Sample("gated_delta_rule", _delta_rule, partial(_delta_inputs, per_channel=True)),
    "conv": Sample("causal_conv1d", _conv, _randn(_HALF, (300, 4), (300,), (2, 300, 3))),
    "norm": Sample(
        "rms_norm",
        lambda x, w, gate: cpuops.rms_norm(x, w, gate=gate),
        _randn(_HALF, (300,), _HALF),
    ),
    "widened": Sample("widened_linear", widened_linear, _randn(_HALF, (200, 300), (200,))),
    **_pq2_samples(),
}
IN_PLACE = {
    "silu_out": Sample("silu_and_mul_out", _into(cpuops.silu_and_mul), _randn(_WIDE, _HALF), False),
    "situ_out": Sample("situ_glu_out", _into(cpuops.situ_glu), _randn(_WIDE, _HALF), False),
    "geglu_out": Sample(
        "gelu_and_mul_out", _into(cpuops.gelu_and_mul), _randn(_WIDE, _HALF), False
    ),
    "gelu_out": Sample("gelu_out", _into(cpuops.gelu), _randn(_HALF, _HALF), False),
    "delta_update": Sample(
        "gated_delta_rule_update", cpuops.gated_delta_rule_update, _delta_inputs, False
    ),
    "net_step": Sample("delta_net_step", _net_step, _net_step_inputs, False),
    "conv_update": Sample(
        "causal_conv1d_update", _conv_update, _randn(_HALF, (2, 300, 4), (300, 4)), False
    ),
}
ALL = {**FUNCTIONAL, **IN_PLACE}
DIFFERENTIABLE = {name: sample for name, sample in ALL.items() if sample.differentiable}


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


def each(samples):
    return pytest.mark.parametrize("sample", samples.values(), ids=samples)


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def run(function, inputs, with_gradients):
    """All that a call gives: its results, its inputs afterwards, and perhaps their gradients."""
    inputs = [x.detach().clone().requires_grad_(with_gradients) for x in inputs]
    results = as_tuple(function(*inputs))
    if not with_gradients:
        return (*results, *inputs)
    weights = [torch.arange(r.numel()).view(r.shape).to(r).cos() for r in results]
    return (*results, *inputs, *torch.autograd.grad(results, inputs, weights))
