"""Builds a transformers model around a file's weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from ..models import fuse
from .description import Description, describe
from .empty import empty_model
from .files import FilePath, naming, open_gguf
from .layout import StoredTensor
from .memory import check_fits
from .names import match_tensors
from .packing import choose_packed
from .parts import Part, read_parts
from .reader import Read, Weights, read_packed_rows, read_tensor
from .sampling_keys import generation_settings
from .scales import fold_scales
from .stacks import is_of_experts, stacks_by_module
from .vocabulary import build_tokenizer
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
    packed: bool = True,
    check_memory: bool = True,
) -> PreTrainedModel:
    """A patched causal LM, embedding model or reranker, whose quantized weights stay packed.

    Args:
        path: a GGUF file, the first part of a split one, or `repo[@revision]:file` on the
            Hugging Face Hub. A bad file raises a ValueError that names the cause.
        dtype: of the activations and of the weights that are not packed.
        activations: "int8" or "float", as in `packed_linear`.
        progress: show a progress bar on stderr.
        packed: whether quantized matrices that are not ternary stay packed, or become dense and
            trainable.
        check_memory: refuse a model whose weights need more memory than is available.
    """
    _check_options(dtype, activations, packed, check_memory)
    file = ModelFile(path)
    return file.load(
        dtype=dtype,
        activations=activations,
        progress=progress,
        packed=packed,
        check_memory=check_memory,
    )


class ModelFile:
    """A file whose headers have been read and checked, once, for its tokenizer and its model."""

    def __init__(self, path: FilePath) -> None:
        self._description = describe(read_parts(path))
        settings = self._description.configuration.settings
        self.context_length: int = settings["max_position_embeddings"]
        self.task = self._description.configuration.architecture.task
        self.pooling_mode: str | None = settings.get("pooling_mode")
        self.sampling = self._description.sampling
        self.tensor_types = {tensor.type_name for tensor in self._description.tensors.values()}

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with naming(self._description.parts[0].path):
            return build_tokenizer(self._description.metadata)

    def load(
        self,
        *,
        dtype: torch.dtype = torch.float32,
        activations: str = "int8",
        progress: bool = False,
        packed: bool = True,
        check_memory: bool = True,
    ) -> PreTrainedModel:
        """See `load_gguf`."""
        _check_options(dtype, activations, packed, check_memory)
        description = self._description
        architecture, settings = (
            description.configuration.architecture,
            description.configuration.settings,
        )
        with _reading(description.parts) as read, torch.device("cpu"):
            stored = dict(description.tensors)
            for name, row in architecture.setting_tensors.items():
                if name in stored:
                    values = read(stored.pop(name), False, torch.float32).data
                    settings = row.read(settings, name, values)
            model = _empty_model(description, settings, dtype)
            tensors = match_tensors(model, architecture, fold_scales(read, stored, architecture))
            packed_names = choose_packed(model, tensors, packed, dtype)
            if check_memory:
                check_fits(tensors, packed_names, dtype)
            installer = WeightInstaller(
                model, architecture, description.hadamard, dtype, activations
            )
            _read_weights(read, tensors, packed_names, installer, progress)
        fuse(model)
        return model.eval()


def _check_options(dtype: torch.dtype, activations: str, packed: bool, check_memory: bool) -> None:
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}; expected one of {_DTYPES}")
    if activations not in ("int8", "float"):
        raise ValueError(f"activations is {activations!r}; expected 'int8' or 'float'")
    if not isinstance(packed, bool):
        raise ValueError(f"packed is {packed!r}; expected True or False")
    if not isinstance(check_memory, bool):
        raise ValueError(f"check_memory is {check_memory!r}; expected True or False")


@contextmanager
def _reading(parts: Sequence[Part]) -> Iterator[Read]:
    """Holds every part open, so that a change to any is noticed until the last tensor is read."""
    with ExitStack() as stack:
        streams = [stack.enter_context(open_gguf(part.path, part.first_seen)) for part in parts]

        def read(tensor: StoredTensor, packed: bool, dtype: torch.dtype) -> Weights:
            with naming(parts[tensor.part].path):
                return read_tensor(streams[tensor.part], tensor, packed, dtype)

        with naming(parts[0].path):
            yield read


def _empty_model(description: Description, settings: dict[str, Any], dtype: torch.dtype) -> Any:
    model = empty_model(description.configuration.architecture, settings)
    model.config.dtype = dtype
    if description.configuration.architecture.task == "generation":
        model.generation_config.update(
            **description.token_ids, **generation_settings(description.sampling)
        )
    else:
        model.config.pad_token_id = description.token_ids["pad_token_id"]
    return model


def _read_weights(
    read: Read,
    tensors: dict[str, StoredTensor],
    packed_names: set[str],
    installer: WeightInstaller,
    progress: bool,
) -> None:
    from tqdm import tqdm  # type: ignore[import-untyped]

    # A layer's matrix exists twice while it is packed, so the largest go first.
    whole = [(name, tensor) for name, tensor in tensors.items() if not is_of_experts(name)]
    largest_first = sorted(whole, key=lambda item: -item[1].nbytes)
    total = sum(tensor.nbytes for tensor in tensors.values())
    with tqdm(
        desc="loading", total=total, unit="B", unit_scale=True, disable=not progress, leave=False
    ) as bar:
        for name, tensor in largest_first:
            if name in packed_names and installer.is_outer(name):
                installer.install_outer(name, tensor.name, read_packed_rows(read, tensor))
            else:
                dtype = installer.float_dtype(name, tensor.name)
                installer.install(name, tensor.name, read(tensor, name in packed_names, dtype))
            bar.update(tensor.nbytes)
        for path, names in stacks_by_module(tensors).items():
            own = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{path}.")}
            installer.install_experts(path, read, own, packed_names.issuperset(names))
            bar.update(sum(tensor.nbytes for tensor in own.values()))
    installer.zero_absent_biases()
