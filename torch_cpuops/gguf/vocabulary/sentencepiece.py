"""`llama` and `gemma4` vocabularies: pairs of characters, `▁` for a space, and bytes for the rest.

`gemma4` lists its merges. `llama` scores its tokens, and any two that spell a third may merge.
"""

from collections.abc import Iterable
from typing import Any

from ..extras import import_extra
from .pairs import Pair, pair_tokenizer
from .special_tokens import BYTE, CONTROL

SPACE = "▁"


def sentencepiece_tokenizer(
    vocabulary: dict[str, int],
    merges: list[Pair],
    unknown: str | None,
    *,
    adds_space: bool = False,
    cuts_lines: bool = False,
    **settings: Any,
) -> Any:
    """With `adds_space`, the text at the start and after each added token gains a space."""
    tokenizers = import_extra("tokenizers")
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    encoding = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    model = tokenizers.models.BPE(vocabulary, merges, fuse_unk=True, byte_fallback=True)
    model.unk_token = unknown
    tokenizer = pair_tokenizer(model, decoders.Sequence(decoding), **settings)
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(encoding)
    if cuts_lines:
        lines = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n+"), "isolated")
        tokenizer.backend_tokenizer.pre_tokenizer = lines
    return tokenizer


def merges_by_score(tokens: list[str], kinds: list[int], scores: list[float]) -> list[Pair]:
    """Of equal scores llama.cpp merges the leftmost pair, which a list cannot say.

    Runs of spaces tie in real files, and letting the longest grow first comes to the same.
    """

    def rank(index: int) -> tuple[float, bool, int]:
        is_blank = not tokens[index].strip(SPACE)
        return -scores[index], is_blank, -len(tokens[index]) if is_blank else index

    pieces = [index for index, kind in enumerate(kinds) if kind not in (CONTROL, BYTE)]
    return splits([tokens[index] for index in sorted(pieces, key=rank)])


def splits(tokens: Iterable[str]) -> list[Pair]:
    """Every way to cut one of the tokens into two of them, in their order."""
    known = dict.fromkeys(tokens)
    return [
        (token[:at], token[at:])
        for token in known
        for at in range(1, len(token))
        if token[:at] in known and token[at:] in known
    ]


def scores_by_merge(tokens: list[str], merges: list[Pair]) -> list[float]:
    """The earlier a token is first made, the higher."""
    made = dict.fromkeys(left + right for left, right in merges)
    ranks = {token: rank for rank, token in enumerate(made)}
    return [-float(ranks.get(token, len(ranks))) for token in tokens]
