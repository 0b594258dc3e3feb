"""The originals are transformers' own classes, or have the patterns that their makers publish."""

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers

from torch_cpuops.gguf import load_gguf_tokenizer
from torch_cpuops.gguf.vocabulary import tokenizer_metadata

from ..writer import Contents
from .samples import BYTES, MARKERS, byte_pairs, random_texts, subword_merges, subwords

PREFIX = "tokenizer.ggml."
TEXTS = [f"a{text}" for text in random_texts(200)]
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = r"[^\r\n\p{L}\p{N}]?"
TEKKEN = (
    rf"{_WORD}{_UPPER}*{_LOWER}+|{_WORD}{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
pytestmark = pytest.mark.filterwarnings("ignore:GGUF does not hold all")


def numbered(*tokens):
    return {token: index for index, token in enumerate(tokens)}


def llama(merges=None, **settings):
    vocabulary = numbered(*MARKERS[:3], *BYTES, *subwords())
    return transformers.LlamaTokenizer(vocabulary, merges or subword_merges(), **settings)


def phi3():
    tokenizer = llama(legacy=True, eos_token=tokenizers.AddedToken("</s>", rstrip=True))
    added = [tokenizers.AddedToken(name, rstrip=name != MARKERS[3]) for name in MARKERS[3:]]
    tokenizer.add_tokens(added, special_tokens=True)
    return tokenizer


def gemma(*markers):
    vocabulary = numbered("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *BYTES, *subwords())
    tokenizer = transformers.GemmaTokenizer(vocabulary, subword_merges(), add_bos_token=True)
    tokenizer.add_tokens(list(markers), special_tokens=True)
    tokenizer.add_tokens(
        [tokenizers.AddedToken(t, normalized=False) for t in ("▁▁", "\n\n", "<b>")]
    )
    return tokenizer


def bert(**settings):
    parts = [part for part in subwords() if part.isalnum() or (len(part) == 1 and part != "▁")]
    markers = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"
    vocabulary = numbered(*markers, *parts, *(f"##{part}" for part in parts))
    return transformers.BertTokenizer(vocabulary, **settings)


def byte_level(kind="GPT2Tokenizer"):
    tokens, merges = byte_pairs()
    return getattr(transformers, kind)(numbered(*tokens, "<|endoftext|>"), merges)


def changed(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


def cut_by(pattern, whole_words=False):
    steps = [
        pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    tokenizer = changed(byte_level(), pre_tokenizer=pre_tokenizers.Sequence(steps))
    tokenizer.backend_tokenizer.model.ignore_merges = whole_words
    return tokenizer


ORIGINALS = {
    "llama": (lambda: llama(add_bos_token=True), "llama"),
    "phi3": (phi3, "llama"),
    "gemma3": (gemma, "llama"),
    "gemma4": (lambda: gemma("<|turn>"), "gemma4"),
    "bert": (bert, "bert"),
    "cased bert": (lambda: bert(do_lower_case=False), "bert"),
    "gpt2": (byte_level, "gpt-2"),
    "qwen2": (lambda: byte_level("Qwen2Tokenizer"), "qwen2"),
    "qwen3.5": (lambda: byte_level("Qwen3_5Tokenizer"), "qwen35"),
    "tekken": (lambda: cut_by(TEKKEN, whole_words=True), "tekken"),
}


def texts_for(name, tokenizer):
    if name == "tekken":  # To llama.cpp only ASCII letters have a case.
        return [text for text in TEXTS if set(text).isdisjoint("éÉñüпМ")]
    if name == "llama":  # llama.cpp puts a space after every added token.
        return TEXTS
    return TEXTS + [
        f"a{token}a{token}\na" for token in tokenizer.get_added_vocab() if "▁" not in token
    ]


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_file_gives_the_originals_tokens(path, name):
    make, kind = ORIGINALS[name]
    original = make()
    metadata = tokenizer_metadata(original, len(original) + 3)
    assert metadata.get(PREFIX + "pre", metadata[PREFIX + "model"]) == kind
    read = load_gguf_tokenizer(Contents({"general.architecture": "llama"} | metadata).write(path))
    texts = texts_for(name, original)
    assert read(texts).input_ids == original(texts).input_ids
    assert len(read) == len(original) + 3
    assert (read.eos_token, read.unk_token) == (original.eos_token, original.unk_token)


@pytest.mark.parametrize("name", ORIGINALS)
def test_llama_cpp_gives_the_originals_tokens(name):
    pytest.importorskip("llama_cpp")
    from .oracle import Oracle

    original = ORIGINALS[name][0]()
    texts = texts_for(name, original)
    metadata = tokenizer_metadata(original, len(original))
    assert [*map(Oracle.of(metadata).encode, texts)] == original(texts).input_ids


def test_templates_and_the_tokens_of_generation():
    tokenizer = llama()
    tokenizer.add_tokens(["<stop>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = {"default": "D", "tool_use": "T"}
    size = len(tokenizer)
    metadata = tokenizer_metadata(tokenizer, size, [size - 1, size - 2], [7])
    expected = {
        "tokenizer.chat_template": "D",
        "tokenizer.chat_template.tool_use": "T",
        "tokenizer.chat_templates": ["tool_use"],
        PREFIX + "eos_token_id": 2,
        PREFIX + "eot_token_id": size - 2,
        PREFIX + "suppress_tokens": [7],
    }
    assert {key: metadata[key] for key in expected} == expected
    with pytest.raises(ValueError, match="so many end tokens"):
        tokenizer_metadata(tokenizer, size, [4, 5, 6])
    with pytest.raises(ValueError, match=f"generation names token {size}"):
        tokenizer_metadata(tokenizer, size, [size])
    with pytest.raises(ValueError, match=f"has {size} tokens and the model only 9"):
        tokenizer_metadata(tokenizer, 9)


@pytest.mark.filterwarnings("error:GGUF does not hold all")
def test_a_small_gemma3_is_written_without_a_warning_and_without_its_image_token():
    size = len(tokenizer := gemma())
    expected = tokenizer_metadata(tokenizer, size)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    assert tokenizer_metadata(tokenizer, size) == expected
    tokenizer.add_tokens(["<mine>"], special_tokens=True)
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        tokenizer_metadata(tokenizer, size)


def test_a_difference_beside_added_tokens_is_warned_of():
    tokenizer = llama()
    with pytest.warns(UserWarning, match="beside an added token: 'a<unk>a"):
        tokenizer_metadata(tokenizer, len(tokenizer))


TWO_FIRST = tokenizers.processors.TemplateProcessing("<s> <s> $A", special_tokens=[("<s>", 1)])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (transformers.ByT5Tokenizer, "a ByT5Tokenizer"),
        (transformers.T5Tokenizer, "a Unigram tokenizer"),
        (lambda: byte_level("CLIPTokenizer"), "`end_of_word_suffix`"),
        (lambda: cut_by(r"\S+"), "the pre-tokenizer Sequence"),
        (lambda: cut_by(TEKKEN), "from the file it would be"),
        (lambda: changed(byte_level(), normalizer=normalizers.Lowercase()), "Lowercase"),
        (lambda: changed(llama(), normalizer=normalizers.NFKC()), "NFKC"),
        (lambda: changed(llama(), post_processor=TWO_FIRST), "at most one token at each end"),
        (lambda: llama(subword_merges()[::2]), "merges are not SentencePiece's"),
        (lambda: bert(tokenize_chinese_chars=False), "handle_chinese_chars=False"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_by_name(make, cause):
    tokenizer = make()
    with pytest.raises(ValueError, match=cause):
        tokenizer_metadata(tokenizer, len(tokenizer))
