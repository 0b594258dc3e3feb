"""The rules arrive with DTensor, whichever is imported first. The two ranks import it first."""

import re

import torch

from tests.support import run_python
from torch_cpuops.distributed.axes import AXES

ONE_RANK = """
import sys, torch, torch_cpuops as cpuops
assert "torch.distributed.tensor" not in sys.modules
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
mesh = init_device_mesh("cpu", (2,))
x = distribute_tensor(torch.ones(4, 8), mesh, [Shard(0)], src_data_rank=None)
layer = parallelize_module(cpuops.PackedLinear(32, 6), mesh, ColwiseParallel())
print(*cpuops.silu_and_mul(x).to_local().shape, layer.matrix.out_features)
"""


def test_our_import_leaves_dtensor_for_later():
    result = run_python("-c", ONE_RANK)
    assert result.stdout.split() == ["2", "4", "3"], result.stderr


def test_every_op_with_a_backward_pass_has_both_rules():
    names = torch._C._dispatch_get_all_op_names()
    backward = {
        name.removeprefix("cpuops::")
        for name in names
        if re.fullmatch(r"cpuops::(?!pq2_)\w+_backward", name)  # those call the packed ops
    }
    assert len(backward) >= 10
    assert backward | {name.removesuffix("_backward") for name in backward} <= set(AXES)
