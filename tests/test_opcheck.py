"""`torch.library.opcheck` on every op, with the arguments that the functions really pass."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests import samples
from tests.support import OpsCalled, delta_inputs, delta_state, relaid, ternary
from torch_cpuops import pq2


def calls_of(sample):
    with OpsCalled() as recorder:
        samples.run(sample.function, sample.inputs(3), sample.differentiable)
    return recorder.calls


@samples.each(samples.ALL)
@pytest.mark.parametrize("layout", [torch.clone, relaid], ids=["contiguous", "strided"])
def test_op_and_its_backward(sample, layout):
    for op, args in calls_of(sample):
        needs_gradients = sample.differentiable and "backward" not in op.name()

        def prepare(x, needs_gradients=needs_gradients):
            return layout(x.detach()).requires_grad_(needs_gradients and x.is_floating_point())

        torch.library.opcheck(op, tree_map_only(torch.Tensor, prepare, args))


def test_packed_sequences_and_pools():
    ops, inputs = torch.ops.cpuops, delta_inputs(tokens=5)
    bounds, slots = torch.tensor([0, 2, 2, 5]), torch.tensor([3, -1, 0])
    x, weight = torch.randn(1, 6, 5), torch.randn(6, 4)
    pool = {"cu_seqlens": bounds, "state_indices": slots}
    torch.library.opcheck(ops.gated_delta_rule_update, (*inputs, delta_state(inputs, 4)), pool)
    torch.library.opcheck(ops.causal_conv1d_update, (x, torch.randn(4, 6, 3), weight), pool)
    for op, args in ((ops.gated_delta_rule, inputs), (ops.causal_conv1d, (x, weight))):
        torch.library.opcheck(op, tuple(x.requires_grad_() for x in args), {"cu_seqlens": bounds})


@pytest.mark.parametrize("layout", [torch.clone, relaid], ids=["contiguous", "strided"])
def test_packing(layout):
    blocks = ternary(5, 256)[0]
    torch.library.opcheck(torch.ops.cpuops.pq2_pack, (layout(blocks),))
    torch.library.opcheck(torch.ops.cpuops.pq2_unpack, (layout(pq2.pack(blocks).data), 5))


def test_no_op_is_left_out():
    checked = {op.name() for sample in samples.ALL.values() for op, _ in calls_of(sample)}
    names = torch._C._dispatch_get_all_op_names()
    public = {name for name in names if name.startswith("cpuops::") and "::_" not in name}
    assert public - checked == {"cpuops::pq2_pack", "cpuops::pq2_unpack"}
