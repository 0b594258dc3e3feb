"""Folders that were saved earlier, each with the logits that its model gave then.

They never change. A new `format_version` adds one.
"""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import torch_cpuops as cpuops
from tests.models.small_models import logits
from tests.support import assert_near, assert_same_bits
from torch_cpuops.models.stored.manifest import VERSION
from torch_cpuops.transformers import describe_plan

FOLDERS = Path(__file__).with_name("folders")


def assert_as_recorded(model, folder):
    recorded = load_file(folder / "recorded.safetensors")
    assert_near(logits(model, recorded["tokens"]), recorded["logits"], 5e-5)
    assert model.lm_head.packed_data is model.model.embed_tokens.packed_data
    assert describe_plan(model).replaced and not describe_plan(model).left


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_format_version(version, tmp_path):
    cpuops.register()
    folder = FOLDERS / f"version-{version}"
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert_as_recorded(model, folder)
    if version == VERSION:  # If what is written changes, so must the version.
        model.save_pretrained(tmp_path)
        assert_same_bits(*(load_file(each / "model.safetensors") for each in (tmp_path, folder)))


def test_the_first_release_whose_config_does_not_say_that_it_is_packed(tmp_path):
    cpuops.register()
    folder = FOLDERS / "e95d7c8"
    with pytest.raises(ValueError, match=r"pass quantization_config=.*torch_cpuops"):
        AutoModelForCausalLM.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config={"quant_method": "torch_cpuops"}
    )
    for module in model.modules():
        if isinstance(module, cpuops.PackedLinear):
            module.activations = "float"  # as recorded
    assert_as_recorded(model, folder)
    model.save_pretrained(tmp_path)
    assert_as_recorded(AutoModelForCausalLM.from_pretrained(tmp_path), folder)
