"""A fused encoder's attention. Its weights stay dense, so the stock model is a close oracle."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModel

import torch_cpuops as cpuops
from tests.support import OpsCalled, assert_near, assert_same_bits, run_python
from torch_cpuops.transformers import fuse

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "intermediate_size": 32, "vocab_size": 50, "pad_token_id": 0}
TOKENS = torch.arange(40).view(2, 20)
PADDING = torch.tensor([[1] * 20, [0, 1, 1, 0] + [1] * 7 + [0] * 9])
PADDED = {"input_ids": TOKENS, "attention_mask": PADDING}
WHISPER = {
    **TEXT,
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2},
    **{"decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    **{"max_source_positions": 10, "num_mel_bins": 4},
}
# Settings, inputs, and the calls of the kernel.
FAMILIES = {
    "bert": (TEXT, PADDED, 1),
    "modernbert": ({**TEXT, "num_hidden_layers": 2, "local_attention": 4}, PADDED, 2),
    "vit": (
        {**SIZES, "intermediate_size": 32, "image_size": 32},
        {"pixel_values": torch.linspace(-9, 9, 3072).sin().view(1, 3, 32, 32)},
        1,
    ),
    "whisper": (
        WHISPER,
        {"input_features": torch.arange(160.0).sin().view(2, 4, 20), "decoder_input_ids": TOKENS},
        2,
    ),
    "clip_text_model": (TEXT, {"input_ids": TOKENS}, 0),  # causal by an argument
    "t5": ({**TEXT, "d_ff": 32}, {**PADDED, "decoder_input_ids": TOKENS}, 0),  # a position bias
}


def models(family="bert", **options):
    """Both have the one config."""
    config = AutoConfig.for_model(family, **FAMILIES[family][0], initializer_range=0.3)
    model, stock = (AutoModel.from_config(config, **options).eval() for _ in range(2))
    stock.load_state_dict(model.state_dict())
    fuse(model)
    return model, stock


def run(model, **inputs):
    with OpsCalled() as called:
        out = model(**inputs).last_hidden_state
    return out, called.names.count("encoder_attention")


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_families(family):
    _, inputs, calls = FAMILIES[family]
    model, stock = models(family)
    (out, count), (expected, stock_count) = run(model, **inputs), run(stock, **inputs)
    assert (count, stock_count) == (calls, 0)
    assert model.config._attn_implementation == "sdpa"
    assert_near(out, expected.double())


@pytest.mark.parametrize("case", ["gradients", "dropout", "float mask", "eager", "unpatched"])
def test_the_stock_function_takes_the_rest(case):
    inputs, results = dict(PADDED), []
    if case == "float mask":
        inputs["attention_mask"] = torch.randn(2, 1, 20, 20)
    for model in models(attn_implementation="eager" if case == "eager" else "sdpa"):
        if case == "unpatched":
            cpuops.unpatch(model)
        torch.manual_seed(0)
        with torch.set_grad_enabled(case == "gradients"):
            out, count = run(model.train(case == "dropout"), **inputs)
        assert count == 0
        results.append(out)
    assert_same_bits(*results)


@torch.no_grad()
def test_a_quantized_model_is_copied_compiled_exported_and_stored(tmp_path):
    model, _ = models()
    cpuops.unpatch(model)
    cpuops.quantize(model, "R8", activations="float")
    expected, count = run(model, **PADDED)
    assert count == run(copy.deepcopy(model), **PADDED)[1] == 1

    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_near(compiled(**PADDED).last_hidden_state, expected.double())
    program = torch.export.export(model, (), PADDED)
    assert "encoder_attention" not in str(program.graph)  # which may be trained
    assert_near(program.module()(**PADDED).last_hidden_state, expected.double())

    model.save_pretrained(tmp_path)
    assert run(AutoModel.from_pretrained(tmp_path), **PADDED)[1] == 1


@pytest.mark.slow
def test_a_pickle_runs_on_the_kernel_in_a_new_process(tmp_path):
    torch.save((models()[0], PADDED), tmp_path / "model.pt")
    program = """
import sys, torch
model, inputs = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad(), torch.profiler.profile() as profile:
    model(**inputs)
assert "cpuops::encoder_attention" in {event.name for event in profile.events()}
"""
    result = run_python("-c", program, str(tmp_path / "model.pt"))
    assert result.returncode == 0, result.stderr
