"""Texts that tell tokenizers apart, and the comparison of a file's tokenizer with its original."""

import functools
import random
import warnings
from typing import Any

from ..._core.text import quoted
from .sentencepiece import SPACE

# Letters beyond ASCII change case only as they do in words: see `_cased_words_and_digits`.
_PIECES = (
    *("the", "Hello", "WORLD", "a", "I", "ing", "tokenization", "x", "café", "naïve", " Éa"),
    *(" привет ", " Мир ", " नमस्ते ", " ไม่ ", " مرحبا ", "日本語", "한국어", "の", "aﬁ", " Ａa"),
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'LL", "'", "’s"),
    *("1", "23", "456", "7890", "²", "٣", "½", "🙂", "❤️", "€", "—", "。", "«", "\x01", "\u200d"),
    *'!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~',
    *("...", "//", "\t", "\r", "\r\n", "\n\n", "  ", "\u00a0", "\u3000", *" " * 16, *"\n" * 4),
)


@functools.cache
def plain_texts() -> tuple[str, ...]:
    """In NFC, and with no white space at their ends."""
    generator = random.Random(0)
    return tuple("".join(["a", *generator.choices(_PIECES, k=10), "a"]) for _ in range(800))


def check_same_tokens(original: Any, written: Any) -> None:
    """Refuses a difference in ordinary text. One at a text's edges is common, and warned of."""
    runs = [f"a{blank * count}a" for blank in " \n\t" for count in range(40)]
    ordinary = [*plain_texts(), *runs]
    models = [each.backend_tokenizer.model for each in (original, written)]
    if len({getattr(model, "ignore_merges", False) for model in models}) > 1:
        # That matters only if merging cannot reach some token.
        ordinary += original.batch_decode([[index] for index in range(original.vocab_size)], True)
    if difference := _first_difference(original, written, ordinary):
        normalizer = original.backend_tokenizer.normalizer
        raise ValueError(
            f"GGUF cannot hold this tokenizer (normalizer: {normalizer}): {difference}"
        )
    size = len(written)
    added = [token.content for i, token in original.added_tokens_decoder.items() if i < size]
    # Gemma adds its runs of spaces too, in a spelling that no text has.
    edges = [f"a{token}a {token} a{token}\na" for token in added if token.strip(SPACE)]
    edges += [" a", "a ", "e\u0301"]
    if difference := _first_difference(original, written, edges):
        warnings.warn(
            "GGUF does not hold all that this tokenizer does to combining accents, or to spaces at "
            f"the start of a text or beside an added token: {difference}",
            stacklevel=4,
        )


def _first_difference(original: Any, written: Any, texts: list[str]) -> str | None:
    both = [each(texts, add_special_tokens=False).input_ids for each in (original, written)]
    for text, expected, found in zip(texts, *both, strict=True):
        if expected != found:
            was, would_be = map(original.convert_ids_to_tokens, (expected, found))
            return f"{quoted(text)} is {was}, and from the file it would be {would_be}"
    return None
