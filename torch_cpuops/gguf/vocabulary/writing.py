"""Describes a transformers tokenizer in GGUF's keys, and checks them by reading them back."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..metadata import Metadata
from .byte_level import pre_tokenizer_name
from .chat_templates import template_keys
from .pairs import Pair, written_merges
from .probes import check_same_tokens
from .reading import build_tokenizer
from .sentencepiece import SPACE, scores_by_merge, splits
from .special_tokens import (
    BYTE,
    CONTROL,
    NORMAL,
    PHI3,
    PREFIX,
    UNUSED,
    USER_DEFINED,
    named_end_ids,
    stripping_tokens,
)
from .wordpiece import LOWERCASE, ROLES, STRIP_ACCENTS, to_gguf_spelling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Keys = dict[str, Any]  # without `PREFIX`

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_GEMMA3_IMAGE = "<image_soft_token>"  # The sizes that take no images have no row for it.


def tokenizer_metadata(
    tokenizer: PreTrainedTokenizerBase,
    vocabulary_size: int,
    end_ids: Sequence[int] = (),
    suppressed_ids: Sequence[int] = (),
) -> dict[str, Any]:
    """Every `tokenizer.*` key, and `general.name` where tokens depend on it.

    Args:
        tokenizer: a ValueError names what GGUF cannot hold of it.
        vocabulary_size: the rows of the embedding. Unused tokens fill those that have none.
        end_ids: the tokens that end an answer, beside the tokenizer's own EOS.
        suppressed_ids: those that are never generated.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise ValueError(
            f"GGUF cannot hold a {type(tokenizer).__name__}: it is not built on `tokenizers`"
        )
    if strays := [i for i in (*end_ids, *suppressed_ids) if not 0 <= i < vocabulary_size]:
        raise ValueError(f"generation names token {strays[0]}, but the model has {vocabulary_size}")
    tokens, kinds = _tokens_and_kinds(backend, vocabulary_size)
    keys = _vocabulary_keys(tokenizer, tokens, kinds)
    if keys["model"] == "bert":
        keys |= _wordpiece_roles(tokenizer)
    else:
        keys |= _roles(tokenizer, end_ids, named_end_ids(tokens, keys["token_type"]))
    keys["suppress_tokens"] = list(suppressed_ids) or None

    metadata = {PREFIX + name: value for name, value in keys.items() if value is not None}
    metadata |= template_keys(tokenizer.chat_template)
    stripping = {token.content for token in tokenizer.added_tokens_decoder.values() if token.rstrip}
    if "</s>" in stripping <= stripping_tokens(PHI3, tokens, kinds) and (
        {"<unk>", "<s>", "<|endoftext|>"} <= set(tokens)  # which llama.cpp then looks up
    ):
        metadata["general.name"] = PHI3
    check_same_tokens(tokenizer, build_tokenizer(Metadata(metadata)))
    return metadata


def _tokens_and_kinds(backend: Any, size: int) -> tuple[list[str], list[int]]:
    by_id = {index: token for token, index in backend.get_vocab().items()}
    if by_id.get(size) == _GEMMA3_IMAGE:
        del by_id[size]
    if (needed := max(by_id, default=0) + 1) > size:
        raise ValueError(
            f"the tokenizer has {needed} tokens and the model only {size}: "
            "call `resize_token_embeddings`, or pass the model's own tokenizer"
        )
    kinds = [NORMAL if index in by_id else UNUSED for index in range(size)]
    for index, token in backend.get_added_tokens_decoder().items():
        if index < size:
            kinds[index] = CONTROL if token.special else USER_DEFINED
    return [by_id.get(index, f"[PAD{index}]") for index in range(size)], kinds


def _vocabulary_keys(tokenizer: Any, tokens: list[str], kinds: list[int]) -> Keys:
    backend = tokenizer.backend_tokenizer
    described = json.loads(backend.to_str())
    model = described["model"]
    if model["type"] == "WordPiece":
        return _wordpiece_keys(backend, tokens, kinds)
    if model["type"] != "BPE":
        raise ValueError(
            f"a {model['type']} tokenizer cannot be written as GGUF; expected BPE or WordPiece"
        )
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise ValueError(f"GGUF cannot hold a BPE tokenizer with `{option}`")
    merges = [(left, right) for left, right in model["merges"]]
    if '"type": "ByteLevel"' in json.dumps(described["pre_tokenizer"]):
        return {
            "model": "gpt2",
            "pre": pre_tokenizer_name(backend),
            "tokens": tokens,
            "token_type": kinds,
            "merges": written_merges(merges),
            "clean_spaces": False,
        }
    if not model["byte_fallback"]:
        raise ValueError("GGUF cannot hold a BPE tokenizer without bytes or `byte_fallback`")
    return _sentencepiece_keys(tokenizer, tokens, kinds, merges)


