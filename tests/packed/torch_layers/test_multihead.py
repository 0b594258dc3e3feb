"""Packed `nn.MultiheadAttention`."""

import peft
import pytest
import torch
from torch import nn

import torch_cpuops as cpuops
from tests.packed.torch_layers.pairs import (
    assert_agrees,
    assert_all_near,
    assert_same_gradients,
    pair,
    widened,
    without_expanding,
)
from tests.pairwise import pairwise
from tests.support import ISAS, assert_near, assert_same_bits
from torch_cpuops import packed

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:The PyTorch API")

WIDTH, HEADS = 96, 4  # so the keys' rows do not start a strip
# Which inputs are one tensor, and the products that it then takes, with the output's.
SHARING = {
    "qqq": {"packed_linear": 2},
    "qkk": {"packed_linear": 1, "packed_outputs": 2},
    "qqv": {"packed_linear": 1, "packed_outputs": 2},
    "qkv": {"packed_linear": 1, "packed_outputs": 3},
    "sized": {"packed_linear": 4},
}
EXTRAS = {
    "plain": {},
    "no bias": {"bias": False},
    "bias kv": {"add_bias_kv": True},
    "zero and bias kv": {"add_bias_kv": True, "add_zero_attn": True},
}


def mask_of(kind, *shape):
    hidden = torch.rand(shape) < 0.3
    hidden[..., 0] = False
    return hidden if kind == "bool" else torch.randn(shape).masked_fill(hidden, -torch.inf)


@pairwise(
    sharing=list(SHARING),
    extras=EXTRAS,
    layout=["time major", "batch first", "unbatched"],
    mask=[None, "bool 2", "bool 3", "float 2", "float 3", "causal"],
    padding=[None, "bool", "float"],
    weights=[None, "mean", "each"],
)
def test_every_argument(sharing, extras, layout, mask, padding, weights):
    sizes = {"kdim": 32, "vdim": 64} if sharing == "sized" else {}
    batch_first, batch = layout == "batch first", [] if layout == "unbatched" else [3]
    ours, oracle = pair(
        nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first, **sizes, **extras)
    )

    def tokens(count, features):
        return torch.randn(*([3, count] if batch_first else [count, *batch]), features)

    keys = 5 if sharing.startswith("qq") else 7
    given = {"q": tokens(5, WIDTH), "k": tokens(keys, ours.kdim), "v": tokens(keys, ours.vdim)}
    options = {"need_weights": bool(weights), "average_attn_weights": weights == "mean"}
    if mask == "causal":
        options |= {"attn_mask": torch.ones(5, keys).triu(1).bool(), "is_causal": True}
    elif mask:
        each = [HEADS * (3 if batch else 1)] if mask.endswith("3") else []
        options["attn_mask"] = mask_of(mask[:-2], *each, 5, keys)
    if padding:
        options["key_padding_mask"] = mask_of(padding, *batch, keys)
    inputs = [given[name] for name in ("qkv" if sizes else sharing)]
    calls = assert_agrees(ours, oracle, *inputs, **options)
    assert calls.pop("encoder_attention", 0) == (not (weights or mask or padding))
    assert calls == SHARING[sharing]


@pytest.mark.parametrize("need_weights", [False, True])
def test_gradients_reach_inputs_and_biases(need_weights):
    ours, oracle = pair(nn.MultiheadAttention(WIDTH, HEADS, add_bias_kv=True))

    def call(layer, x, memory, mask):
        return [layer(x, y, y, attn_mask=mask, need_weights=need_weights) for y in (x, memory)]

    assert_same_gradients(ours, oracle, call, *torch.randn(2, 5, 3, WIDTH), torch.randn(5, 5))


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_is_for_training(need_weights):
    ours, oracle = pair(nn.MultiheadAttention(WIDTH, HEADS, dropout=0.5))
    x, results = torch.randn(5, 3, WIDTH), []
    assert_agrees(ours, oracle, x, x, x, need_weights=need_weights)
    for layer in (ours, oracle.float()):
        torch.manual_seed(1)
        results.append(layer.train()(x, x, x, need_weights=need_weights))
    assert_all_near(*results)
    assert not torch.allclose(results[0][0], ours.eval()(x, x, x)[0], atol=0.01)


def test_a_nested_batch():
    ours, oracle = pair(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True))
    x = torch.nested.nested_tensor([torch.randn(count, WIDTH) for count in (3, 6, 1)])
    wide = x.double()
    with torch.no_grad():
        results = ours(x, x, x), oracle(wide, wide, wide)
    assert_all_near(*((out.to_padded_tensor(0), weights) for out, weights in results))
    with pytest.raises(ValueError, match="a nested query must also be the key and value"):
        ours(x, x.clone(), x)


