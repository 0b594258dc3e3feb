"""Checks that a file can hold a model, and writes it."""

from __future__ import annotations

import io
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..._core.text import one_line
from ..architectures import EMBEDDING, Architecture
from ..config import configuration_metadata, read_configuration
from ..empty import empty_model
from ..files import FilePath
from ..hadamard import hadamard_metadata, read_hadamard
from ..header import read_header
from ..layout import StoredTensor
from ..names import match_tensors
from ..sampling_keys import sampling_metadata
from ..tensor_types import TYPES
from ..vocabulary import tokenizer_metadata
from .container import Encoded, check_destination, draft_header, replacing, write_file
from .encoding import Encoder, check_file_format, format_metadata
from .family import check_same_code, check_same_config, find_architecture
from .sources import Layer, Weight, layers_of, weights_of
from .wrappers import inner_model, pooled_config, text_model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def save_gguf(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    path: FilePath,
    format: str | None = None,
    *,
    progress: bool = False,
) -> None:
    """Writes a file that llama.cpp and `load_gguf` run. `model` is left as it is.

    A ValueError names what GGUF cannot hold. A file at `path` stays whole until the new one is.

    Args:
        model: a transformers model, dense or packed. A peft adapter on it is merged. It may be
            inside a `SentenceTransformer` or a `CrossEncoder`. Of one that also takes images or
            sound, only the text model is written.
        tokenizer: its tokenizer, with the chat template.
        path: of the file.
        format: one of `quantize`'s, such as "Q4_K_M", or "F32", "F16" or "BF16". None keeps each
            matrix's own, with R8 as Q8_0.
        progress: show a progress bar on stderr.
    """
    check_file_format(format)
    destination = Path(path).expanduser()
    try:
        check_destination(destination)
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            _save(model, tokenizer, destination, format, progress)
    except ValueError as error:
        raise ValueError(f"cannot write {one_line(os.fspath(path), None)}: {error}") from error


def _save(outer: nn.Module, tokenizer: Any, path: Path, format: str | None, progress: bool) -> None:
    from tqdm import tqdm  # type: ignore[import-untyped]

    model = text_model(whole := inner_model(outer))
    config, architecture = pooled_config(outer, model), find_architecture(model)
    layers = list(layers_of(model))
    weights = weights_of(layers, architecture)
    for name, row in architecture.setting_tensors.items():
        if (values := row.write(config)) is not None:
            weights[name] = Weight(name, values.float())
    shapes = {name: tuple(weight.held.shape) for name, weight in weights.items()}
    encoder = Encoder(architecture, config, weights, format)
    metadata = {
        **configuration_metadata(architecture, config),
        **format_metadata(format),
        **hadamard_metadata(encoder.kept, encoder.is_grouped, shapes),
        **_generation_metadata(model, tokenizer, shapes[EMBEDDING][0]),
    }
    _check_reads_back(draft_header(metadata, shapes), architecture, config, layers, weights)

    total = sum(weight.held.numel() for weight in weights.values())
    bar = tqdm(
        desc="writing",
        total=total,
        unit=" weights",
        unit_scale=True,
        disable=not progress,
        leave=False,
    )

    def encode(name: str) -> Encoded:
        bar.update(weights[name].held.numel())
        return encoder.encode(name)

    with bar, replacing(path) as stream:
        write_file(stream, metadata, shapes, encode)
    if model is not whole:
        warnings.warn(
            f"only the text model of this {type(whole).__name__} is written: "
            "the file takes no images or sound",
            stacklevel=3,
        )
    if encoder.fine_tuned:
        warnings.warn(
            f"{len(encoder.fine_tuned)} matrices, such as '{encoder.fine_tuned[0]}', are written "
            f"as Q8_0: they were fine-tuned in {format}, and rounding them to it would undo that",
            stacklevel=3,
        )


def _generation_metadata(model: Any, tokenizer: Any, vocabulary_size: int) -> dict[str, Any]:
    if (generation := getattr(model, "generation_config", None)) is None:
        return tokenizer_metadata(tokenizer, vocabulary_size)
    ends, suppressed = (
        torch.as_tensor(() if ids is None else ids).flatten().tolist()
        for ids in (generation.eos_token_id, generation.suppress_tokens)
    )
    tokens = tokenizer_metadata(tokenizer, vocabulary_size, ends, suppressed)
    return sampling_metadata(generation) | tokens


def _check_reads_back(
    draft: bytes,
    architecture: Architecture,
    config: Any,
    layers: list[Layer],
    weights: dict[str, Weight],
) -> None:
    """The loader must build this very model from the header, and find each of its tensors."""
    header = read_header(io.BytesIO(draft))
    shapes = {entry.name: entry.shape for entry in header.entries}
    tensors = {name: StoredTensor(name, shapes[name], 0, 0, "F32", TYPES[0]) for name in shapes}
    settings = read_configuration(header.metadata, shapes, architecture).settings
    for name, row in architecture.setting_tensors.items():
        if tensors.pop(name, None):
            settings = row.read(settings, name, weights[name].held)
    stock = empty_model(architecture, settings)
    check_same_config(architecture, config, stock, set(settings))
    check_same_code(layers, stock)
    match_tensors(stock, architecture, tensors)
    read_hadamard(header.metadata, tensors, skip=lambda name: False)
