"""Builds the tokenizer that a GGUF file describes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._core.text import quoted
from .extras import import_extra
from .files import FilePath, open_gguf
from .header import read_header
from .hub import resolve
from .metadata import Metadata
from .parts import count_parts
from .pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PREFIX = "tokenizer.ggml."
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")


def load_gguf_tokenizer(path: FilePath) -> PreTrainedTokenizerBase:
    """The file's own tokenizer, with its special tokens and its chat template.

    The template is only stored here. `apply_chat_template` runs it in transformers' sandbox.
    """
    with open_gguf(resolve(path)) as stream:
        metadata = read_header(stream).metadata
        count_parts(metadata)  # Only the first has a tokenizer.
        return build_tokenizer(metadata)


def special_token_id(metadata: Metadata, role: str, vocabulary_size: int) -> int | None:
    key = f"{_PREFIX}{role}_token_id"
    return metadata.integer(key, 0, vocabulary_size - 1) if key in metadata else None


def end_token_ids(metadata: Metadata, vocabulary_size: int) -> list[int]:
    """Every token that ends an answer: a file names one, and most models stop on several."""
    tokens = metadata.array(_PREFIX + "tokens", str, default=[])
    ids = [special_token_id(metadata, role, vocabulary_size) for role in ("eos", "eot", "eom")]
    listed = metadata.array(_PREFIX + "eos_token_ids", int, default=[])  # Ollama's
    ids += [token_id for token_id in listed if 0 <= token_id < vocabulary_size]
    ids += [tokens.index(token) for token in _END_TOKENS if token in tokens]
    return [token_id for token_id in dict.fromkeys(ids) if token_id is not None]


def build_tokenizer(metadata: Metadata) -> PreTrainedTokenizerBase:
    if metadata.get(_PREFIX + "model") == "llama":
        raise ValueError(
            f"key '{_PREFIX}model' is 'llama', a SentencePiece tokenizer, which is not supported: "
            "use `load_gguf` with the original model's `AutoTokenizer`"
        )
    metadata.choice(_PREFIX + "model", ("gpt2",))
    pre = PRE_TOKENIZERS[metadata.choice(_PREFIX + "pre", tuple(PRE_TOKENIZERS))]
    tokens = metadata.array(_PREFIX + "tokens", str)
    vocabulary = _vocabulary(tokens)
    kinds = metadata.array(_PREFIX + "token_type", int, default=[_NORMAL] * len(tokens))
    if len(kinds) != len(tokens):
        raise ValueError(
            f"key '{_PREFIX}token_type' has {len(kinds)} entries for {len(tokens)} tokens"
        )

    def special(role: str) -> str | None:
        token_id = special_token_id(metadata, role, len(tokens))
        return None if token_id is None else tokens[token_id]

    if (eos_token := special("eos")) is None:
        raise ValueError(f"key '{_PREFIX}eos_token_id' is missing")
    transformers = import_extra("transformers")
    adds_bos = metadata.flag(_PREFIX + "add_bos_token", default=pre.adds_bos)
    if adds_bos and pre.adds_bos and special("bos") is None:
        raise ValueError(f"key '{_PREFIX}bos_token_id' is missing")
    tokenizer = _byte_level_bpe(
        pre,
        vocabulary,
        _merges(metadata, vocabulary),
        unk_token=special("unknown"),
        bos_token=special("bos"),
        eos_token=eos_token,
        pad_token=special("padding") or eos_token,
        add_bos_token=adds_bos,
        add_eos_token=metadata.flag(_PREFIX + "add_eos_token"),
    )
    tokenizer.add_tokens(
        [
            transformers.AddedToken(token, special=kind == _CONTROL, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    tokenizer.chat_template = metadata.text("tokenizer.chat_template", default="") or None
    return tokenizer


def _byte_level_bpe(
    pre: PreTokenizer, vocabulary: dict[str, int], merges: list[tuple[str, str]], **special: Any
) -> Any:
    transformers, tokenizers = import_extra("transformers"), import_extra("tokenizers")
    if pre.transformers_class:
        kind = getattr(transformers, pre.transformers_class)
        return kind(vocab=vocabulary, merges=merges, **special)
    steps = tokenizers.pre_tokenizers
    cuts = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.patterns]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, ignore_merges=pre.prefers_whole_words)
    )
    backend.pre_tokenizer = steps.Sequence(
        [*cuts, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.TokenizersBackend(tokenizer_object=backend, **special)


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if len(vocabulary) != len(tokens):
        repeated = next(token for index, token in enumerate(tokens) if vocabulary[token] != index)
        raise ValueError(f"key '{_PREFIX}tokens' holds {quoted(repeated)} twice")
    if not tokens or "" in vocabulary:
        raise ValueError(f"key '{_PREFIX}tokens' is empty or holds an empty token")
    return vocabulary


def _merges(metadata: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = []
    for merge in metadata.array(_PREFIX + "merges", str):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise ValueError(
                f"key '{_PREFIX}merges' holds {quoted(merge)}, which joins unknown tokens"
            )
        pairs.append((left, right))
    return pairs
