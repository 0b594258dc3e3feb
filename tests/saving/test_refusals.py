"""A load that cannot give the saved model fails, and says why."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitNetQuantConfig

import torch_cpuops as cpuops
from tests.models import small_models
from tests.support import run_python


@pytest.fixture
def folder(tmp_path):
    model = small_models.build("llama")
    cpuops.quantize(model)
    model.save_pretrained(tmp_path)
    return tmp_path


def rewrite(folder, changes, metadata=lambda old: old):
    """A tensor that is changed to None is removed."""
    path = folder / "model.safetensors"
    with safe_open(path, "pt") as file:
        old = file.metadata()
    tensors = load_file(path) | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, path, metadata(old))


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


WITHOUT_US = """
import sys
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

def failure(kind, **options):
    try:
        kind.from_pretrained(sys.argv[1], **options)
    except (RuntimeError, ValueError) as error:
        return str(error)
    sys.exit(f"it loaded with {options}")

assert "torch_cpuops.register()" in failure(AutoModelForCausalLM)
assert "torch_cpuops.register()" in failure(LlamaForCausalLM, ignore_mismatched_sizes=True)
stock_config = LlamaConfig.from_pretrained(sys.argv[1])
del stock_config.fusion_config, stock_config.quantization_config
assert "mismatched" in failure(AutoModelForCausalLM, config=stock_config)
assert "torch_cpuops" not in sys.modules

import torch_cpuops
assert "torch_cpuops.register()" in failure(AutoModelForCausalLM)
torch_cpuops.register()
torch_cpuops.register()
assert AutoModelForCausalLM.from_pretrained(sys.argv[1]).lm_head.format == "Q8_0"
"""


def test_without_the_package_or_register(folder):
    result = run_python("-c", WITHOUT_US, str(folder))
    assert result.returncode == 0, result.stderr


def test_a_newer_format(folder):
    configure(folder, quantization_config={"quant_method": "torch_cpuops", "format_version": 2})
    with pytest.raises(ValueError, match=r"format_version 2.* up to 1: upgrade torch-cpuops"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "needs model.norm.weight"),
        ({"lm_head.blocks": None}, "lacks lm_head.blocks"),
        ({"lm_head.format": None}, "lm_head cannot be loaded: its shape is"),
        ({"lm_head.format": torch.tensor(99)}, "type 99"),
        ({"lm_head.blocks": torch.zeros(96, 34)}, "lm_head cannot be loaded: blocks must"),
        ({"lm_head.rotation_signs": torch.ones(32)}, "lacks lm_head.rotation_block_size"),
        ({"lm_head.bias": torch.ones(96)}, "no place for the checkpoint's lm_head.bias"),
    ],
)
def test_damaged_tensors(folder, changes, message):
    rewrite(folder, changes)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "have lost their 'torch_cpuops' metadata"),
        ({"torch_cpuops": "{"}, "metadata is damaged"),
        ({"torch_cpuops": '{"format_version": 7, "new": 1}'}, "format_version 7"),
    ],
)
def test_damaged_metadata(folder, metadata, message):
    rewrite(folder, {}, lambda _: {"format": "pt", **metadata})
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_hidden_layers": 1}, "has a packed model.layers.1"),
        ({"num_hidden_layers": 3}, "needs model.layers.2"),
        ({"vocab_size": 64}, r"its shape is \[96, 32\], but the config gives \[64, 32\]"),
        ({"device_map": {"": "disk"}}, "loads on the CPU"),
    ],
)
def test_options_that_do_not_fit(folder, options, message):
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(folder, **options)


def test_a_dense_checkpoint_is_not_packed_on_the_way(tmp_path):
    cpuops.register()
    small_models.build("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"call torch_cpuops\.quantize"):
        AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config={"quant_method": "torch_cpuops"}
        )


def test_layers_of_another_method_are_not_saved_as_stock_ones(tmp_path):
    stock = small_models.build("llama")
    online = BitNetQuantConfig(linear_class="autobitlinear", quantization_mode="online")
    stock.config.quantization_config = online
    stock.save_pretrained(tmp_path / "bitnet")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "bitnet")
    assert cpuops.quantize(model).replaced
    with pytest.raises(ValueError, match="AutoBitLinear of another quantization method"):
        model.save_pretrained(tmp_path / "packed")
    assert not list(tmp_path.glob("packed/*"))
