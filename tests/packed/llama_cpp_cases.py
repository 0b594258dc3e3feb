"""What llama.cpp's quantizer was given. `python -m tests.packed.record_llama_cpp` records it."""

from pathlib import Path

import torch

RECORDING = Path(__file__).with_name("llama_cpp.json")
SEARCHED = ["Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "IQ4_NL"]
MIXTURES = ["Q4_K_M", "Q4_K_S", "Q5_K_M", "Q5_K_S"]

# Of the llama architecture.
MODELS = {
    "tied": {"layers": 30, "hidden": 288, "is_tied": True},
    "plain": {"layers": 9},
    "fused": {"layers": 16, "is_fused": True},
    "80 layers": {"layers": 80},
    "8 experts": {"layers": 8, "experts": 8},
    "16 experts": {"layers": 12, "experts": 16},
}


def shapes_of(layers, hidden=256, experts=0, is_tied=False, is_fused=False):
    """Two rows stand for any number."""
    shapes = dict.fromkeys(["token_embd", "output"][: 1 if is_tied else 2], (2, hidden))
    stack, end = ((experts,), "_exps") if experts else ((), "")
    for layer in range(layers):
        for part in ["qkv", "output"] if is_fused else ["q", "k", "v", "output"]:
            shapes[f"blk.{layer}.attn_{part}"] = 2, hidden
        for part, inputs in {"gate": hidden, "up": hidden, "down": 512}.items():
            shapes[f"blk.{layer}.ffn_{part}{end}"] = *stack, 2, inputs
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def weights():
    generator = torch.Generator().manual_seed(0)
    normal, other = 0.02 * torch.randn(2, 70, 1024, generator=generator)
    return {
        "normal": normal,
        "heavy tails": normal * (25 * other).exp(),
        "uneven spans": normal * (50 * other[:, ::32]).exp().repeat_interleave(32, 1),
        "outliers": torch.where(other > 0.05, 20 * normal, normal),
        "off centre": normal + 0.03,
        "sparse": normal * (other > 0),
        "uniform": torch.erf(normal / 0.02 / 2**0.5),
    }


def error_of(found, weight):
    return float((found - weight).norm() / weight.norm())
