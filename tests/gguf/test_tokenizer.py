import json

import pytest
from jinja2.exceptions import SecurityError

from torch_cpuops.gguf import load_gguf, load_gguf_tokenizer

from .record_llama_cpp import MORE_TEXTS, PRE_TOKENIZERS, RECORDINGS, TEXTS
from .vocabulary import TOKENS, pair_metadata, tokenizer_metadata
from .writer import Contents

MESSAGES = [{"role": "user", "content": "hello"}]


def load(path, architecture="qwen3", **changes):
    metadata = {"general.architecture": architecture, **tokenizer_metadata(architecture)}
    for name, value in changes.items():
        key = f"tokenizer.{name}" if name == "chat_template" else f"tokenizer.ggml.{name}"
        metadata[key] = value
    metadata = {key: value for key, value in metadata.items() if value is not None}
    return load_gguf_tokenizer(Contents(metadata).write(path))


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_matches_llama_cpp(path, architecture):
    tokenizer = load(path, architecture)
    recorded = json.loads((RECORDINGS / "token_ids.json").read_text())[architecture]
    assert [tokenizer.encode(text) for text in TEXTS] == recorded
    assert [tokenizer.decode(ids) for ids in recorded] == TEXTS
    assert len(tokenizer) == len(TOKENS)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_matches_llama_cpp(path, pre):
    tokenizer = load_gguf_tokenizer(Contents(pair_metadata(pre)).write(path))
    recorded = json.loads((RECORDINGS / "token_ids.json").read_text())[f"pairs, {pre}"]
    assert [tokenizer.encode(text) for text in MORE_TEXTS] == recorded
    for text in MORE_TEXTS:
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


def test_a_file_can_turn_llama_3s_first_token_off(path):
    assert load(path, pre="llama-bpe", bos_token_id=262, add_bos_token=False).encode("a") == [97]
    with pytest.raises(ValueError, match="bos_token_id' is missing"):
        load(path, pre="llama-bpe", add_bos_token=True)


def test_a_model_loads_though_its_tokenizer_is_refused(path, contents):
    contents.metadata["tokenizer.ggml.model"] = "t5"
    with pytest.raises(ValueError, match="'t5', which is not supported"):
        load_gguf_tokenizer(contents.write(path))
    assert load_gguf(path).config.vocab_size == len(TOKENS)


def test_every_end_token_stops_generation(path, contents):
    contents.metadata["tokenizer.ggml.tokens"][-1] = "<|eot_id|>"
    contents.metadata |= {"tokenizer.ggml.eom_token_id": 5, "tokenizer.ggml.eos_token_ids": [6]}
    contents.metadata["tokenizer.ggml.fim_sep_token_id"] = 7
    ends = load_gguf(contents.write(path)).generation_config.eos_token_id
    assert sorted(ends) == [5, 6, 7, 262, 264, 266]


def test_special_tokens(path):
    tokenizer = load(path)
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<|im_end|>", "<|endoftext|>")
    ids = tokenizer.encode("<|im_start|><think>a<|im_end|>")
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>a"


def test_adds_a_first_token_if_the_file_asks(path):
    first = TOKENS.index("<|endoftext|>")
    assert load(path, bos_token_id=first).encode("a") == [97]
    assert load(path, bos_token_id=first, add_bos_token=True).encode("a") == [first, 97]


def test_chat_template(path):
    text = load(path).apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert text == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    assert load(path, chat_template=None).chat_template is None


def test_template_runs_in_the_sandbox(path):
    tokenizer = load(path, chat_template="{{ messages.__class__.__name__ }}")
    with pytest.raises(SecurityError):
        tokenizer.apply_chat_template(MESSAGES, tokenize=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", "rwkv"),
        ("pre", "bloom"),
        ("tokens", None),
        ("tokens", [1, 2]),
        ("tokens", [*TOKENS[:-1], "a"]),
        ("token_type", [1]),
        ("merges", ["q z"]),
        ("merges", ["he"]),
        ("eos_token_id", len(TOKENS)),
        ("eos_token_id", None),
        ("chat_template", 3),
    ],
)
def test_bad_keys_are_named(path, name, value):
    with pytest.raises(ValueError, match=rf"key 'tokenizer\.(ggml\.)?{name}'"):
        load(path, **{name: value})
