"""What each value of `tokenizer.ggml.pre` means: how text is cut before byte pairs are merged."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...] = ()  # Each one cuts the pieces that the one before it left.
    transformers_class: str | None = None  # It has patterns of its own, and normalizes to NFC.
    prefers_whole_words: bool = False  # A piece that is a token is taken without merging.
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _words_and_digits(most_digits: int) -> str:
    words, marks = r"[^\r\n\p{L}\p{N}]?\p{L}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"
    digits, lines = rf"\p{{N}}{{1,{most_digits}}}", r"\s*[\r\n]+"
    return "|".join([f"(?i:{_CONTRACTIONS})", words, digits, marks, lines, _SPACES])


_LLAMA3 = PreTokenizer((_words_and_digits(3),), prefers_whole_words=True, adds_bos=True)

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "deepseek-r1-qwen": PreTokenizer((_words_and_digits(1),)),
    "qwen2": PreTokenizer(transformers_class="Qwen2Tokenizer"),
    "qwen35": PreTokenizer(transformers_class="Qwen3_5Tokenizer"),
}
