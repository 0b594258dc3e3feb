"""`/v1/embeddings`, for any model that turns texts into vectors."""

import asyncio
import base64
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from .fields import Fields, Several, unsupported

_BATCH = 32  # Requests take turns, and one that is cancelled ends, after each.


class EmbeddingFields(Fields):
    input: Several[Any] = Field(min_length=1, max_length=2048)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


class Embedder:
    """A batch never mixes requests, so that none changes another's last bits."""

    def __init__(
        self,
        name: str,
        encode: Callable[[list[str]], Tensor],
        tokenizer: Any,
        most_tokens: int,
        prompt: str = "",
    ) -> None:
        """`encode` puts `prompt` before each text."""
        self.name, self._encode, self._tokenizer = name, encode, tokenizer
        self._most_tokens, self._prompt = most_tokens, prompt
        self._thread = ThreadPoolExecutor(1)  # for the model and its tokenizer

    @classmethod
    def of_sentence_transformer(cls, name: str, model: Any) -> "Embedder":
        options = {"batch_size": _BATCH, "convert_to_tensor": True, "show_progress_bar": False}
        prompt = model.prompts.get(model.default_prompt_name) or ""
        encode = partial(model.encode, **options)
        return cls(name, encode, model.tokenizer, model.max_seq_length, prompt)

    async def embed(self, fields: EmbeddingFields) -> dict[str, Any]:
        texts, run = fields.input, asyncio.get_running_loop().run_in_executor
        if not all(isinstance(text, str) for text in texts):
            reason = "clients make token ids with OpenAI's vocabulary, so send strings"
            raise unsupported("input", reason)
        lengths = await run(self._thread, self._lengths, texts)
        order = sorted(range(len(texts)), key=lengths.__getitem__)
        vectors: dict[int, Any] = {}
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            found = await run(self._thread, self._vectors, [texts[i] for i in batch], fields)
            vectors |= zip(batch, found, strict=True)
        data = [{"object": "embedding", "index": i, "embedding": vectors[i]} for i in sorted(order)]
        usage = {"prompt_tokens": sum(lengths), "total_tokens": sum(lengths)}
        return {"object": "list", "data": data, "model": self.name, "usage": usage}

    def _lengths(self, texts: list[str]) -> list[int]:
        """sentence-transformers would cut a long text short without a word."""
        most, lengths = self._most_tokens, []
        for index, text in enumerate(texts):
            if not text or not _is_utf8(text):
                raise ValueError(f"`input.{index}` is {'not valid UTF-8' if text else 'empty'}")
            # Tokenizing takes some 300 bytes for each character.
            is_huge = len(text) > 100 * most
            if is_huge or (length := len(self._tokenizer.encode(self._prompt + text))) > most:
                raise ValueError(f"`input.{index}` is longer than the model's {most} tokens")
            lengths.append(length)
        return lengths

    def _vectors(self, texts: list[str], fields: EmbeddingFields) -> list[Any]:
        vectors = _shortened(self._encode(texts).float(), fields.dimensions)
        if fields.encoding_format == "float":
            return vectors.tolist()
        return [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in vectors.numpy()]


def _shortened(vectors: Tensor, size: int | None) -> Tensor:
    """The first `size` numbers of each, scaled to the whole one's length."""
    if size is None or size == vectors.size(1):
        return vectors
    if size > vectors.size(1):
        raise ValueError(f"`dimensions` is {size}; the model has {vectors.size(1)}")
    return torch.nn.functional.normalize(vectors[:, :size]) * vectors.norm(dim=1, keepdim=True)


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
