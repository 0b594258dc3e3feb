"""Builds the tokenizer that a GGUF file describes."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

from ..._core.text import quoted
from ..extras import import_extra
from ..files import FilePath, open_gguf
from ..header import read_header
from ..hub import resolve
from ..metadata import MAX_INT32, Metadata
from ..parts import count_parts
from .byte_level import byte_level_tokenizer
from .chat_templates import chat_template
from .pairs import read_merges
from .pre_tokenizers import PRE_TOKENIZERS
from .sentencepiece import merges_by_score, sentencepiece_tokenizer
from .special_tokens import (
    CONTROL,
    PREFIX,
    USER_DEFINED,
    end_token_ids,
    pad_token_id,
    special_token_id,
    stripping_tokens,
    token_kinds,
)
from .wordpiece import from_gguf_spelling, wordpiece_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For these architectures `AutoTokenizer` builds a class with its own way to cut text.
_WITH_FORCED_CLASS = ("qwen2", "qwen35", "qwen35moe")


def load_gguf_tokenizer(path: FilePath) -> PreTrainedTokenizerBase:
    """The file's own tokenizer, with its special tokens and its chat template.

    The template is only stored here. `apply_chat_template` runs it in transformers' sandbox.
    """
    with open_gguf(resolve(path)) as stream:
        metadata = read_header(stream).metadata
        count_parts(metadata)  # Only the first has a tokenizer.
        return build_tokenizer(metadata)


def build_tokenizer(metadata: Metadata) -> PreTrainedTokenizerBase:
    model = metadata.choice(PREFIX + "model", ("gpt2", "llama", "gemma4", "bert"))
    tokens, kinds = metadata.array(PREFIX + "tokens", str), token_kinds(metadata)
    _check_length(metadata, "token_type", tokens)
    if model == "bert":
        tokens = list(map(from_gguf_spelling, tokens, kinds))
    vocabulary = _vocabulary(tokens)
    pre_name = _pre_tokenizer_name(metadata) if model == "gpt2" else None
    settings = _settings(metadata)

    if model == "bert":
        tokenizer = wordpiece_tokenizer(metadata, vocabulary, **settings)
    elif pre_name:
        merges = read_merges(metadata, vocabulary, kinds)
        tokenizer = byte_level_tokenizer(PRE_TOKENIZERS[pre_name], vocabulary, merges, **settings)
    else:
        tokenizer = _sentencepiece(metadata, vocabulary, kinds, settings)
    added_token = import_extra("transformers").AddedToken
    stripping = stripping_tokens(metadata.text("general.name", default=""), tokens, kinds)
    tokenizer.add_tokens(
        [
            added_token(token, special=kind == CONTROL, normalized=False, rstrip=token in stripping)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (CONTROL, USER_DEFINED)
        ]
    )
    if model != "bert":
        adds_bos = PRE_TOKENIZERS[pre_name].adds_bos if pre_name else True
        _give_roles(tokenizer, metadata, tokens, kinds, adds_bos)
    return tokenizer


def _pre_tokenizer_name(metadata: Metadata) -> str:
    if not metadata.text(key := PREFIX + "pre", default=""):
        warnings.warn(
            f"key '{key}' is missing, so text is cut by llama.cpp's default, which the model may "
            "not have been trained on: prefer a newer conversion",
            stacklevel=4,
        )
        return "default"
    return metadata.choice(key, tuple(PRE_TOKENIZERS))


def _settings(metadata: Metadata) -> dict[str, Any]:
    architecture = metadata.text("general.architecture", default="")
    settings: dict[str, Any] = {}
    if metadata[PREFIX + "model"] != "bert":
        # Unless they are saved as None, a class gives these roles to tokens of its own.
        settings = dict.fromkeys(("unk_token", "bos_token", "eos_token", "pad_token"))
    if architecture in _WITH_FORCED_CLASS:
        # Saved with the tokenizer, this makes that class take tokenizer.json as it is. It runs no
        # code: only the caller's own argument of this name can allow that.
        settings["trust_remote_code"] = True
    if architecture == "bert" and (key := "bert.context_length") in metadata:
        settings["model_max_length"] = metadata.integer(key, 1, MAX_INT32)  # its last position
    if metadata[PREFIX + "model"] in ("gpt2", "gemma4"):
        metadata.choice(PREFIX + "metaspace.prepend_scheme", ("never",), default="never")
    return settings


def _sentencepiece(
    metadata: Metadata, vocabulary: dict[str, int], kinds: list[int], settings: dict[str, Any]
) -> Any:
    tokens, unknown_id = list(vocabulary), special_token_id(metadata, "unknown", len(kinds))
    unknown = None if unknown_id is None else tokens[unknown_id]
    if metadata[PREFIX + "model"] == "gemma4":
        merges = read_merges(metadata, vocabulary, kinds)
        return sentencepiece_tokenizer(vocabulary, merges, unknown, cuts_lines=True, **settings)
    merges = merges_by_score(tokens, kinds, _scores(metadata, tokens))
    adds_space = metadata.flag(PREFIX + "add_space_prefix", default=True)
    return sentencepiece_tokenizer(vocabulary, merges, unknown, adds_space=adds_space, **settings)


def _scores(metadata: Metadata, tokens: list[str]) -> list[Any]:
    key = PREFIX + "scores"
    are_integers = isinstance(found := metadata.get(key), list) and int in map(type, found[:1])
    scores: list[Any] = metadata.array(key, int if are_integers else float)
    _check_length(metadata, "scores", tokens)
    if any(map(math.isnan, scores)):
        raise ValueError(f"key '{key}' holds a NaN")
    return scores


def _give_roles(
    tokenizer: Any, metadata: Metadata, tokens: list[str], kinds: list[int], expects_bos: bool
) -> None:
    """Names the special tokens, and puts the BOS and the EOS in texts and templates."""
    bos, eos, unknown = (
        special_token_id(metadata, role, len(tokens)) for role in ("bos", "eos", "unknown")
    )
    if eos is None:
        raise ValueError(f"key '{PREFIX}eos_token_id' is missing")
    adds_bos = metadata.flag(PREFIX + "add_bos_token", default=expects_bos)
    adds_bos |= metadata[PREFIX + "model"] == "gemma4"  # Its first files deny it, wrongly.
    adds_eos = metadata.flag(PREFIX + "add_eos_token")
    if adds_bos and expects_bos and bos is None:
        raise ValueError(f"key '{PREFIX}bos_token_id' is missing")

    def control(*ids: int | None) -> str | None:
        """transformers cuts texts at any token that has a role, and skips it in decoding."""
        return next((tokens[i] for i in ids if i is not None and kinds[i] == CONTROL), None)

    tokenizer.unk_token, tokenizer.bos_token = control(unknown), control(bos)
    tokenizer.eos_token = control(*end_token_ids(metadata, len(tokens)))
    tokenizer.pad_token = control(pad_token_id(metadata, len(tokens)))
    tokenizer.add_bos_token, tokenizer.add_eos_token = adds_bos, adds_eos
    ordinary = {
        name: tokenizer.decode([token_id])
        for name, token_id in (("bos_token", bos), ("eos_token", eos))
        if token_id is not None and not control(token_id)
    }
    if ordinary:
        framing = _framing(bos if adds_bos else None, eos if adds_eos else None, tokens)
        tokenizer.backend_tokenizer.post_processor = framing
    tokenizer.chat_template = chat_template(metadata, control(bos) if adds_bos else None, ordinary)


def _framing(first: int | None, last: int | None, tokens: list[str]) -> Any:
    """Puts tokens around each text, which transformers does only with those that have a role."""
    ends = {name: i for name, i in (("first", first), ("last", last)) if i is not None}
    one, other = (
        [part for part in ("first", text, "last") if part in (text, *ends)] for text in ("$A", "$B")
    )
    named = [{"id": name, "ids": [i], "tokens": [tokens[i]]} for name, i in ends.items()]
    return import_extra("tokenizers").processors.TemplateProcessing(one, one + other, named)


def _check_length(metadata: Metadata, name: str, tokens: list[str]) -> None:
    if (count := len(metadata.get(PREFIX + name, tokens))) != len(tokens):
        raise ValueError(f"key '{PREFIX}{name}' has {count} entries for {len(tokens)} tokens")


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if len(vocabulary) != len(tokens):
        repeated = next(token for index, token in enumerate(tokens) if vocabulary[token] != index)
        raise ValueError(f"key '{PREFIX}tokens' holds {quoted(repeated)} twice")
    if not tokens or "" in vocabulary:
        raise ValueError(f"key '{PREFIX}tokens' is empty or holds an empty token")
    return vocabulary
