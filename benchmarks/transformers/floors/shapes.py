"""Models of published shapes with random weights, packed by `quantize` and kept as folders."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_cpuops as cpuops

from ...gguf.files import kept

_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"),
)
# The model type, `_SIZES` and other settings.
SHAPES = {
    "Llama-3.2-1B": ("llama", (16, 2048, 8192, 32, 8, 64, 128_256, True), {}),
    "Gemma-3-1B": (
        "gemma3_text",
        (26, 1152, 6912, 4, 1, 256, 262_144, True),
        {"sliding_window": 512},
    ),
    "Phi-3-mini, 8 of 32 layers": (
        "phi3",
        (8, 3072, 8192, 32, 32, 96, 32_064, False),
        {"sliding_window": 2047},
    ),
    "SmolLM2-135M": ("llama", (30, 576, 1536, 9, 3, 64, 49_152, True), {}),
}
LARGE = list(SHAPES)[:3]  # far beyond any cache


def dense_model(name: str) -> Any:
    model_type, sizes, settings = SHAPES[name]
    settings = settings | dict(zip(_SIZES, sizes, strict=True))
    config = AutoConfig.for_model(model_type, **settings, pad_token_id=0, eos_token_id=None)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def folder_of(folder: Path, name: str) -> Path:
    def write(path: Path) -> None:
        model = dense_model(name)
        cpuops.quantize(model, "Q4_0")
        model.save_pretrained(path)

    return kept(folder / f"{name.partition(',')[0].replace('.', '_')}-Q4_0", write)


def packed_model(folder: Path, name: str) -> Any:
    cpuops.register()
    return AutoModelForCausalLM.from_pretrained(folder_of(folder, name))
