"""`gpt2` vocabularies: byte pairs over UTF-8, within the pieces that a pre-tokenizer cuts."""

from typing import Any

from ..extras import import_extra
from .pairs import Pair, pair_tokenizer
from .pre_tokenizers import PRE_TOKENIZERS, WRITTEN_NAMES, PreTokenizer
from .probes import plain_texts


def byte_level_tokenizer(
    pre: PreTokenizer, vocabulary: dict[str, int], merges: list[Pair], **settings: Any
) -> Any:
    tokenizers = import_extra("tokenizers")
    model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=pre.prefers_whole_words)
    tokenizer = pair_tokenizer(model, tokenizers.decoders.ByteLevel(), **settings)
    tokenizer.backend_tokenizer.pre_tokenizer = _cutter(pre)
    return tokenizer


def pre_tokenizer_name(backend: Any) -> str:
    """The name that cuts text as `backend` does. A pattern has many spellings, so values decide."""
    text = "".join(plain_texts())

    def cuts(cutter: Any) -> list[str]:
        return [piece for piece, _ in cutter.pre_tokenize_str(text)]

    wanted, whole_words = cuts(backend.pre_tokenizer), backend.model.ignore_merges
    names = [name for name in WRITTEN_NAMES if cuts(_cutter(PRE_TOKENIZERS[name])) == wanted]
    if not names:
        raise ValueError(
            f"GGUF cannot hold the pre-tokenizer {backend.pre_tokenizer}: "
            f"it cuts text as none of {', '.join(WRITTEN_NAMES)} does"
        )
    return max(names, key=lambda name: PRE_TOKENIZERS[name].prefers_whole_words == whole_words)


def _cutter(pre: PreTokenizer) -> Any:
    tokenizers = import_extra("tokenizers")
    steps = tokenizers.pre_tokenizers
    cuts = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.patterns]
    return steps.Sequence([*cuts, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