def _sentencepiece_keys(
    tokenizer: Any, tokens: list[str], kinds: list[int], merges: list[Pair]
) -> Keys:
    made = {left + right for left, right in merges}

    def kind_of(token: str, kind: int) -> int:
        if _BYTE_TOKEN.fullmatch(token):
            return BYTE
        # llama.cpp prints an added token as it is spelled, and Gemma adds its runs of spaces.
        return NORMAL if kind == USER_DEFINED and SPACE in token and token in made else kind

    kinds = list(map(kind_of, tokens, kinds))
    keys = {"tokens": tokens, "token_type": kinds}
    adds_space = "".join(tokenizer.tokenize("a")).startswith(SPACE)
    normal = (token for token, kind in zip(tokens, kinds, strict=True) if kind == NORMAL)
    is_gemma4 = "<|turn>" in tokens
    if not is_gemma4 and set(merges).issuperset(splits(normal)):
        scores = scores_by_merge(tokens, merges)
        return keys | {"model": "llama", "scores": scores, "add_space_prefix": adds_space}
    if adds_space:
        raise ValueError(
            "GGUF cannot hold a tokenizer that adds a space before its text and whose merges are "
            "not SentencePiece's, in which any two tokens that spell a third may merge"
        )
    if not is_gemma4 and not _framing(tokenizer)[0]:
        raise ValueError("GGUF cannot hold merges that are not SentencePiece's without a BOS")
    return keys | {"model": "gemma4", "merges": written_merges(merges), "add_space_prefix": False}


def _wordpiece_keys(backend: Any, tokens: list[str], kinds: list[int]) -> Keys:
    normalized = backend.normalizer.normalize_str("Aé") if backend.normalizer else "Aé"
    return {
        "model": "bert",
        "tokens": list(map(to_gguf_spelling, tokens, kinds)),
        "token_type": kinds,
        LOWERCASE: normalized.startswith("a"),
        STRIP_ACCENTS: normalized.endswith("e"),
    }


def _wordpiece_roles(tokenizer: Any) -> Keys:
    first, last = _framing(tokenizer)
    if not (first and last):
        raise ValueError("GGUF cannot hold a WordPiece tokenizer that adds no [CLS] or no [SEP]")
    ids = {role: getattr(tokenizer, f"{name}_token_id") for name, role in ROLES.items()}
    ids |= {ROLES["cls"]: first[0], ROLES["sep"]: last[0]}
    return {f"{role}_token_id": token_id for role, token_id in ids.items()}


def _roles(tokenizer: Any, end_ids: Sequence[int], named_ends: list[int]) -> Keys:
    """A file's BOS and EOS are what it puts around a text, whatever the tokenizer calls those."""
    first, last = _framing(tokenizer)
    ends = [i for i in dict.fromkeys([*last, tokenizer.eos_token_id, *end_ids]) if i is not None]
    if not ends:
        raise ValueError("GGUF needs an end token: set the tokenizer's `eos_token`")
    unnamed = [token_id for token_id in ends[1:] if token_id not in named_ends]
    if len(unnamed) > 2:
        listed = tokenizer.convert_ids_to_tokens(ends)
        raise ValueError(f"GGUF cannot hold so many end tokens: {listed}")
    return {
        "bos_token_id": first[0] if first else tokenizer.bos_token_id,
        "eos_token_id": ends[0],
        **dict(zip(("eot_token_id", "eom_token_id"), unnamed, strict=False)),
        "unknown_token_id": tokenizer.unk_token_id,
        "padding_token_id": tokenizer.pad_token_id,
        "add_bos_token": bool(first),
        "add_eos_token": bool(last),
    }


def _framing(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that go before and after each text: one or none."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, mask = probe["input_ids"], probe["special_tokens_mask"]
    if 0 not in mask:
        raise ValueError("GGUF cannot hold a tokenizer that has no token for 'a'")
    first, last = ids[: mask.index(0)], ids[len(ids) - mask[::-1].index(0) :]
    if len(first) > 1 or len(last) > 1:
        found = tokenizer.convert_ids_to_tokens(ids)
        raise ValueError(f"GGUF adds at most one token at each end of a text, not {found}")
    return first, last
