"""Builds a transformers model around a file's weights."""

from __future__ import annotations

from io import BufferedIOBase
from typing import TYPE_CHECKING, Any

import torch

from .description import Description, describe
from .extras import import_transformers
from .hub import resolve
from .layout import StoredTensor
from .names import match_tensors
from .reader import FilePath, open_gguf, read_tensor
from .sampling_keys import generation_settings
from .weights import WeightInstaller

if TYPE_CHECKING:
    from transformers import PreTrainedModel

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
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}; expected one of {_DTYPES}")
    if activations not in ("int8", "float"):
        raise ValueError(f"activations is {activations!r}; expected 'int8' or 'float'")
    with open_gguf(resolve(path)) as stream:
        return load_described(stream, describe(stream), dtype, activations, progress)


def load_described(
    stream: BufferedIOBase,
    description: Description,
    dtype: torch.dtype,
    activations: str,
    progress: bool,
) -> PreTrainedModel:
    with torch.device("cpu"):
        model = _empty_model(description, dtype)
        tensors = match_tensors(model, model.config.model_type, description.tensors)
        installer = WeightInstaller(model, description.hadamard, dtype, activations)
        _read_weights(stream, tensors, installer, progress)

    from .fusion import fuse  # It imports transformers.

    fuse(model)
    return model.eval()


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
