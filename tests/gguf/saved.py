"""Reads what `save_gguf` wrote with the `gguf` package."""

import functools
import tempfile
from pathlib import Path

import gguf
import torch

from torch_cpuops import load_gguf_tokenizer

from .vocabulary import tokenizer_metadata
from .writer import Contents, RawTensor


@functools.cache
def tiny_tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        metadata = {"general.architecture": "qwen3", **tokenizer_metadata("qwen3")}
        return load_gguf_tokenizer(Contents(metadata).write(Path(folder, "tokenizer.gguf")))


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def keys_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def types_of(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}


def values_of(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def contents_of(path):
    """Of a file of floats, to change and write again."""
    keys = {key: value for key, value in keys_of(path).items() if not key.startswith("GGUF.")}
    return Contents(keys, {key: RawTensor.of_floats(x.data) for key, x in tensors_of(path).items()})
