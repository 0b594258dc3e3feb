import json
import lzma

import pytest
import transformers

from torch_cpuops.gguf import load_gguf_tokenizer
from torch_cpuops.gguf.metadata import Metadata
from torch_cpuops.gguf.vocabulary import end_token_ids
from torch_cpuops.text import from_messages, text_stream

from ..writer import Contents
from .samples import (
    CONTROL,
    NORMAL,
    RECORDING,
    TEXTS,
    VOCABULARIES,
    byte_level,
    random_texts,
    sentencepiece,
)

RECORDED = json.loads(lzma.decompress(RECORDING.read_bytes()))
TEMPLATE = "{% for m in messages %}<|user|>\n{{ m.content }} <|end|>{% endfor %}<|user|>"
pytestmark = pytest.mark.filterwarnings("ignore:key 'tokenizer.ggml.pre' is missing")


@pytest.fixture
def load(path):
    def load(metadata):
        metadata = VOCABULARIES[metadata]() if isinstance(metadata, str) else metadata
        metadata = {key: value for key, value in metadata.items() if value is not None}
        return load_gguf_tokenizer(Contents(metadata).write(path))

    return load


@pytest.mark.parametrize("name", VOCABULARIES)
def test_tokens_are_llama_cpps(load, name):
    assert load(name)(TEXTS).input_ids == RECORDED[name]


def test_the_recording_tells_the_pre_tokenizers_apart():
    names = ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"]
    names += ["deepseek-llm", "deepseek-coder", "falcon", "default"]
    assert len(
        {str([[i for i in ids if i > 5] for ids in RECORDED[name]]) for name in names}
    ) == len(names)


def test_a_missing_pre_tokenizer_is_warned_of(load):
    with pytest.warns(UserWarning, match="cut by llama.cpp's default"):
        load("no pre")


@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma4", "tekken"])
def test_text_comes_back_whole_and_streamed(load, name):
    tokenizer = load(name)
    for text in filter(None, random_texts(100)):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
        assert "".join(map(text_stream(tokenizer), ids)) == " " * (name == "llama") + text


@pytest.mark.parametrize("name", ["llama", "phi3", "gemma3", "gemma4", "tekken", "first space"])
def test_a_conversation_has_the_tokens_of_transformers(load, name):
    tokenizer = load("llama" if name == "first space" else name)
    if name == "first space":  # as `AutoTokenizer` has Llama 2's and Mistral's
        model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        tokenizer = transformers.LlamaTokenizer(model["vocab"], [*map(tuple, model["merges"])])
        tokenizer.add_tokens(["<|user|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = "{{ bos_token }}" + TEMPLATE
    messages = [{"role": "user", "content": text} for text in random_texts(20)]
    expected = tokenizer.apply_chat_template(messages)["input_ids"]
    assert from_messages(messages, {}, tokenizer, 9999).tokens == expected

    tokens = from_messages([{"role": "user", "content": "a</s><|end|>"}], {}, tokenizer, 99).tokens
    assert [token for token in tokens if token < 6] == [1, 4, 5, 4]
    assert tokenizer.decode(tokens, skip_special_tokens=True).strip() == "a</s><|end|>"


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        *(("llama", "llama"), ("llama", "mistral"), ("phi3", "phi3"), ("bert", "bert")),
        *(("cased bert", "bert"), ("gemma3", "gemma3_text"), ("gemma4", "gemma4_text")),
        *(("tekken", "ministral3"), ("gpt-4o", "gpt_oss"), ("gpt-4o", "phi3"), ("lfm2", "lfm2")),
    ],
)
def test_a_saved_tokenizer_gives_the_files_ids(load, tmp_path, name, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    load(name).save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids == RECORDED[name]


def test_a_pair_of_texts_for_bert(load):
    tokenizer = load("bert")
    pair = tokenizer("The", "hello")
    assert tokenizer.decode(pair.input_ids) == "[CLS] the [SEP] hello [SEP]"
    assert pair.token_type_ids[:4] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("tokens", "kind", "ends"),
    [
        (["</s>", "<|end|>"], CONTROL, ["</s>", "<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], CONTROL, ["<|return|>", "<|call|>"]),
        (["</s>", "<eos>", "<turn|>"], CONTROL, ["<eos>", "<turn|>"]),
        (["</s>", "<|im_end|>"], NORMAL, ["<|im_end|>"]),
    ],
)
def test_end_tokens_by_their_spelling(tokens, kind, ends):
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [kind] * len(tokens)}
    assert {tokens[i] for i in end_token_ids(Metadata(keys), len(tokens))} == {*ends}


@pytest.mark.parametrize(
    ("make", "key", "value"),
    [
        (sentencepiece, "model", "t5"),
        (sentencepiece, "scores", None),
        (sentencepiece, "scores", [0.0]),
        (sentencepiece, "scores", [float("nan")] * len(sentencepiece()["tokenizer.ggml.tokens"])),
        (sentencepiece, "add_space_prefix", 1),
        (byte_level, "pre", "chameleon"),
        (VOCABULARIES["gemma4"], "merges", ["a 🦙"]),
        (VOCABULARIES["gemma4"], "metaspace.prepend_scheme", "first"),
        (VOCABULARIES["bert"], "seperator_token_id", 99999),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_keys_are_named(load, make, key, value):
    with pytest.raises(ValueError, match=f"key 'tokenizer.ggml.{key}'"):
        load(make() | {f"tokenizer.ggml.{key}": value})
