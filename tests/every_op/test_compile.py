import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import torch_cpuops as cpuops
from tests import samples
from tests.samples import Block
from tests.support import (
    assert_near,
    assert_same_bits,
    delta_inputs,
    delta_state,
    ternary_linear,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@samples.each(samples.ALL)
def test_one_graph_serves_every_length(sample):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda *inputs: sample.function(*inputs), backend=counter, fullgraph=True, dynamic=True
    )
    compilations = set()
    for tokens in (7, 2, 3, 64, 131):
        inputs = sample.inputs(tokens)
        results = (
            samples.run(f, inputs, sample.differentiable) for f in (compiled, sample.function)
        )
        assert_same_bits(*results)
        compilations.add(counter.frame_count)
    assert len(compilations) == 1  # the first call may take two, to fix float arguments
    assert f"cpuops.{sample.op}" in counter.graphs[-1].code


def test_inductor_forward_and_backward():
    block, x = Block(), torch.randn(2, 9, 128)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    results = (samples.run(f, [x], with_gradients=True) for f in (compiled, block))
    for result, expected in zip(*results, strict=True):
        assert_near(result, expected)


def test_the_update_compiles_without_a_copy_of_the_state():
    inputs = delta_inputs(tokens=1)
    state = delta_state(inputs, 7)
    expected_state, options = state.clone(), {"state_indices": torch.tensor([3])}
    compiled = torch.compile(cpuops.gated_delta_rule_update, fullgraph=True)
    out, (code,) = run_and_get_code(compiled, *inputs, state, **options)
    assert_same_bits(out, cpuops.gated_delta_rule_update(*inputs, expected_state, **options))
    assert_same_bits(state, expected_state)
    body = code[
        code.index("def call(") : code.index(
            "def get_args(" if "def get_args(" in code else "def benchmark"
        )
    ]
    assert "gated_delta_rule_update" in body
    for sign_of_a_copy in ("empty_strided", "cpp_fused", "copy_", "clone"):
        assert sign_of_a_copy not in body


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_saves_and_loads(strict):
    block, file = Block(), io.BytesIO()
    shapes = {"x": {1: torch.export.Dim("tokens", min=2)}}
    program = torch.export.export(
        block, (torch.randn(2, 5, 128),), dynamic_shapes=shapes, strict=strict
    )
    assert "cpuops.packed_mlp" in program.graph_module.code
    torch.export.save(program, file)
    file.seek(0)
    x = torch.randn(2, 40, 128)
    assert_same_bits(torch.export.load(file).module()(x), block(x))


def test_compiled_code_obeys_the_switch():
    counter, x = CompileCounterWithBackend("eager"), torch.randn(2, 8)
    compiled = torch.compile(cpuops.SiluAndMul(), backend=counter, fullgraph=True)
    compiled(x)
    with cpuops.disabled():
        compiled(x)
    assert ["cpuops." in graph.code for graph in counter.graphs] == [True, False]


@samples.each(samples.FUNCTIONAL)
def test_the_composite_compiles_without_a_break(sample):
    compiled = torch.compile(lambda *x: sample.function(*x), backend="eager", fullgraph=True)
    inputs = sample.inputs(3)
    with cpuops.disabled():
        assert_same_bits(compiled(*inputs), sample.function(*inputs))


def test_a_projection_exported_without_gradients_still_gives_them():
    class Projections(torch.nn.ModuleList):
        def forward(self, x):
            return cpuops.pq2.project(x, list(self))

    module, x = Projections(ternary_linear(128, 4) for _ in range(2)), torch.randn(2, 128)
    with torch.no_grad():
        program = torch.export.export(module, (x,))
    assert_same_bits(
        *(samples.run(f, [x], with_gradients=True) for f in (program.module(), module))
    )
