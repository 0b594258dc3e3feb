"""Makes the files that the benchmarks measure, with llama.cpp's own quantizer where it has one."""

import ctypes
import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch_cpuops import save_gguf

from . import random_blocks
from .family_shapes import FAMILY_SHAPES
from .random_model import BLOCK_TYPES, SHAPES, write_model

REAL = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
MODELS = [*SHAPES, *REAL, *FAMILY_SHAPES]
QUANTIZED = ["Q8_0", "Q4_0", "Q4_K_M"]
TYPES = [*BLOCK_TYPES, *QUANTIZED, "MXFP4"]


def file_of(folder: Path, model: str, kind: str) -> Path:
    """Random weights of a shape, or a real model's. A file that is there already is kept."""
    return kept(folder / f"{model}-{kind}.gguf", partial(_write, model=model, kind=kind))


def random_file(folder: Path, model: str, kind: str) -> Path:
    """As `file_of`, but always of random weights, so that it needs no llama.cpp and no download."""
    if kind not in QUANTIZED or model in FAMILY_SHAPES:
        return file_of(folder, model, kind)
    write = random_blocks.write_llama if model in REAL else random_blocks.write_qwen
    return kept(folder / f"random-{model}-{kind}.gguf", partial(write, name=model, recipe=kind))


def moe_file(folder: Path, layers: int) -> Path:
    path = folder / f"35B-A3B-{layers}-layers-Q4_K_S.gguf"
    return kept(path, partial(random_blocks.write_mixture, layers=layers))


def random_file_named(folder: Path, name: str) -> Path:
    """From a model and its type, as in "2B Q4_K_M". "MoE" is four layers of the mixture."""
    return moe_file(folder, 4) if name.startswith("MoE") else random_file(folder, *name.split())


def kept(path: Path, write: Callable[[Path], None]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path


def _write(path: Path, model: str, kind: str) -> None:
    if model in FAMILY_SHAPES:
        own_kind, write = FAMILY_SHAPES[model]
        if kind != own_kind:
            raise ValueError(f"{model} is only written as {own_kind}")
        write(path)
    elif kind == "MXFP4":
        raise ValueError(f"{model} is not written as {kind}")
    elif kind in QUANTIZED:
        _quantize(file_of(path.parent, model, "source"), path, kind)
    elif model in REAL:
        from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

        if kind != "source":
            raise ValueError(f"{model} is not ternary: its types are {', '.join(QUANTIZED)}")
        dense = AutoModelForCausalLM.from_pretrained(REAL[model])
        # AutoTokenizer would leave out the step of tokenizer.json that parts digits.
        save_gguf(dense, PreTrainedTokenizerFast.from_pretrained(REAL[model]), path, "F16")
    elif kind == "source":  # Qwen3.5 itself has Bonsai-2's shape without its rotation.
        write_model(path, dataclasses.replace(SHAPES[model], rotation_block=None), "TQ2_0")
    else:
        write_model(path, SHAPES[model], kind)


def _quantize(source: Path, path: Path, kind: str) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    options.allow_requantize = True
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
