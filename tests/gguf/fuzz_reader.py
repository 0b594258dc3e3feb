"""Fuzzes the GGUF reader. Any exception but a printable ValueError is a fault.

    pip install atheris
    python -m tests.gguf.fuzz_reader -max_total_time=60

`test_mutations.py` runs the same checks on seeded mutations, without atheris.
"""

import contextlib
import inspect
import io
import sys
import tempfile
from pathlib import Path

import numpy as np

from torch_cpuops.gguf.description import describe
from torch_cpuops.gguf.header import read_header
from torch_cpuops.gguf.layout import locate_tensors
from torch_cpuops.gguf.listing import list_contents
from torch_cpuops.gguf.parts import Part
from torch_cpuops.gguf.reader import read_tensor

from .encoders import FLOAT_TYPES, TERNARY_TYPES, TYPE_IDS, encode_ternary
from .tiny_models import Recipe, TinyModel
from .writer import RawTensor


@contextlib.contextmanager
def refusal_allowed():
    try:
        yield
    except ValueError as error:
        assert str(error).isprintable()
        # One raised by Python or torch on the way would not say what is wrong with the file.
        cause = str(error.__cause__ or error)  # without the file's name
        assert any(word in cause for word in ("key", "tensor", "file", "GGUF", "LFS")), error


def describe_bytes(data):
    return describe([Part("model.gguf", read_header(io.BytesIO(data)))])


def check(data):
    with refusal_allowed():
        assert all(line.isprintable() for line in list_contents(io.BytesIO(data)))
    with refusal_allowed():
        describe_bytes(data)
    with refusal_allowed():
        stream = io.BytesIO(data)
        for tensor in locate_tensors(read_header(stream)).values():
            # The most that a type grows is from IQ1_S to Q8_0.
            assert read_tensor(stream, tensor).data.nbytes <= 6 * tensor.nbytes


def write_seeds(folder):
    """Files of a few kilobytes with a model's metadata, and one tensor of each type."""
    recipes = [Recipe("qwen3", yarn=True), Recipe(rotation_block=128, tied=True)]
    return [
        _seed(recipe, q2_0).write(Path(folder, f"{recipe.architecture}.gguf"))
        for recipe, q2_0 in zip(recipes, ("Q2_0", "Q2_0 (legacy)"), strict=True)
    ]


def _seed(recipe, q2_0):
    contents = TinyModel(recipe).contents
    codes = np.random.RandomState(0).randint(2, size=(8, 256)).astype(np.uint8) * 2
    scales = np.ones((8, 2), np.float16)
    types = [q2_0, *(name for name in TERNARY_TYPES if TYPE_IDS[name] != 42)]
    names = ["token_embd.weight", *(f"blk.{i}.ffn_up.weight" for i in range(1, len(types)))]
    contents.tensors = {
        name: RawTensor(codes.shape, TYPE_IDS[kind], encode_ternary(codes, scales, kind))
        for name, kind in zip(names, types, strict=True)
    } | {kind: RawTensor.of_floats(np.ones(32), kind) for kind in FLOAT_TYPES}
    del contents.metadata["tokenizer.ggml.tokens"], contents.metadata["tokenizer.ggml.token_type"]
    contents.metadata |= {"tokenizer.ggml.eos_token_id": 1, "tokenizer.ggml.padding_token_id": 2}
    if recipe.rotation_block:
        contents.metadata |= {
            "prism.hadamard.weight_names": names[1:],
            "prism.hadamard.sign_widths": [256],
            "prism.hadamard.sign_values": np.array([1, -1] * 128, np.int8),
        }
    return contents


def main():
    import atheris

    for name, module in list(sys.modules.items()):
        if name.startswith("torch_cpuops.gguf."):
            _instrument(atheris, module)
    with tempfile.TemporaryDirectory() as corpus:
        write_seeds(corpus)
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()


def _instrument(atheris, module):
    """The package is imported before `main` runs, which is too late for atheris's import hook."""
    members = [m for m in vars(module).values() if getattr(m, "__module__", "") == module.__name__]
    methods = [m for cls in members if inspect.isclass(cls) for m in vars(cls).values()]
    for function in filter(inspect.isfunction, members + methods):
        if function.__code__.co_filename == module.__file__:
            atheris.instrument_func(function)


if __name__ == "__main__":
    main()
