"""What `torch.onnx.export` writes gives our results under ONNX Runtime."""

import traceback

import onnxruntime
import pytest
import torch
from torch import nn

import torch_cpuops as cpuops
from tests.blocks import FORMATS, random_matrix
from tests.misuse.every_layer import EveryLayer
from tests.models import small_models
from tests.samples import OPS, valid_call
from tests.samples.draw import Draw
from tests.support import assert_near, assert_same_bits, delta_inputs
from tests.tracing.exporting import Calls, export
from tests.transformers.generation import models
from torch_cpuops import packed

# Those that prepare a matrix have no ONNX form.
EXPORTED = [name for name in OPS if not name.endswith(("pack", "_quantize"))]
ANY_BATCH_AND_LENGTH = {"dynamic_shapes": ({0: "batch", 1: "tokens"},)}


class Applying(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.eval()

    def forward(self, x):
        return self.function(x, *self.parts)


class Chosen(Draw):
    """No empty sizes, and the options that are given."""

    def __init__(self, seed, **chosen):
        super().__init__(seed)
        self.chosen = chosen

    def size(self, *small, large, may_be_zero=True):
        return self.choice(small)

    def option(self, name, *values):
        return self.chosen.get(name, self.choice(values))


def assert_calls_match(calls):
    module = Calls(calls)
    program, nodes = export(module, module.inputs)
    for found, result in zip(program(module.inputs), module(module.inputs), strict=True):
        assert found.dtype == result.dtype
        unit = torch.finfo(result.dtype).eps  # both sides round their float32 result
        scale = result.abs().max().item() if result.numel() else 0
        torch.testing.assert_close(found, result, rtol=unit, atol=1e-5 * scale)
    return nodes


def test_one_call_of_each_family():
    pooled = {"cu_seqlens": True, "state_indices": True}
    calls = {
        "situ_glu_out": {},
        "rms_norm": {"gate": True},
        "layer_norm": {"bias": True, "residual": True, "scale": True},
        "gated_delta_rule_update": pooled | {"l2norm": True, "per_channel": True},
        "causal_conv1d_update": pooled | {"taps": 2},
        "packed_mlp": {
            **{f"{part}_format": "PQ2_0" for part in ("gate", "up", "down")},
            "activations": "float",
            "rotated": True,
            "down_rotated": False,
            "block_size": 2,
        },
        "packed_embedding": {"format": "Q4_K", "rotated": False},
        "packed_experts": {"activations": "float", "form": "clamped", "bias": True},
    }
    nodes = assert_calls_match(
        [(name, valid_call(name, Chosen(3, **chosen))) for name, chosen in calls.items()]
    )
    assert (nodes["LinearAttention"], nodes["MatMulNBits"]) == (1, 6)


def test_experts_without_a_gate():
    chosen = Chosen(3, activations="float", form="ungated", activation="relu2", bias=True)
    nodes = assert_calls_match([("packed_experts", valid_call("packed_experts", chosen))])
    assert nodes["MatMulNBits"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTED)
def test_random_calls(name):
    assert_calls_match([(name, valid_call(name, Chosen(f"{name}{i}"))) for i in range(6)])


@pytest.mark.parametrize("activations", ["float", pytest.param("int8", marks=pytest.mark.slow)])
def test_every_format_keeps_its_weights_in_a_saved_file(activations, tmp_path):
    matrices = {format: random_matrix(format, 17, 256) for format in FORMATS}
    layers = [
        cpuops.PackedLinear.from_blocks(blocks, format, activations=activations)
        for format, (blocks, _) in matrices.items()
    ]
    module = Applying(lambda x, *layers: packed.project(x, layers), *layers)
    # Inputs that int8 holds exactly, so that the dense product is the oracle for both.
    x = torch.randint(-127, 128, (5, 256)).index_fill(1, torch.arange(0, 256, 32), 127) / 64
    _, nodes = export(module, x, f=tmp_path / "model.onnx")
    assert nodes["MatMulNBits"] == len(FORMATS)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    results = session.run(None, {"x": x.numpy()})
    for found, (_, weight) in zip(results, matrices.values(), strict=True):
        assert_near(torch.from_numpy(found), x.double() @ weight.T)


@pytest.mark.parametrize("activations", ["int8", pytest.param("float", marks=pytest.mark.slow)])
def test_r8_is_an_integer_product(activations):
    table = cpuops.PackedEmbedding.from_blocks(random_matrix("R8", 9, 150)[0], "R8")
    blocks, bias = random_matrix("R8", 17, 150)[0], torch.randn(17)
    linear = cpuops.PackedLinear.from_blocks(blocks, "R8", bias, activations=activations)
    module = Applying(lambda tokens, table, linear: linear(table(tokens)), table, linear)
    program, nodes = export(module, torch.randint(9, (2, 5)), **ANY_BATCH_AND_LENGTH)
    assert nodes["MatMulInteger"] == (activations == "int8")
    tokens = torch.randint(9, (3, 4))
    assert_near(program(tokens)[0], module(tokens).double())


def test_an_exported_program_of_any_length():
    def run(tokens, table, linear):
        x = table(tokens)
        heads = linear(x).unflatten(-1, (2, 16))
        g, beta = -heads[..., 0].abs(), heads[..., 1].sigmoid()
        return cpuops.gated_delta_rule(heads, heads, heads, g, beta, use_qk_l2norm_in_kernel=True)[
            0
        ]

    table = cpuops.PackedEmbedding.from_blocks(random_matrix("Q8_0", 9, 128)[0], "Q8_0")
    module = Applying(run, table, cpuops.PQ2Linear.from_blocks(random_matrix("PQ2_0", 32, 128)[0]))
    sizes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
    exported = torch.export.export(module, (torch.randint(9, (2, 5)),), dynamic_shapes=sizes)
    program, nodes = export(exported)
    assert nodes["Round"] == nodes["MatMulNBits"] == nodes["LinearAttention"] == 1
    for tokens in (torch.randint(9, (1, 1)), torch.randint(9, (3, 70))):
        assert_near(program(tokens)[0], module(tokens).double())
    for wrong in (-1, 9):
        with pytest.raises(Exception, match="out of data bounds"):
            program(torch.tensor([[wrong]]))

    # Outside the exporter, the ops stay.
    graph = exported.run_decompositions({}).graph
    assert graph.find_nodes(op="call_function", target=torch.ops.cpuops.packed_linear.default)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_pq2_gemm(mode):
    (blocks, weight), x = random_matrix("PQ2_0", 5, 128), torch.randn(2, 128)
    matrix = cpuops.pq2.pack(blocks)
    with mode():
        program, nodes = export(
            Applying(lambda x: cpuops.pq2_gemm(x, matrix, activations="float")), x
        )
    assert nodes["MatMulNBits"] == 1
    assert_near(program(x)[0], x.double() @ weight.T)


def test_a_matrix_that_is_an_input_is_refused():
    matrix, x = packed.pack(random_matrix("Q4_0", 4, 32)[0], "Q4_0"), torch.randn(1, 32)
    module = Applying(lambda data: cpuops.packed_linear(x, matrix._replace(data=data)))
    with pytest.raises(Exception) as caught:
        export(module, matrix.data)[0].model_proto.SerializeToString()
    assert "packed matrix to be held by the model" in "".join(
        traceback.format_exception(caught.value)
    )


@pytest.mark.slow
def test_a_scale_of_zero_and_a_decay_that_forgets_all():
    def rule(inputs):
        return [cpuops.gated_delta_rule(*inputs, scale=scale)[0] for scale in (0.0, None)]

    inputs = delta_inputs()
    inputs[3][:, 7] = -torch.inf
    zeros, out = export(Applying(rule), inputs)[0](inputs)
    assert_same_bits(zeros, torch.zeros_like(out))
    assert_near(out, rule(inputs)[1].double())


def logits(tokens, model):
    return model(tokens, use_cache=False).logits


@pytest.mark.slow
def test_every_layer():
    model, tokens = EveryLayer("float").eval(), torch.randint(50, (3, 19))
    program, _ = export(model, torch.randint(50, (2, 9)), **ANY_BATCH_AND_LENGTH)
    assert_near(program(tokens)[0], model(tokens).double())


@pytest.mark.slow
def test_a_patched_model():
    stock, patched = small_models.stock_and_patched("qwen3_5")
    module, tokens = Applying(logits, patched), small_models.tokens(3, 70)
    program, nodes = export(module, small_models.tokens(2, 5), **ANY_BATCH_AND_LENGTH)
    assert nodes["LinearAttention"] == 1
    small_models.assert_same(program(tokens)[0], small_models.logits(stock, tokens))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen35moe"])
def test_a_loaded_model(name):
    (ours, dense), tokens = models.pair(name), models.prompt(11, batch=3)
    program, nodes = export(Applying(logits, ours), models.prompt(5, 2), **ANY_BATCH_AND_LENGTH)
    assert nodes["MatMulNBits"]
    expected = small_models.logits(dense, tokens)
    assert (program(tokens)[0] - expected).norm() <= 1e-4 * expected.norm()
