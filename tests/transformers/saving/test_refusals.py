"""A load that cannot give the saved model fails, and says why."""

import json
import shutil

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, BitNetQuantConfig, modeling_utils

import torch_cpuops as cpuops
from tests.models import small_models
from tests.support import assert_same_bits, run_python
from tests.transformers.generation.models import fresh


@pytest.fixture
def folder(tmp_path):
    model = small_models.build("llama")
    cpuops.quantize(model, "Q8_0")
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
assert AutoModelForCausalLM.from_pretrained(sys.argv[1]).lm_head.format == "Q8_0"
"""


def test_without_the_package(folder):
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
        ({"lm_head.format": None}, "lacks lm_head.format"),
        ({"lm_head.format": torch.tensor(99)}, "type 99"),
        ({"lm_head.blocks": torch.zeros(96, 34)}, "lm_head cannot be loaded: blocks must"),
        ({"lm_head.rotation_signs": torch.ones(32)}, "no place .* lm_head.rotation_signs"),
        ({"model.layers.7.mlp.up_proj.blocks": torch.ones(1)}, "no place .* model.layers.7"),
        ({"model.norm.blocks": torch.ones(1)}, "no place .* model.norm.blocks"),
        ({"lm_head.blocks": torch.zeros(96, 68).byte()}, "lm_head cannot be loaded: its shape"),
        ({"lm_head.blocks": torch.full((96, 34), 0x7E).byte()}, "lm_head.blocks holds a NaN"),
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


def test_a_rotation_that_is_gone_whole(tmp_path):
    fresh("qwen35").save_pretrained(tmp_path)
    rewrite(tmp_path, {"lm_head.rotation_signs": None, "lm_head.rotation_block_size": None})
    with pytest.raises(ValueError, match=r"lacks lm_head\.rotation_block_size and 1 more"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def packed_llama(seed):
    model = small_models.build("llama", seed=seed)
    cpuops.quantize(model)
    return model


SHARDED = {"max_shard_size": "10KB"}


@pytest.mark.parametrize("orders", [({}, SHARDED), (SHARDED, {}), (SHARDED, SHARDED)])
def test_a_save_replaces_the_earlier_model_or_leaves_it_whole(orders, tmp_path, monkeypatch):
    old, new = packed_llama(0), packed_llama(1)
    old.save_pretrained(tmp_path, **orders[0])
    names, write = sorted(tmp_path.iterdir()), modeling_utils.safe_save_file

    def interrupted(*args, **kwargs):
        write(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(modeling_utils, "safe_save_file", interrupted)
        new.save_pretrained(tmp_path, **orders[1])
    assert sorted(tmp_path.iterdir()) == names
    assert_same_bits(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), old.state_dict())

    (tmp_path / ".saving-killed").mkdir()
    new.save_pretrained(tmp_path, **orders[1])
    assert_same_bits(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), new.state_dict())
    assert not list(tmp_path.glob(".*"))


def test_files_of_two_saves(folder, tmp_path_factory):
    first, second = (tmp_path_factory.mktemp("shards") for _ in range(2))
    for seed, each in enumerate((first, second)):
        packed_llama(seed).save_pretrained(each, **SHARDED)
    for each, message in ((first, "from different models"), (folder, "holds two models")):
        shutil.copy(min(second.glob("*.safetensors")), each)
        with pytest.raises(ValueError, match=message):
            AutoModelForCausalLM.from_pretrained(each)


class OnTheHub(nn.Module, PyTorchModelHubMixin):
    def __init__(self, is_packed=False):
        super().__init__()
        dense = nn.Linear(32, 16)
        self.layer = cpuops.PackedLinear.from_linear(dense, "Q8_0") if is_packed else dense


def test_a_class_that_builds_dense_layers_is_not_saved_packed(tmp_path):
    model = OnTheHub()
    cpuops.quantize(model)
    with pytest.raises(ValueError, match="layer is packed, and PyTorchModelHubMixin could not"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    (model := OnTheHub(is_packed=True)).save_pretrained(tmp_path)
    assert_same_bits(OnTheHub.from_pretrained(tmp_path).state_dict(), model.state_dict())
