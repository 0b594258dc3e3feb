"""The pq2_* ops only call the packed_* ops, and so keep the rules for every op."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import torch_cpuops as cpuops
from tests.models.small_models import native_calls
from tests.samples import OPS
from tests.samples.draw import LargeDraw
from tests.samples.raw import arguments_for, ops
from tests.support import assert_gradients_near, assert_near, assert_same_bits, ternary

NAMES = ["pack", "unpack", "gemm", "gemm_backward", "project", "embedding", "mlp", "mlp_backward"]
FORMATS = ["format", "other_format", "gate_format", "up_format", "down_format"]

# In inference mode a tracer meets the pq2 op itself, and otherwise only the packed one.
each_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


class Gemm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        blocks, self.dense = ternary(5, 128)
        self.packed = cpuops.pq2.pack(blocks)

    def forward(self, x, bias=None):
        return cpuops.pq2_gemm(x, self.packed, bias, activations="float")


@pytest.mark.parametrize("name", NAMES)
def test_each_calls_its_packed_op(name):
    packed_name = "packed_" + name.replace("gemm", "linear")
    entry = OPS[packed_name.removesuffix("_backward")]
    draw = LargeDraw(name, 3, dict.fromkeys(FORMATS, "PQ2_0"))
    arguments = (entry.arguments if entry.name == packed_name else entry.backward_arguments)(draw)
    with native_calls() as calls:
        found = getattr(ops, f"pq2_{name}")(**arguments_for(f"pq2_{name}", arguments))
    assert calls == {f"pq2_{name}": 1, packed_name: 1}
    assert_same_bits(found, getattr(ops, packed_name)(**arguments))


def test_opcheck_and_gradients():
    gemm, x, bias = Gemm(), torch.randn(3, 128, requires_grad=True), torch.randn(5)
    torch.library.opcheck(ops.pq2_gemm.default, (x, *gemm.packed, bias))
    assert_gradients_near(gemm, lambda x, bias: x @ gemm.dense.T + bias, x, bias)


@each_mode
def test_one_compiled_graph_casts_as_autocast_does(mode):
    gemm, counter = Gemm(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(gemm, backend=counter, fullgraph=True, dynamic=True)
    with mode(), torch.autocast("cpu", torch.bfloat16):
        for x in (torch.randn(3, 128), torch.randn(7, 128)):
            out = compiled(x)
            assert out.dtype == torch.bfloat16
            assert_near(out, x.bfloat16().double() @ gemm.dense.T)
    (graph,) = counter.graphs
    assert "cpuops.pq2_gemm" in graph.code


@each_mode
def test_an_exported_program_holds_it(mode):
    gemm, x, sizes = Gemm(), torch.randn(7, 128), ({0: torch.export.Dim.DYNAMIC},)
    with mode():
        program = torch.export.export(gemm, (torch.randn(3, 128),), dynamic_shapes=sizes)
    assert "cpuops.pq2_gemm" in program.graph_module.code
    for each in (program, program.run_decompositions()):
        assert_near(each.module()(x), x.double() @ gemm.dense.T)


@each_mode
def test_it_is_counted(mode):
    gemm = Gemm()
    with mode(), torch.autocast("cpu", torch.bfloat16), FlopCounterMode(display=False) as counter:
        assert gemm(torch.randn(3, 128)).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * 3 * 128 * 5
