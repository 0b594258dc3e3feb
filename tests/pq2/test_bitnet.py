"""`pq2.convert` on transformers' BitNet layers, whose own `forward` is the oracle."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.bitnet import AutoBitLinear, BitLinear, pack_weights

from tests.models.small_models import native_calls
from torch_cpuops import PQ2Linear, pq2

KINDS = ["packed", "offline", "online"]


@pytest.fixture(autouse=True)
def _uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def bitnet_layer(kind, inputs=256, outputs=24, dtype=torch.float32, **options):
    steps = torch.randint(-1, 2, (outputs, inputs))
    if kind == "packed":
        layer = BitLinear(inputs, outputs, True, dtype=dtype, **options)
        layer.weight.copy_(pack_weights(steps))
        layer.weight_scale.fill_(23.7)
    else:
        layer = AutoBitLinear(
            inputs, outputs, dtype=dtype, online_quant=kind == "online", **options
        )
    if kind == "offline":
        layer.weight.data.copy_(steps)
        layer.weight_scale.fill_(0.0413)
    layer.bias.data.normal_()
    return layer


def relative_error(actual, expected):
    assert actual.dtype == expected.dtype
    return (actual.float() - expected.float()).norm() / expected.float().norm()


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_scale_is_rounded_on_inputs_that_bitnet_holds_exactly(kind):
    layer = bitnet_layer(kind)
    model = nn.Sequential(layer)
    x = torch.randint(-127, 128, (2, 5, 256)).index_fill(-1, torch.tensor(0), 127) / 64
    assert pq2.convert(model, activations="float").converted == ("0",)
    assert type(model[0]) is PQ2Linear
    assert model[0].bias.requires_grad == layer.bias.requires_grad
    assert relative_error(model(x), layer(x)) < 2**-11


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("use_rms_norm", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_other_inputs_differ_by_their_rounding(kind, use_rms_norm, dtype):
    layer = bitnet_layer(kind, dtype=dtype, use_rms_norm=use_rms_norm)
    if use_rms_norm:
        layer.rms_norm.to(dtype).weight.data.uniform_(0.5, 1.5)
    model, x = nn.Sequential(layer), 3 * torch.randn(16, 256, dtype=dtype)
    assert not pq2.convert(model).left
    with native_calls() as calls:
        assert relative_error(model(x), layer(x)) < 0.015
    assert calls == {"packed_linear": 1}


def test_a_checkpoint_that_transformers_opened(tmp_path):
    config = transformers.BitNetConfig(
        vocab_size=64,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=1,
        eos_token_id=2,
    )
    dense = transformers.BitNetForCausalLM(config)
    dense.config.quantization_config = transformers.BitNetQuantConfig(
        linear_class="autobitlinear", quantization_mode="online"
    )
    dense.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model, tokens = copy.deepcopy(stock), torch.arange(12)[None]
    report = pq2.convert(model)
    assert len(report.converted) == 7
    assert list(report.left) == ["lm_head"]
    assert relative_error(model(tokens).logits, stock(tokens).logits) < 0.03
    assert relative_error(dense(tokens).logits, stock(tokens).logits) > 0.3


def test_every_layer_that_is_left_has_its_reason(monkeypatch):
    class Mine(BitLinear):
        pass

    model = nn.ModuleDict(
        {
            "multiple of 128": bitnet_layer("packed", inputs=96),
            "a Mine": Mine(128, 4, False, dtype=torch.float32),
            "meta": BitLinear(128, 4, False, device="meta", dtype=torch.float32),
            "hooks": bitnet_layer("packed"),
            "not ternary": AutoBitLinear(128, 4),
            "its results are not": bitnet_layer("packed"),
        }
    )
    model["hooks"].register_forward_hook(lambda *_: None)
    # As if a release multiplied by the scale.
    monkeypatch.setattr(BitLinear, "post_quant_process", lambda _, y, scale, s: y * scale / s)
    before = list(model.modules())
    report = pq2.convert(model)
    assert list(model.modules()) == before
    assert list(report.left) == list(model)
    for name, reason in report.left.items():
        assert name in reason
    with pytest.raises(ValueError, match=r"nn\.Sequential"):
        pq2.convert(model["hooks"])
