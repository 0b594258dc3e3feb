"""Seeded random text, and a small vocabulary of each kind to read it with."""

import functools
import random
from pathlib import Path

from transformers.convert_slow_tokenizer import bytes_to_unicode

from torch_cpuops.gguf.vocabulary.pre_tokenizers import PRE_TOKENIZERS

RECORDING = Path(__file__).parents[1] / "recordings/vocabularies.json.xz"
PIECES = [
    *("the", "hello", "Hello", "WORLD", "to", "a", "ll", "he", "'s", "'LL", "x", "1", "23", "4567"),
    *("é", "É", "ñ", "ü", "привет", "Мир", "日本", "語", "の", "🙂", "🦙", "€", "\x01", "\x7f"),
    *(".", "!", "?", "/", "<", ">", "-", "_", "=", "`", "##", "<0x41>", "x\u0301"),
    *(" ", " ", " ", " ", "  ", " " * 19, "\n", "\n\n", "\r\n", "\t"),
]
MARKERS = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|user|>", "<|end|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def random_texts(count, extra=(), longest=12):
    generator = random.Random(0)
    return [
        "".join(generator.choices([*PIECES, *extra], k=generator.randrange(longest)))
        for _ in range(count)
    ]


@functools.cache
def subwords():
    """Parts of the random text, in the order in which they merge. The rarest need their bytes."""
    texts = [text.replace(" ", "▁") for text in random_texts(60)]
    parts = {text[at : at + n] for text in texts for at in range(len(text)) for n in (1, 2, 3, 4)}
    parts |= {*'{}":,0189'}
    kept = sorted(part for part in parts if set(part).isdisjoint("🦙語<\x01\r\t"))
    kept = [part for part in kept if "\n" not in part or not part.strip("\n")]
    random.Random(0).shuffle(kept)
    return sorted(kept, key=len)


def subword_merges():
    known = set(subwords())
    cuts = ((word[:at], word[at:]) for word in subwords() for at in range(1, len(word)))
    return [pair for pair in cuts if known.issuperset(pair)]


def _keys(**keys):
    return {"general.architecture": "llama"} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}


def sentencepiece(added=("<b>",), **keys):
    tokens = [*MARKERS, *added, *BYTES, *subwords()]
    kinds = [UNKNOWN] + [CONTROL] * 5 + [USER_DEFINED] * len(added) + [BYTE] * 256
    kinds += [NORMAL] * len(subwords())
    scores = [-float(index) for index in range(len(tokens))]
    return _keys(
        **{"model": "llama", "tokens": tokens, "token_type": kinds, "scores": scores} | keys
    )


def gemma4():
    merges = [" ".join(pair) for pair in subword_merges()]
    return sentencepiece(
        model="gemma4", merges=merges, bos_token_id=1, eos_token_id=2, add_bos_token=False
    )


def wordpiece(**keys):
    markers = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    parts = [part for part in subwords() if part.isalnum() or part in ".!?#€"]
    tokens = [*markers, *(f"▁{part}" for part in parts), *(p for p in parts if p.isalnum())]
    kinds = [CONTROL] * 5 + [NORMAL] * (len(tokens) - 5)
    roles = ("padding", "unknown", "bos", "seperator", "mask")
    ids = {f"{role}_token_id": index for index, role in enumerate(roles)}
    return _keys(model="bert", tokens=tokens, token_type=kinds, **ids, **keys)


@functools.cache
def byte_pairs():
    """Neighbours merge unless a cut parts them. Merging reaches no token of three bytes."""
    symbol_of = bytes_to_unicode()
    ends = [symbol_of[piece.encode()[-1]] for piece in PIECES]
    pairs = {(end, symbol_of[piece.encode()[0]]) for end in ends for piece in PIECES}
    merges = sorted(pairs | {("4", "5"), ("6", "7")})
    random.Random(0).shuffle(merges)
    return [*symbol_of.values(), *map("".join, merges), "the", "456"], merges


def byte_level(**keys):
    tokens, merges = byte_pairs()
    return _keys(
        model="gpt2",
        tokens=[*MARKERS, *tokens],
        token_type=[CONTROL] * len(MARKERS) + [NORMAL] * len(tokens),
        merges=[" ".join(pair) for pair in merges],
        bos_token_id=1,
        eos_token_id=2,
        **keys,
    )


VOCABULARIES = {
    "llama": sentencepiece,
    "phi3": lambda: sentencepiece() | {"general.name": "Phi 3 (Phi-3-mini)"},
    "gemma3": lambda: sentencepiece(("<b>", "  ", "   "), add_space_prefix=False),
    "gemma4": gemma4,
    "bert": wordpiece,
    "cased bert": functools.partial(wordpiece, **{"normalizer.lowercase": False}),
    "no pre": byte_level,
    **{name: functools.partial(byte_level, pre=name) for name in PRE_TOKENIZERS},
}
TEXTS = random_texts(30, [*MARKERS, "<b>", "[MASK]"], longest=30)
