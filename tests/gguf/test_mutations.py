"""Seeded damage to good files: each one loads, or raises a clear ValueError."""

import random

import torch

from torch_cpuops.gguf import load_gguf, load_gguf_tokenizer

from .fuzz_reader import check, describe_bytes, refusal_allowed, write_seeds
from .tiny_models import PROMPT

EDGES = [0, 1, 2, 3, 8, 9, 42, 127, 255, 1 << 16, (1 << 31) - 1, (1 << 32) - 1, (1 << 64) - 1]


def mutate(data, generator):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        at = generator.randrange(len(data))
        kind = generator.randrange(8)
        if kind == 0:
            del data[at + 1 : at + generator.choice((2, 9, len(data)))]
        elif kind < 5:
            data[at] ^= 1 << generator.randrange(8)
        else:
            size = generator.choice((1, 4, 8))
            data[at : at + size] = generator.choice(EDGES).to_bytes(8, "little")[:size]
    return bytes(data)


def test_mutated_bytes(tmp_path):
    generator = random.Random(0)
    for seed in write_seeds(tmp_path):
        data = seed.read_bytes()
        assert len(describe_bytes(data).tensors) == 10
        for _ in range(600):
            check(mutate(data, generator))


def test_mutated_keys(path, contents):
    """Damage that leaves the header readable, and so reaches the model and the tokenizer."""
    generator = random.Random(0)
    good, outcomes = contents.metadata, []
    for key in sorted(good.keys() - {"general.architecture"}):
        for value in generator.sample(
            [0, 1, 3, 64, 1000, (1 << 32) - 1, -1, 0.5, "x", [1], ["x"]], 3
        ):
            contents.metadata = good | {key: value}
            contents.write(path)
            outcomes.append("refused")
            with refusal_allowed(), torch.no_grad():
                load_gguf_tokenizer(path)
                assert load_gguf(path)(PROMPT).logits.isfinite().all(), (key, value)
                outcomes[-1] = "ran"
    assert set(outcomes) == {"refused", "ran"}
