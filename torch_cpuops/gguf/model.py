"""Builds a transformers model around a file's weights."""

from __future__ import annotations

import os
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any

import torch

from ..transformers import fuse
from .description import Description, describe
from .extras import import_transformers
from .hub import resolve
from .layout import StoredTensor
from .names import match_tensors
from .reader import FilePath, check_unchanged, open_gguf, read_tensor
from .sampling_keys import generation_settings
from .tokenizer import build_tokenizer
from .weights import WeightInstaller

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def load_gguf(
    path: FilePath,
    *,
    dtype: torch.dtype = torch.float32,
    activations: str = "int8",
    progress: bool = False,
) -> PreTrainedModel:
    """A patched Qwen3 or Qwen3.5 causal LM whose ternary weights stay packed.

    Args:
        path: a GGUF file, or `repo[@revision]:file` on the Hugging Face Hub. A bad file raises a
            ValueError that names the cause.
        dtype: of the activations and of the weights that are not ternary.
        activations: "int8" or "float", as in `pq2_gemm`.
        progress: show a progress bar on stderr.
    """
    _check_options(dtype, activations)
    return ModelFile(path).load(dtype=dtype, activations=activations, progress=progress)


class ModelFile:
    """A file whose header has been read and checked, once, for its tokenizer and its model."""

    def __init__(self, path: FilePath) -> None:
        self._path = resolve(path)
        with open_gguf(self._path) as stream:
            self._description, self._first_seen = describe(stream), os.fstat(stream.fileno())
        self.context_length: int = self._description.architecture.settings[
            "max_position_embeddings"
        ]
        self.sampling = self._description.sampling

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with open_gguf(self._path):
            return build_tokenizer(self._description.metadata)

    def load(
        self,
        *,
        dtype: torch.dtype = torch.float32,
        activations: str = "int8",
        progress: bool = False,
    ) -> PreTrainedModel:
        """See `load_gguf`."""
        _check_options(dtype, activations)
        description = self._description
        with open_gguf(self._path) as stream, torch.device("cpu"):
            check_unchanged(stream, self._first_seen)
            model = _empty_model(description, dtype)
            tensors = match_tensors(model, model.config.model_type, description.tensors)
            installer = WeightInstaller(model, description.hadamard, dtype, activations)
            _read_weights(stream, tensors, installer, progress)
        fuse(model)
        return model.eval()


def _check_options(dtype: torch.dtype, activations: str) -> None:
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}; expected one of {_DTYPES}")
    if activations not in ("int8", "float"):
        raise ValueError(f"activations is {activations!r}; expected 'int8' or 'float'")


def _empty_model(description: Description, dtype: torch.dtype) -> Any:
    """The model with its parameters on the meta device, where they take no memory."""
    transformers = import_transformers()
    architecture = description.architecture
    config = transformers.AutoConfig.for_model(architecture.model_type, **architecture.settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.config.dtype = dtype
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    model.generation_config.update(
        **description.token_ids, **generation_settings(description.sampling)
    )
    return model


def _read_weights(
    stream: BufferedIOBase,
    tensors: dict[str, StoredTensor],
    installer: WeightInstaller,
    progress: bool,
) -> None:
    from tqdm import tqdm  # type: ignore[import-untyped]

    # A tensor exists twice while it is packed, so the largest go first, when memory is emptiest.
    largest_first = sorted(tensors.items(), key=lambda item: -item[1].nbytes)
    total = sum(tensor.nbytes for tensor in tensors.values())
    with tqdm(
        desc="loading", total=total, unit="B", unit_scale=True, disable=not progress, leave=False
    ) as bar:
        for parameter_name, tensor in largest_first:
            installer.install(parameter_name, tensor.name, read_tensor(stream, tensor))
            bar.update(tensor.nbytes)
