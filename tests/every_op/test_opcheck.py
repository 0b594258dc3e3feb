"""`torch.library.opcheck` on every op, with the arguments that the functions really pass."""

import pytest
import torch

from tests import samples
from tests.samples.draw import LargeDraw
from tests.samples.raw import OP_NAMES, map_tensors, ops
from tests.support import OpsCalled, delta_inputs, delta_state, relaid

RAW_ONLY = [name for name, op in samples.OPS.items() if not op.samples]

# The quick one is strided: there a fake that copies its input's strides shows.
each_layout = pytest.mark.parametrize(
    "layout",
    [relaid, pytest.param(torch.clone, marks=pytest.mark.slow)],
    ids=["strided", "contiguous"],
)


def calls_of(sample):
    inputs = sample.inputs(3)
    with OpsCalled() as recorder:
        samples.run(sample.function, inputs, sample.differentiable)
    return recorder.calls


@samples.each(samples.ALL)
@each_layout
def test_op_and_its_backward(sample, layout):
    for op, args in calls_of(sample):
        needs_gradients = sample.differentiable and "backward" not in op.name()

        def prepare(x, needs_gradients=needs_gradients):
            return layout(x.detach()).requires_grad_(needs_gradients and x.is_floating_point())

        torch.library.opcheck(op, map_tensors(prepare, args))


def test_packed_sequences_and_pools():
    inputs = delta_inputs(tokens=5)
    bounds, slots = torch.tensor([0, 2, 2, 5]), torch.tensor([3, -1, 0])
    x, weight = torch.randn(1, 6, 5), torch.randn(6, 4)
    pool = {"cu_seqlens": bounds, "state_indices": slots}
    torch.library.opcheck(ops.gated_delta_rule_update, (*inputs, delta_state(inputs, 4)), pool)
    torch.library.opcheck(ops.causal_conv1d_update, (x, torch.randn(4, 6, 3), weight), pool)
    for op, args in ((ops.gated_delta_rule, inputs), (ops.causal_conv1d, (x, weight))):
        torch.library.opcheck(op, tuple(x.requires_grad_() for x in args), {"cu_seqlens": bounds})


@pytest.mark.parametrize("name", RAW_ONLY)
@each_layout
def test_an_op_without_a_sample(name, layout):
    arguments = samples.valid_call(name, LargeDraw(name, 3, {}))
    torch.library.opcheck(getattr(ops, name), map_tensors(layout, tuple(arguments.values())))


def test_no_op_is_left_out():
    checked = {op.name() for sample in samples.ALL.values() for op, _ in calls_of(sample)}
    assert sorted([*(name.removeprefix("cpuops::") for name in checked), *RAW_ONLY]) == OP_NAMES
