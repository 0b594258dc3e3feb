"""`bert` vocabularies. GGUF marks the pieces that start a word, where WordPiece marks the rest."""

from typing import Any

from ..extras import import_extra
from ..metadata import Metadata
from .sentencepiece import SPACE
from .special_tokens import CONTROL, NORMAL, PREFIX, USER_DEFINED, special_token_id

_INSIDE = "##"
LOWERCASE, STRIP_ACCENTS = "normalizer.lowercase", "normalizer.strip_accents"
ROLES = {"cls": "bos", "sep": "seperator", "unk": "unknown", "pad": "padding", "mask": "mask"}


def from_gguf_spelling(token: str, kind: int) -> str:
    if kind != CONTROL and token.startswith(SPACE) and token != SPACE:
        return token[1:]
    return token if kind in (CONTROL, USER_DEFINED) else _INSIDE + token


def to_gguf_spelling(token: str, kind: int) -> str:
    if kind != NORMAL:
        return token
    return token[2:] if token.startswith(_INSIDE) and token != _INSIDE else SPACE + token


def wordpiece_tokenizer(metadata: Metadata, vocabulary: dict[str, int], **settings: Any) -> Any:
    tokens, roles = list(vocabulary), {}
    for name, role in ROLES.items():
        token_id = special_token_id(metadata, role, len(tokens))
        if token_id is None and name in ("cls", "sep", "unk"):
            raise ValueError(f"key '{PREFIX}{role}_token_id' is missing")
        roles[f"{name}_token"] = None if token_id is None else tokens[token_id]
    lowercase = metadata.flag(PREFIX + LOWERCASE, default=True)
    return import_extra("transformers").BertTokenizer(
        vocab=vocabulary,
        do_lower_case=lowercase,
        strip_accents=metadata.flag(PREFIX + STRIP_ACCENTS, default=lowercase),
        **roles,
        **settings,
    )
