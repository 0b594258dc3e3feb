"""Opens MODEL for every command: a GGUF file, a folder, or a name on the Hugging Face Hub."""

import argparse
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._core.text import quoted
from ..gguf import ModelFile
from ..models import fuse, quantize
from ..packed import FILE_TYPES, R8, PackedTensor
from .adapter import Adapter
from .folder import is_folder
from .pretrained import LanguageModel, SentenceModel, open_folder

DENSE = "dense"  # as a format, it packs nothing
FORMATS = (R8, *FILE_TYPES, DENSE)
_HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}


def add_arguments(parser: argparse.ArgumentParser, formats: Sequence[str], default: str) -> None:
    parser.add_argument(
        "model", help="a GGUF file, a folder, or OWNER/NAME[@REVISION][:FILE.gguf] on the Hub"
    )
    parser.add_argument(
        "--format", type=_one_of(formats), metavar="F", help=f"{', '.join(formats)} ({default})"
    )
    parser.add_argument("--adapter", metavar="PATH", help="a LoRA adapter's folder or Hub name")
    parser.add_argument(
        "--no-memory-check",
        dest="check_memory",
        action="store_false",
        help="load a model that needs more memory than is available",
    )


def _one_of(formats: Sequence[str]) -> Callable[[str], str]:
    names = {name.lower(): name for name in formats}

    def in_either_case(text: str) -> str:
        if text.lower() not in names:
            raise argparse.ArgumentTypeError(f"expected {', '.join(formats)}, got {quoted(text)}")
        return names[text.lower()]

    return in_either_case


class Source:
    """A model and its adapter, whose settings are checked before any of its weights are read."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.name, self._format, self._check_memory = args.model, args.format, args.check_memory
        self._stored = _open(args.model)
        self.file = self._stored if isinstance(self._stored, ModelFile) else None
        self.takes_images = isinstance(self._stored, LanguageModel) and self._stored.takes_images
        self._task = self.file.task if self.file else None
        self.embeds = isinstance(self._stored, SentenceModel) or self._task == "embedding"
        self.writes_text = not self.embeds and self._task != "ranking"
        if args.adapter is not None and not self.writes_text:
            raise ValueError(f"{self.name} writes no text, so it takes no --adapter")
        self._adapter = None if args.adapter is None else Adapter(args.adapter)

    @property
    def text(self) -> ModelFile | LanguageModel:
        """It has the context's length and the recommended sampling."""
        if isinstance(self._stored, SentenceModel) or self.embeds:
            raise ValueError(f"{self.name} is an embedding model, which writes no text")
        if self._task == "ranking":
            raise ValueError(f"{self.name} is a reranker, which only load_gguf and convert open")
        return self._stored

    def tokenizer(self) -> Any:
        """An adapter's own comes first, since it may have learnt another chat template."""
        if self._adapter and self._adapter.tokenizer is not None:
            return self._adapter.tokenizer
        return None if isinstance(self._stored, SentenceModel) else self._stored.tokenizer()

    def load(self, activations: str) -> Any:
        """To be run: in float32, with a dense folder packed, and the adapter beside the weights."""
        stored, adapter = self._stored, self._adapter
        is_dense = not (self.file or (isinstance(stored, LanguageModel) and stored.is_packed))
        format = self._format or (R8 if is_dense else DENSE)
        if adapter and adapter.needs_dense:
            return self._packed(self._merged(), format, activations)
        if isinstance(stored, LanguageModel) and is_dense and format != DENSE:
            model = stored.load(torch.float32, self._check_memory, format, activations)
        else:
            model = self._packed(self._read(torch.float32), format, activations)
        return adapter.put_on(model).get_base_model() if adapter else model

    def load_merged(self) -> Any:
        """To be saved as a folder. Without `--format`, each matrix stays what it is."""
        stored, format = self._stored, self._format or DENSE
        if self._adapter:
            return self._packed(self._merged(), format)
        if isinstance(stored, LanguageModel) and not stored.is_packed and format != DENSE:
            return stored.load(None, self._check_memory, format)
        model = self._packed(self._read(None), format)
        if not any(isinstance(each, PackedTensor) for each in model.parameters()):
            self._restore_halves(model)  # A packed folder would open with two dtypes.
        return model

    def load_as_stored(self) -> Any:
        """For `save_gguf`, which merges and packs one layer at a time."""
        if self._adapter and self._adapter.needs_dense:
            return self._merged()
        model = self._read(None)
        self._restore_halves(model)
        return self._adapter.put_on(model) if self._adapter else model

    def _restore_halves(self, model: Any) -> None:
        """A file is read in float32, which its vectors need. Its matrices get their dtype back."""
        for name in sorted(_HALVES.keys() & self.file.tensor_types) if self.file else ():
            for weight in model.parameters():
                is_dense = weight.dim() > 1 and not isinstance(weight, PackedTensor)
                if is_dense and torch.equal(half := weight.data.to(_HALVES[name]), weight.data):
                    weight.data = half

    def _read(self, dtype: torch.dtype | None) -> Any:
        stored = self._stored
        if isinstance(stored, ModelFile):
            return stored.load(progress=True, check_memory=self._check_memory)
        if isinstance(stored, SentenceModel):
            return stored.load()
        return stored.load(dtype, self._check_memory)

    def _merged(self) -> Any:
        """Half precision would round a small adapter away."""
        assert self._adapter is not None
        return self._adapter.merge_into(self._read(torch.float32))

    def _packed(self, model: Any, format: str, activations: str = "int8") -> Any:
        if format == DENSE:
            fuse(model)
        elif not quantize(model, format).replaced and self._format:
            problem = f"{self.name} has no dense matrix that {format} can hold"
            warnings.warn(f"{problem}, so --format changes nothing", stacklevel=2)
        for layer in model.modules():
            if getattr(layer, "activations", None) == "int8":
                layer.activations = activations
        return model


def _open(name: str) -> ModelFile | LanguageModel | SentenceModel:
    if is_folder(name):
        return open_folder(name)
    if name.startswith(("http://", "https://")):
        raise ValueError(f"{quoted(name)} is a URL: write OWNER/NAME, or OWNER/NAME:FILE.gguf")
    if name.endswith(".safetensors"):
        raise ValueError(f"{quoted(name)} holds only weights: pass the model's folder")
    if ":" not in name and not os.path.lexists(os.path.expanduser(name)):
        hint = "" if "/" in name or name.endswith(".gguf") else "; a name on the Hub is OWNER/NAME"
        raise FileNotFoundError(f"no such file or folder: {quoted(name)}{hint}")
    return ModelFile(name)
