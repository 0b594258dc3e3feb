"""Every fused path asks one question, so each notices every kind of change."""

import pytest
import torch
from torch import nn

import torch_cpuops as cpuops
from tests.models.small_models import build
from tests.support import OpsCalled, ternary_linear


def packed_mlp():
    parts = (ternary_linear(128, 128, bias=False) for _ in range(3))
    mlp = cpuops.PQ2MLP(*parts, cpuops.SiluAndMul())
    return mlp, mlp.activation, 128, "packed_mlp"


def projections():
    layers = [ternary_linear(128, 8, bias=False) for _ in range(2)]
    return lambda x: cpuops.pq2.project(x, layers), layers[1], 128, "packed_project"


def patched_mlp():
    cpuops.patch(mlp := build("llama").model.layers[0].mlp)
    return mlp, mlp.act_fn, mlp.hidden_size, "silu_and_mul"


def watch_by_hook(part, seen):
    return part.register_forward_pre_hook(lambda *_: seen.append(part)).remove


def watch_by_global_hook(part, seen):
    return nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)).remove


def watch_by_override(part, seen):
    forward = part.forward
    part.forward = lambda *inputs: seen.append(part) or forward(*inputs)
    return lambda: setattr(part, "forward", forward)


@pytest.mark.parametrize("watch", [watch_by_hook, watch_by_global_hook, watch_by_override])
@pytest.mark.parametrize("subject", [packed_mlp, projections, patched_mlp])
def test_a_watched_part_runs_and_is_fused_again_afterwards(subject, watch):
    (call, part, features, op), seen = subject(), []
    x, undo = torch.randn(2, features), watch(part, seen)
    try:
        call(x)
    finally:
        undo()
    assert part in seen
    with OpsCalled() as recorder:
        call(x)
    assert recorder.names == [op]
