"""A model's or an adapter's folder, here or on the Hugging Face Hub."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from .._core.text import one_line, quoted
from ..gguf import download_failure

_VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece*.model"),
)
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?<!\.(?i:gguf))(@(?P<revision>[^:]+))?")


def is_folder(name: str) -> bool:
    """A path that exists wins over a repository of its name."""
    path = Path(name).expanduser()
    return bool(name) and (path.is_dir() if path.exists() else bool(_HUB_NAME.fullmatch(name)))


class Folder:
    def __init__(self, name: str, small_files: Sequence[str]) -> None:
        """Of a repository, only the files that match `small_files` are downloaded yet."""
        if not is_folder(name):
            raise OSError(f"{quoted(name)} is neither a folder nor a name on the Hub, OWNER/NAME")
        self.name, self.path, self._repository = name, Path(name).expanduser(), None
        if not self.path.exists() and (match := _HUB_NAME.fullmatch(name)):
            from huggingface_hub.utils import disable_progress_bars

            self._repository = match["repo"]
            with disable_progress_bars():
                self.path = self._download(small_files, match["revision"])

    def has(self, file: str) -> bool:
        return (self.path / file).is_file()

    def json(self, file: str, kind: type = dict) -> Any:
        """Empty if there is no such file."""
        try:
            value = json.loads((self.path / file).read_bytes()) if self.has(file) else kind()
        except ValueError as error:
            raise self.error(f"its {file} is not JSON: {error}") from None
        if not isinstance(value, kind):
            raise self.error(f"its {file} holds a {type(value).__name__}, not a {kind.__name__}")
        return value

    @cached_property
    def tokenizer(self) -> Any:
        """None if it has none. transformers would make up one that knows no words."""
        from transformers import AutoTokenizer

        if not any(any(self.path.glob(pattern)) for pattern in _VOCABULARIES):
            return None
        with self.reading("its tokenizer cannot be loaded"):
            tokenizer = AutoTokenizer.from_pretrained(self.path, trust_remote_code=False)
            _cut_as_stored(tokenizer, self.path / "tokenizer.json")
        return tokenizer

    def add_end_token(self, generation: Any) -> None:
        """Its tokenizer's, which a tuned model's config often lacks. They become a list."""
        stated, own = generation.eos_token_id, getattr(self.tokenizer, "eos_token_id", None)
        ends = dict.fromkeys([*(stated if isinstance(stated, list) else [stated]), own])
        generation.eos_token_id = [token for token in ends if token is not None]

    def fetch(self, files: Sequence[str]) -> None:
        """The repository's files that have these names, or match them as patterns."""
        if self._repository and not all(map(self.has, files)):
            self._download(files, revision=self.path.name)  # a snapshot is named after its commit

    def fetch_weights(self, files: Sequence[str]) -> None:
        self.fetch([file for file in files if file.endswith(".safetensors")])
        for file in files:
            if not (file.endswith(".safetensors") and self.has(file)):
                raise self.error(
                    f"it has no safetensors file {quoted(file)}. Weights in another form, such as "
                    "pytorch_model.bin, are never opened, since a pickle can run code"
                )

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.name}: {problem}")

    @contextmanager
    def reading(self, failure: str) -> Iterator[None]:
        """For another library's loader, which reports at length, and raises all kinds of error."""
        from transformers.utils import logging

        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise self.error("it needs code of its own, which is never run") from error
            reason = one_line(" ".join(str(error).split()), limit=400) or type(error).__name__
            raise self.error(f"{failure}: {reason}") from error
        finally:
            logging.set_verbosity(verbosity)

    def _download(self, files: Sequence[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download

        repository, patterns = str(self._repository), list(files)
        try:
            return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
        except Exception as error:  # The client's network errors share no narrower base.
            raise OSError(
                f"{quoted(self.name)} is no file or folder here, and could not be downloaded: "
                f"{download_failure(error)}"
            ) from error


def _cut_as_stored(tokenizer: Any, file: Path) -> None:
    """A class may put its own pre-tokenizer in place of the model's, as GPT-2's does in SmolLM2."""
    from tokenizers import Tokenizer, decoders

    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and isinstance(backend.decoder, decoders.ByteLevel) and file.is_file():
        backend.pre_tokenizer = Tokenizer.from_file(str(file)).pre_tokenizer
