"""Real weights generate the same greedy text in float32. Three small models are downloaded."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.models.pretrained import load
from tests.models.small_models import native_calls
from torch_cpuops.transformers import patch

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "patch_model.py"


@pytest.mark.parametrize(
    ("name", "prompt", "op"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "The three primary colours are", "silu_and_mul"),
        (
            "google/flan-t5-small",
            "Translate to German: The house by the lake is old.",
            "gelu_and_mul",
        ),
        ("distilbert/distilgpt2", "The history of the city begins with", "gelu"),
    ],
)
def test_same_greedy_text(name, prompt, op):
    model, tokenizer = load(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    options = {"min_new_tokens": 24, "max_new_tokens": 24, "do_sample": False}
    expected = model.generate(**inputs, **options)
    assert not patch(model).left
    assert torch.equal(model.generate(**inputs, **options), expected)
    with native_calls() as calls:
        model.generate(**inputs, max_new_tokens=1)
    assert calls[op] >= 6


def test_example_prints_text_and_speed_before_and_after():
    load("distilbert/distilgpt2")
    command = [sys.executable, EXAMPLE, "distilbert/distilgpt2", "--tokens", "6"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("tokens/s") == 2
    assert "NewGELUActivation" in output
    assert "The text is the same." in output


def test_the_demo_quantizes_a_real_model_that_still_answers():
    load("HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = ["--prompt", "What is the capital of France?", "--tokens", "12"]
    command = [sys.executable, EXAMPLE.with_name("quantize_model.py"), *flags]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("tokens/s") == output.count("Paris") == 2
    assert re.search(r"replaced +210 +Linear +R8", output)