@pairwise(isa=ISAS, format=["R8", "Q8_0", "Q4_0"], rows=[1, 40], first=[0, 70, 128])
def test_a_range_of_outputs_has_the_bits_of_the_whole_product(isa, format, rows, first):
    matrix = packed.pack(packed.quantize(torch.randn(300, 160), format), format)
    x, bias = torch.randn(rows, 160), torch.randn(300)
    for last, activations in ((first + 3, "float"), (300, "int8")):
        part = torch.ops.cpuops.packed_outputs(x, *matrix, first, last, bias, activations)
        whole = cpuops.packed_linear(x, matrix, bias, activations=activations)
        assert_same_bits(part, whole[:, first:last])


def test_autocast_and_other_devices():
    ours, oracle = pair(nn.MultiheadAttention(WIDTH, HEADS, add_bias_kv=True))
    x, memory = torch.randn(2, 5, 3, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        assert_agrees(ours, oracle, x, memory, memory, mask_of("bool", 3, 5), tolerance=0.03)
    with cpuops.disabled():
        assert not assert_agrees(ours, oracle, x, memory, memory)


def test_it_compiles_whole_and_exports():
    ours, _ = pair(nn.TransformerDecoderLayer(WIDTH, HEADS, 64), activations="int8")
    inputs = torch.randn(5, 3, WIDTH), torch.randn(7, 3, WIDTH)
    with torch.no_grad():
        compiled = torch.compile(ours, backend="eager", fullgraph=True)
        assert_same_bits(compiled(*inputs), ours(*inputs))
        program = torch.export.export(ours, inputs)
    assert_same_bits(program.module()(*inputs), ours(*inputs))


def test_bad_input_is_named():
    ours, _ = pair(nn.MultiheadAttention(WIDTH, HEADS))
    x = torch.randn(5, 3, WIDTH)
    mistakes = {
        "query must have 2 or 3 axes": {"query": x[None]},
        r"key must have shape \[S, B, kdim\]": {"key": x[:, :1]},
        r"value must have shape \[S, B, vdim\]": {"value": x[:4]},
        r"attn_mask must have shape \[L, S\]": {"attn_mask": torch.zeros(1, 5)},
        r"attn_mask must have shape \[B \* heads": {"attn_mask": torch.zeros(3, 5, 5)},
        r"key_padding_mask must have shape \[B, S\]": {"key_padding_mask": torch.zeros(5, 3)},
        "attn_mask must be bool or floating": {"attn_mask": torch.zeros(5, 5).long()},
        "it needs that mask": {"is_causal": True},
    }
    for message, change in mistakes.items():
        with pytest.raises((ValueError, TypeError), match=message):
            ours(**{"query": x, "key": x, "value": x} | change)


def is_packed(attention):
    weights = attention.in_proj_weight, attention.out_proj.weight
    return all(isinstance(weight, packed.PackedTensor) for weight in weights)


@pytest.mark.filterwarnings("ignore:All adapters are already", "ignore:Already unmerged")
def test_lora_learns_and_leaves_the_layer_packed():
    ours, oracle = pair(nn.TransformerDecoderLayer(WIDTH, HEADS, 64))
    targets = ["self_attn", "multihead_attn"]
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    ours = peft.get_peft_model(ours, config).eval()
    inputs = torch.randn(5, 3, WIDTH, requires_grad=True), torch.randn(7, 3, WIDTH)
    leaves, weights = [inputs[0]], {}
    for name in targets:  # peft's dense layer is no oracle: it unmerges before the backward pass
        layer = ours.get_base_model().get_submodule(name)
        for key, part in (
            ("in_proj_weight", layer),
            ("out_proj.weight", layer.base_layer.out_proj),
        ):
            down, up = part.lora_A.default.weight, part.lora_B.default.weight
            weights[f"{name}.{key}"] = oracle.get_parameter(f"{name}.{key}") + 2 * up @ down
            leaves += down, up
    with without_expanding():
        found = ours(*inputs)
    expected = torch.func.functional_call(oracle, weights, widened(inputs))
    assert_near(found, expected)
    assert_all_near(*(torch.autograd.grad(x.sin().sum(), leaves) for x in (found, expected)), 3e-5)
    assert is_packed(ours.self_attn)

    adapted = ours(*inputs)
    with ours.disable_adapter(), without_expanding():
        plain = ours(*inputs)
    assert (adapted - plain).norm() > 0.1 * plain.norm()
    ours.merge_adapter()
    assert_near(ours(*inputs), adapted, 0.02)
    ours.unmerge_adapter()
    assert_near(ours(*inputs), adapted, 0.02)
    merged = ours.merge_and_unload()
    assert is_packed(merged.self_attn)
    assert_near(merged(*inputs), adapted, 0.02)
