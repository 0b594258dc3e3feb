import copy

import diffusers
import gguf
import pytest
import torch
from diffusers.models.activations import GEGLU, SwiGLU
from diffusers.models.attention import FeedForward
from diffusers.quantizers.gguf.utils import GGUFLinear
from torch import nn

import torch_cpuops as cpuops
from tests.support import OpsCalled, assert_near

Type = gguf.GGMLQuantizationType


@pytest.mark.parametrize(("name", "op"), [("geglu", "gelu_and_mul"), ("swiglu", "silu_and_mul")])
def test_a_projection_with_its_gate(name, op):
    model, x = FeedForward(16, activation_fn=name), torch.randn(2, 5, 16, requires_grad=True)
    stock = copy.deepcopy(model).double()
    assert [entry.name for entry in cpuops.patch(model).replaced] == ["net.0"]
    with OpsCalled() as called:
        out = model(x)
    assert called.names == [op]
    expected = stock(x.double())
    assert_near(out, expected)
    ours, theirs = (torch.autograd.grad(y.square().sum(), x)[0] for y in (out, expected))
    assert_near(ours, theirs.double())


def test_a_hook_on_the_activation_runs():
    module = SwiGLU(8, 8)
    cpuops.patch(module)
    module.activation.register_forward_hook(lambda _, args, out: out * 0)
    assert not module(torch.randn(3, 8)).any()


class ClampedGEGLU(GEGLU):
    def gelu(self, gate):
        return super().gelu(gate.clamp(max=50))


class ScaledGEGLU(GEGLU):
    def forward(self, x):
        return super().forward(2 * x)


def test_other_gates_are_left():
    report = cpuops.patch(nn.Sequential(ClampedGEGLU(8, 8), ScaledGEGLU(8, 8)))
    assert [entry.detail for entry in report.left] == [
        "its gate is not plain SwiGLU, GeGLU or SiTU",
        "it computes before its projection",
    ]


def flux_from_gguf(folder, dtype):
    """Its matrices take turns at these types."""
    types = [Type.Q8_0, Type.Q4_0, Type.Q5_1, Type.BF16, Type.F16]
    sizes = {"in_channels": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    dense = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **heads)
    dense.save_config(folder)
    writer = gguf.GGUFWriter(folder / "flux.gguf", "flux")
    for name, tensor in dense.state_dict().items():
        kind = Type.F32
        if tensor.dim() == 2:
            types.append(kind := types.pop(0))
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return diffusers.FluxTransformer2DModel.from_single_file(
        str(folder / "flux.gguf"),
        config=str(folder),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=dtype),
        torch_dtype=dtype,
    )


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.02), (torch.bfloat16, 0.04)])
@torch.no_grad()
def test_flux_keeps_its_blocks(tmp_path, dtype, error):
    model = flux_from_gguf(tmp_path, dtype)
    image, text, pooled = (torch.randn(1, *size, 32).to(dtype) for size in ([6], [4], []))
    inputs = image, text, pooled, torch.tensor([0.5]), torch.rand(6, 3), torch.zeros(4, 3)
    expected = model(*inputs).sample
    weights = {n: m.weight for n, m in model.named_modules() if isinstance(m, GGUFLinear)}

    report = cpuops.quantize(model, "R8")
    details = {entry.name: entry.detail for entry in report.replaced}
    assert not report.left
    assert {details[name] for name in weights} == {"Q8_0", "Q4_0", "Q5_1", "R8"}
    for name, weight in weights.items():
        layer = model.get_submodule(name)
        assert type(layer) is cpuops.PackedLinear
        assert layer.weight.dtype is layer.bias.dtype is dtype
        if weight.quant_type is not Type.BF16:
            assert torch.equal(layer.blocks, weight.as_tensor())
    out = model(*inputs).sample
    assert out.dtype is dtype
    assert (out - expected).norm() < error * expected.norm()


def test_blocks_without_a_kernel_are_reported():
    layer = GGUFLinear(256, 16, compute_dtype=torch.float32)
    blocks = torch.zeros(16, 66, dtype=torch.uint8)
    layer.weight = diffusers.quantizers.gguf.utils.GGUFParameter(blocks, quant_type=Type.IQ2_XXS)
    (entry,) = cpuops.quantize(nn.Sequential(layer)).left
    assert entry.detail == "its blocks are IQ2_XXS, which has no kernel"
