"""`nn.Transformer` and its parts, which call their packed layers."""

import pytest
import torch
from torch import nn

import torch_cpuops as cpuops
from tests.packed.torch_layers.pairs import assert_agrees, assert_same_gradients, pair
from tests.pairwise import pairwise
from torch_cpuops import packed
from torch_cpuops.transformers import dequantize

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:The PyTorch API")

CAUSAL = torch.ones(6, 6).triu(1).bool()
PADDING = torch.arange(6) >= torch.tensor([[5], [2], [4]])
MASKS = {
    "none": {},
    "padding": {"src_key_padding_mask": PADDING},
    "padding on the left": {"src_key_padding_mask": PADDING.flip(1)},
    "causal": {"mask": CAUSAL},
    "both": {"mask": CAUSAL, "src_key_padding_mask": PADDING},
}
# The parts that `skip` names, and the products that each layer has left.
SKIPPED = {
    "none": ((), 4),
    "attention": (["*.self_attn"], 2),
    "its output": (["*.out_proj"], 3),
    "first linear": (["*.linear1"], 3),
    "both linears": (["*.linear?"], 2),
}


def encoder(kind=nn.TransformerEncoderLayer, **options):
    layer = kind(64, 4, 96, **{"batch_first": True} | options)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(64))


@pairwise(masks=MASKS, skipped=SKIPPED, norm_first=[False, True], activation=["relu", "gelu"])
def test_an_encoder_runs_its_packed_products(masks, skipped, norm_first, activation):
    skip, products = skipped
    ours, oracle = pair(encoder(norm_first=norm_first, activation=activation), skip=skip)
    calls = assert_agrees(ours, oracle, torch.randn(3, 6, 64), **masks)
    assert calls["packed_linear"] == 2 * products


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_padding_is_not_multiplied_and_comes_out_as_zeros(mode):
    ours, _ = pair(nn.TransformerEncoder(encoder().layers[0], 2), activations="int8")
    x = torch.randn(3, 6, 64).masked_fill(PADDING[..., None], torch.nan)
    with mode():
        out = ours(x, src_key_padding_mask=PADDING)
    assert out.isfinite().all()
    assert torch.equal(out.eq(0).all(-1), PADDING)


def test_a_hook_or_a_dropout_that_is_switched_on_takes_effect():
    ours, oracle = pair(encoder())
    for model in (ours, oracle):
        model.layers[0].linear1.register_forward_hook(lambda _, __, out: out * 2)
        model.layers[1].dropout2.register_forward_hook(lambda _, __, out: out * 0)
    x = torch.randn(3, 6, 64)
    assert_agrees(ours, oracle, x, src_key_padding_mask=PADDING)
    ours.layers[1].dropout2 = nn.Dropout(1.0)
    assert_agrees(ours, oracle, x)


@pytest.mark.parametrize("block", ["_sa_block", "_ff_block"])
def test_a_replaced_block_takes_effect(block):
    ours, oracle = pair(encoder(batch_first=False))
    for model in (ours, oracle):
        setattr(model.layers[0], block, lambda x, *_, **__: 2 * x)
    assert_agrees(ours, oracle, torch.randn(3, 6, 64))


def test_a_layer_that_is_the_model_exports_by_its_arguments_names():
    layer, x = encoder().layers[0].eval(), torch.randn(3, 6, 64)
    cpuops.quantize(layer, activations="float")
    sizes = {"src": {1: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(layer, (x,), dynamic_shapes=sizes)
    torch.testing.assert_close(program.module()(x[:, :4]), layer(x[:, :4]))


def test_a_sequence_that_is_all_padding():
    padding = PADDING | torch.tensor([[False], [True], [False]])
    assert_agrees(*pair(encoder()), torch.randn(3, 6, 64), src_key_padding_mask=padding)


class OwnForward(nn.TransformerEncoderLayer):
    def forward(self, src, **masks):
        return super().forward(src, **masks) + self.linear2(self.linear1(src))


def test_a_subclass_gets_nested_batches_as_before():
    ours, oracle = pair(encoder(OwnForward))
    calls = assert_agrees(ours, oracle, torch.randn(3, 6, 64), src_key_padding_mask=PADDING)
    assert calls == {"packed_linear": 12, "encoder_attention": 2}


def test_attention_that_is_left_keeps_its_output_dense():
    model = encoder()
    model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    left = {entry.name: entry.detail for entry in cpuops.quantize(model, "Q8_0").left}
    assert "reads its weight" in left["layers.0.self_attn.out_proj"]
    assert "layers.1.self_attn.out_proj" not in left


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_whole_transformer(batch_first):
    ours, oracle = pair(nn.Transformer(64, 4, 2, 1, 96, dropout=0.0, batch_first=batch_first))
    inputs = torch.randn(2, 3, 6, 64).transpose(1, 1 if batch_first else 2)
    masks = {
        "tgt_mask": CAUSAL,
        "src_key_padding_mask": PADDING,
        "memory_key_padding_mask": PADDING,
    }
    calls = assert_agrees(ours, oracle, *inputs, **masks)
    assert (calls["packed_linear"], calls["packed_outputs"]) == (2 * 4 + 5, 2)
    assert calls["encoder_attention"] == 2 * batch_first  # which alone leaves the padding out
    assert_same_gradients(ours.train(), oracle.train(), lambda m, *x: m(*x, **masks), *inputs)


def uses_fused_op(layer):
    with torch.no_grad(), torch.autograd.profiler.profile(use_kineto=False) as profile:
        layer.eval()(torch.randn(1, 2, 64))
    return any("encoder_layer_fwd" in event.name() for event in profile.kineto_results.events())


def test_torchs_fused_op_serves_exactly_the_dense_layers():
    layer = encoder(activation="gelu").layers[0]
    layer.linear2 = packed.PackedLinear.from_linear(layer.linear2, "Q8_0")
    assert not uses_fused_op(layer)
    cpuops.quantize(layer, "Q8_0")
    dequantize(layer)
    assert uses_fused_op(layer)
    assert (type(layer), layer.activation_relu_or_gelu) == (nn.TransformerEncoderLayer, 2)
