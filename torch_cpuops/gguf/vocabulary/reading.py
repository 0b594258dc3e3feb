"""Builds the tokenizer that a GGUF file describes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._core.text import quoted
from ..extras import import_extra
from ..files import FilePath, open_gguf
from ..header import read_header
from ..hub import resolve
from ..metadata import Metadata
from ..parts import count_parts
from .chat_templates import chat_template
from .pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from .special_tokens import (
    CONTROL,
    PREFIX,
    USER_DEFINED,
    end_token_ids,
    pad_token_id,
    special_token_id,
    token_kinds,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For these architectures `AutoTokenizer` builds its own class, which has this pre-tokenizer.
_FORCED_PRE_TOKENIZERS = {"qwen2": "qwen2", "qwen35": "qwen35", "qwen35moe": "qwen35"}


def load_gguf_tokenizer(path: FilePath) -> PreTrainedTokenizerBase:
    """The file's own tokenizer, with its special tokens and its chat template.

    The template is only stored here. `apply_chat_template` runs it in transformers' sandbox.
    """
    with open_gguf(resolve(path)) as stream:
        metadata = read_header(stream).metadata
        count_parts(metadata)  # Only the first has a tokenizer.
        return build_tokenizer(metadata)


def build_tokenizer(metadata: Metadata) -> PreTrainedTokenizerBase:
    if metadata.get(PREFIX + "model") == "llama":
        raise ValueError(
            f"key '{PREFIX}model' is 'llama', a SentencePiece tokenizer, which is not supported: "
            "use `load_gguf` with the original model's `AutoTokenizer`"
        )
    metadata.choice(PREFIX + "model", ("gpt2",))
    pre_name = metadata.choice(PREFIX + "pre", tuple(PRE_TOKENIZERS))
    pre, tokens = PRE_TOKENIZERS[pre_name], metadata.array(PREFIX + "tokens", str)
    vocabulary, kinds = _vocabulary(tokens), token_kinds(metadata)
    if (count := len(metadata.get(PREFIX + "token_type", tokens))) != len(tokens):
        raise ValueError(f"key '{PREFIX}token_type' has {count} entries for {len(tokens)} tokens")
    bos, eos, unknown = (
        special_token_id(metadata, role, len(tokens)) for role in ("bos", "eos", "unknown")
    )
    if eos is None:
        raise ValueError(f"key '{PREFIX}eos_token_id' is missing")
    adds_bos = metadata.flag(PREFIX + "add_bos_token", default=pre.adds_bos)
    adds_eos = metadata.flag(PREFIX + "add_eos_token")
    if adds_bos and pre.adds_bos and bos is None:
        raise ValueError(f"key '{PREFIX}bos_token_id' is missing")

    def control(*ids: int | None) -> str | None:
        """transformers cuts texts at any token that has a role, and skips it in decoding."""
        return next((tokens[i] for i in ids if i is not None and kinds[i] == CONTROL), None)

    settings: dict[str, Any] = {
        "unk_token": control(unknown),
        "bos_token": control(bos),
        "eos_token": control(*end_token_ids(metadata, len(tokens))),
        "pad_token": control(pad_token_id(metadata, len(tokens))),
        "add_bos_token": adds_bos,
        "add_eos_token": adds_eos,
    }
    architecture = metadata.text("general.architecture", default="")
    if _FORCED_PRE_TOKENIZERS.get(architecture, pre_name) != pre_name:
        # Saved with the tokenizer, this makes that class take tokenizer.json as it is. It runs no
        # code: only the caller's own argument of this name can allow that.
        settings["trust_remote_code"] = True
    transformers = import_extra("transformers")
    tokenizer = _byte_level_bpe(pre, vocabulary, _merges(metadata, vocabulary), **settings)
    tokenizer.add_tokens(
        [
            transformers.AddedToken(token, special=kind == CONTROL, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (CONTROL, USER_DEFINED)
        ]
    )
    ordinary = {
        name: tokenizer.decode([token_id])
        for name, token_id in (("bos_token", bos), ("eos_token", eos))
        if token_id is not None and not control(token_id)
    }
    if ordinary:
        framing = _framing(bos if adds_bos else None, eos if adds_eos else None, tokens)
        tokenizer.backend_tokenizer.post_processor = framing
    tokenizer.chat_template = chat_template(metadata, control(bos) if adds_bos else None, ordinary)
    return tokenizer


def _framing(first: int | None, last: int | None, tokens: list[str]) -> Any:
    """Puts tokens around each text, which transformers does only with those that have a role."""
    ends = {name: i for name, i in (("first", first), ("last", last)) if i is not None}
    one, other = (
        [part for part in ("first", text, "last") if part in (text, *ends)] for text in ("$A", "$B")
    )
    named = [{"id": name, "ids": [i], "tokens": [tokens[i]]} for name, i in ends.items()]
    return import_extra("tokenizers").processors.TemplateProcessing(one, one + other, named)


def _byte_level_bpe(
    pre: PreTokenizer, vocabulary: dict[str, int], merges: list[tuple[str, str]], **settings: Any
) -> Any:
    transformers, tokenizers = import_extra("transformers"), import_extra("tokenizers")
    if pre.transformers_class:
        kind = getattr(transformers, pre.transformers_class)
        return kind(vocab=vocabulary, merges=merges, **settings)
    steps = tokenizers.pre_tokenizers
    cuts = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.patterns]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, ignore_merges=pre.prefers_whole_words)
    )
    backend.pre_tokenizer = steps.Sequence(
        [*cuts, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.TokenizersBackend(tokenizer_object=backend, **settings)


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if len(vocabulary) != len(tokens):
        repeated = next(token for index, token in enumerate(tokens) if vocabulary[token] != index)
        raise ValueError(f"key '{PREFIX}tokens' holds {quoted(repeated)} twice")
    if not tokens or "" in vocabulary:
        raise ValueError(f"key '{PREFIX}tokens' is empty or holds an empty token")
    return vocabulary


def _merges(metadata: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = []
    for merge in metadata.array(PREFIX + "merges", str):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise ValueError(
                f"key '{PREFIX}merges' holds {quoted(merge)}, which joins unknown tokens"
            )
        pairs.append((left, right))
    return pairs
