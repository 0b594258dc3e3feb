"""Tiny loaded models, each beside the stock dense model of the same weights."""

import contextlib
import copy
import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

import torch_cpuops as cpuops
from tests.gguf.encoders import KERNEL_TYPES
from tests.gguf.record_llama_cpp import QKV
from tests.gguf.tiny_models import Recipe, TinyModel

SMALL_HEADS = {"value_heads": 4, "delta_head_size": 64}
RECIPES = {
    "llama": Recipe("llama", KERNEL_TYPES, llama3_rope=True, biases=(*QKV, "ffn_up")),
    "qwen2": Recipe("qwen2", "Q8_0", biases=QKV),
    "qwen3": Recipe("qwen3", ("Q4_K", "Q6_K"), tied=True, yarn=True),
    "qwen3moe": Recipe("qwen3moe", "Q8_0"),
    "qwen35": Recipe(rotation_block=128, value_heads=4, delta_head_size=32),
    "qwen35moe": Recipe("qwen35moe", "Q4_K", side_type="Q8_0", **SMALL_HEADS),
}
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}


@functools.cache
def _built(recipe, activations):
    tiny = TinyModel(recipe)
    with tempfile.TemporaryDirectory() as folder:
        path = tiny.contents.write(Path(folder, "model.gguf"))
        return cpuops.load_gguf(path, activations=activations), tiny.dense()


def pair(name, activations="float"):
    """Shared between tests, so not to be changed."""
    return _built(RECIPES.get(name, name), activations)


def fresh(name, activations="float"):
    return copy.deepcopy(pair(name, activations)[0])


def prompt(length, batch=1, seed=0):
    return torch.randint(1, 256, (batch, length), generator=torch.Generator().manual_seed(seed))


def answer(model, inputs, count=4, **options):
    """The tokens, and the logits of each step."""
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True} | options
    out = model.generate(inputs, max_new_tokens=count, **options)
    return out.sequences, torch.stack(out.logits, dim=1)


def assert_alike(found, expected, tolerance=1e-4):
    assert torch.equal(found[0], expected[0])
    assert (found[1] - expected[1]).norm() <= tolerance * expected[1].norm()


@contextlib.contextmanager
def planned():
    """Yields what holds, after the block, the native plan's `calls`, `layers` and `waits`."""
    counts, before = SimpleNamespace(), torch.ops.cpuops._program_totals()
    yield counts
    after = torch.ops.cpuops._program_totals()
    counts.calls, counts.layers, counts.waits = (int(after[i] - before[i]) for i in range(3))
