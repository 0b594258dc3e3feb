"""What the vocabularies that merge pairs have in common."""

from typing import Any

from ..._core.text import quoted
from ..extras import import_extra
from ..metadata import Metadata
from .special_tokens import CONTROL, PREFIX

Pair = tuple[str, str]


def pair_tokenizer(model: Any, decoder: Any, **settings: Any) -> Any:
    """The model goes in afterwards: the constructor would copy it, which takes seconds."""
    tokenizers = import_extra("tokenizers")
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer = import_extra("transformers").TokenizersBackend(tokenizer_object=empty, **settings)
    tokenizer.backend_tokenizer.model, tokenizer.backend_tokenizer.decoder = model, decoder
    return tokenizer


def read_merges(metadata: Metadata, vocabulary: dict[str, int], kinds: list[int]) -> list[Pair]:
    """Without those that would turn text into a control token."""
    pairs = []
    for merge in metadata.array(PREFIX + "merges", str):
        left, _, right = merge.partition(" ")
        joined = vocabulary.get(left + right)
        if joined is None or left not in vocabulary or right not in vocabulary:
            raise ValueError(
                f"key '{PREFIX}merges' holds {quoted(merge)}, which joins unknown tokens"
            )
        if kinds[joined] != CONTROL:
            pairs.append((left, right))
    return pairs


def written_merges(pairs: list[Pair]) -> list[str]:
    for left, right in pairs:
        if " " in left + right:
            raise ValueError(f"GGUF cannot hold a merge with a space: {quoted(left + right)}")
    if not pairs:
        raise ValueError("GGUF cannot hold a BPE tokenizer that has no merges")
    return [f"{left} {right}" for left, right in pairs]
