"""Text, reasoning and grammars with other kinds of vocabulary, and with each family's marks."""

import json
from typing import NamedTuple

import numpy as np
import openai
import pytest
from tokenizers import normalizers

from tests.gguf.tiny_models import HIDDEN, Recipe, TinyModel
from tests.gguf.vocabularies.samples import CONTROL, USER_DEFINED, VOCABULARIES
from tests.gguf.writer import RawTensor
from torch_cpuops.text import as_message, reasoning_marks

from .served import serving
from .test_tools import answer, under


class Family(NamedTuple):
    vocabulary: str
    added: dict[str, int]
    opening: str
    closing: str
    skipping: str = ""


FINAL = "<|channel|>final<|message|>"
FAMILIES = {
    "mistral": Family("llama", {"[THINK]": CONTROL, "[/THINK]": CONTROL}, "[THINK]", "[/THINK]"),
    "gemma4": Family(
        "gemma4",
        {"<|channel>": USER_DEFINED, "<channel|>": USER_DEFINED},
        "<|channel>thought\n",
        "<channel|>",
    ),
    "gpt-oss": Family(
        "gpt-4o",
        dict.fromkeys(
            ("<|channel|>", "<|message|>", "<|start|>", "<|return|>", "<|call|>"), CONTROL
        ),
        "<|channel|>analysis<|message|>",
        f"<|end|><|start|>assistant{FINAL}",
        FINAL,
    ),
}
TEXT = "hello  🦙語\nМир <0x41>"


@pytest.fixture(scope="module", params=FAMILIES)
def server(request, tmp_path_factory):
    family, contents = FAMILIES[request.param], TinyModel(Recipe("llama", tied=True)).contents
    keys = VOCABULARIES[family.vocabulary]()
    keys["tokenizer.ggml.tokens"] += family.added
    keys["tokenizer.ggml.token_type"] += family.added.values()
    size = len(keys["tokenizer.ggml.tokens"])
    keys["tokenizer.ggml.scores"] = [-float(index) for index in range(size)]
    keys["tokenizer.chat_template"] = (
        f"{{# {family.opening} #}}<|user|>{{{{ messages[0].content }}}}"
    )
    contents.metadata = {k: v for k, v in contents.metadata.items() if "tokenizer" not in k} | keys
    embedding = np.random.default_rng(0).normal(size=(size, HIDDEN)) / HIDDEN
    contents.tensors["token_embd.weight"] = RawTensor.of_floats(embedding)
    with serving(contents.write(tmp_path_factory.mktemp("serving") / "model.gguf")) as server:
        server.family = family
        if family.vocabulary == "llama":  # so that `say` puts no space before its text
            server.tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "▁")
        yield server


def test_reasoning_and_text(server, stream, say):
    _, _, opening, closing, skipping = server.family
    marks = reasoning_marks(server.tokenizer)
    for reasoning, text in ((TEXT, f"{opening}{TEXT}{closing}{TEXT}"), (None, skipping + TEXT)):
        say(server, text)
        assert answer(server, stream) == (reasoning, TEXT, [], "stop")
        message = as_message(text, marks)
        assert (message.get("reasoning_content"), message["content"]) == (reasoning, TEXT)


def test_a_grammar_lets_a_model_reason_first(server, say):
    _, _, opening, closing, skipping = server.family
    fields = {"response_format": under({"type": "integer"})}
    say(server, f"{opening}{TEXT}{closing}1")
    assert answer(server, **fields) == (TEXT, "1", [], "stop")
    say(server, f"{skipping}1")
    assert answer(server, **fields) == (None, "1", [], "stop")
    say(server, f"{opening}a{closing}a")
    with pytest.raises(openai.BadRequestError, match="forbidden"):
        answer(server, **fields)


def test_a_random_model_keeps_to_a_schema(server):
    properties = {"the 🦙": {"const": TEXT}, "to": {"type": "string", "maxLength": 6}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    opening = "analysis" if server.family.skipping else server.family.opening
    no_reasoning = {server.tokenizer.encode(opening, add_special_tokens=False)[0]: -100}
    for seed in range(3):
        fields = {"temperature": 1, "seed": seed, "logit_bias": no_reasoning}
        _, text, _, reason = answer(
            server, response_format=under(schema | {"type": "object"}), **fields
        )
        assert reason == "stop" and json.loads(text)["the 🦙"] == TEXT
