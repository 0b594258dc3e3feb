"""What each value of `tokenizer.ggml.pre` means: how text is cut before byte pairs are merged."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each one cuts the pieces that the one before it left.
    prefers_whole_words: bool = False  # A piece that is a token is taken without merging.
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_BEFORE_A_WORD, _LINES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (  # those that have a case, but for some small and recent alphabets
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{ab69}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)
_DEEPSEEK_MARKS = "[!-/:-~！-／：-～‘-‟\u3000-。]"


def _words_and_digits(most_digits: int, letters: str = r"\p{L}") -> str:
    words, marks = rf"{_BEFORE_A_WORD}[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    digits = rf"\p{{N}}{{1,{most_digits}}}"
    return "|".join([f"(?i:{_CONTRACTIONS})", words, digits, marks, _LINES, _SPACES])


def _cased_words_and_digits(most_digits: int, ending: str = "") -> str:
    """A capital starts a word. To llama.cpp only ASCII letters have a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = [_BEFORE_A_WORD + each + ending for each in (f"{upper}*{lower}+", f"{upper}+{lower}*")]
    digits, marks = rf"\p{{N}}{{1,{most_digits}}}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return "|".join([*words, digits, marks, _LINES, _SPACES])


# Of the names that cut alike, the first is written.
_NAMES = {
    ("gpt-2", "olmo", "mpt", "phi-2", "granite-docling"): PreTokenizer((_GPT2,)),
    ("smollm", "refact", "starcoder", "command-r"): PreTokenizer((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): PreTokenizer(
        (_words_and_digits(3),), prefers_whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): PreTokenizer((_words_and_digits(3),)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_words_and_digits(1),)),
    ("qwen35",): PreTokenizer((_words_and_digits(1, r"\p{L}\p{M}"),)),
    ("tekken", "pixtral"): PreTokenizer(
        (_cased_words_and_digits(1),), prefers_whole_words=True, adds_bos=True
    ),
    ("gpt-4o", "llama4"): PreTokenizer((_cased_words_and_digits(3, f"(?i:{_CONTRACTIONS})?"),)),
    ("deepseek-llm",): PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            rf"\s?{_DEEPSEEK_MARKS}+",
            r"\s+$",
            _ASIAN,
            r"\p{N}+",
        )
    ),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    ("falcon",): PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: pre for names, pre in _NAMES.items() for name in names}
WRITTEN_NAMES = tuple(names[0] for names in _NAMES)
