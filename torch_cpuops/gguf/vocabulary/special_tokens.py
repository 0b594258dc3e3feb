"""Which of a file's tokens are control tokens, and which begin, pad, end or never enter a text."""

import re

from ..metadata import Metadata
from .chat_templates import read_templates

PREFIX = "tokenizer.ggml."
_NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<|end|>", "<end_of_turn>", "<｜end▁of▁sentence｜>"),
)
_MARKER = re.compile(r"[<\[]\W*\w.*[>\]]")


def special_token_id(metadata: Metadata, role: str, vocabulary_size: int) -> int | None:
    key = f"{PREFIX}{role}_token_id"
    return metadata.integer(key, 0, vocabulary_size - 1) if key in metadata else None


def end_token_ids(metadata: Metadata, vocabulary_size: int) -> list[int]:
    """Every token that ends an answer: a file names one, and most models stop on several."""
    tokens = _tokens(metadata)
    ids = [special_token_id(metadata, role, vocabulary_size) for role in _END_ROLES]
    ids += _listed(metadata, "eos_token_ids", vocabulary_size)  # Ollama's
    ids += [tokens.index(token) for token in _END_TOKENS if token in tokens]
    return [token_id for token_id in dict.fromkeys(ids) if token_id is not None]


def suppressed_token_ids(metadata: Metadata, vocabulary_size: int) -> list[int]:
    ids = sorted(set(_listed(metadata, "suppress_tokens", vocabulary_size)))
    if len(ids) == vocabulary_size:
        raise ValueError(f"key '{PREFIX}suppress_tokens' holds every token")
    return ids


def token_kinds(metadata: Metadata) -> list[int]:
    """Converters mistype markers such as `</s>`, and give a role to text such as `!`.

    So a role makes a control token only of what is spelled as a marker.
    """
    tokens = _tokens(metadata)
    listed = metadata.array(PREFIX + "token_type", int, default=[])
    kinds = listed + [_NORMAL] * (len(tokens) - len(listed))
    first, *fillers = (
        special_token_id(metadata, role, len(tokens)) for role in ("bos", "padding", "unknown")
    )
    fillers = [each for each in fillers if each is not None and kinds[each] != USER_DEFINED]
    for token_id in (first, *fillers, *end_token_ids(metadata, len(tokens))):
        if token_id is not None and _MARKER.fullmatch(tokens[token_id]):
            kinds[token_id] = CONTROL
    return kinds


def pad_token_id(metadata: Metadata, vocabulary_size: int) -> int | None:
    """Without a mask, `generate` hides the pad token wherever it stands, unless it ends texts.

    So one that a prompt can hold gives way to an end token.
    """
    pad = special_token_id(metadata, "padding", vocabulary_size)
    if not (tokens := _tokens(metadata)):
        return pad
    kinds, ends = token_kinds(metadata), end_token_ids(metadata, vocabulary_size)
    is_in_prompts = pad is not None and (
        pad == special_token_id(metadata, "bos", vocabulary_size)
        or any(tokens[pad] in template for template in read_templates(metadata).values())
    )
    choices = ends if pad is None or (is_in_prompts and pad not in ends) else [pad, *ends]
    return next((token_id for token_id in choices if kinds[token_id] == CONTROL), None)


def _tokens(metadata: Metadata) -> list[str]:
    return metadata.array(PREFIX + "tokens", str, default=[])


def _listed(metadata: Metadata, name: str, vocabulary_size: int) -> list[int]:
    ids = metadata.array(PREFIX + name, int, default=[])
    return [token_id for token_id in ids if 0 <= token_id < vocabulary_size]
