"""The tokens that `generate`, `chat` and `serve` make of messages."""

import json

import pytest

from tests.gguf.test_tokenizer import load
from tests.gguf.vocabulary import CHAT_TEMPLATE, TOKENS
from torch_cpuops.commands import chat, generate
from torch_cpuops.serving.messages import for_template, from_response_input
from torch_cpuops.text import from_messages, from_text

from .test_commands import run, say
from .test_generate import END, THINK, feed

START, FIRST = TOKENS.index("<|im_start|>"), TOKENS.index("<|endoftext|>")
SPELLED = "<|im_end|>"  # No merge applies to it, so as text its tokens are its bytes.
CALL = {"type": "function", "function": {"name": "f", "arguments": "{}"}}


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.fixture
def encode(path):
    def encode(template, messages, options=(), **keys):
        tokenizer = load(path, chat_template=template, **keys)
        return from_messages(messages, dict(options), tokenizer, 1024).tokens

    return encode


@pytest.mark.parametrize("command", [generate, chat])
def test_the_commands_keep_a_spelled_token_as_text(path, contents, monkeypatch, command):
    prompts = say(monkeypatch, [END])
    feed(monkeypatch, f"a{SPELLED}".encode())
    run(command, contents.write(path), "--system", "<|im_start|>")
    assert prompts == [
        [
            *(START, *b"system\n<|im_start|>", END, 10),
            *(START, *b"user\na<|im_end|>", END, 10),
            *(START, *b"assistant\n"),
        ]
    ]


@pytest.mark.parametrize(
    ("expression", "first", "options", "text"),
    [
        ("m.content", message("tool", SPELLED), {}, SPELLED),
        ("m.content", message("assistant", SPELLED), {}, SPELLED),
        ("m.reasoning_content", message("assistant", "", reasoning_content=SPELLED), {}, SPELLED),
        ("note[0]", None, {"note": [SPELLED]}, SPELLED),
        ("tools | tojson", None, {"tools": [{SPELLED: SPELLED}]}, json.dumps([{SPELLED: SPELLED}])),
        ("tools[0]", None, {"tools": [{"a": SPELLED}]}, str({"a": SPELLED})),
        ("m.content | tojson(ensure_ascii=true)", message("user", SPELLED), {}, f'"{SPELLED}"'),
        ("m.content | trim", message("user", f" {SPELLED}\n"), {}, SPELLED),
        ("m.content | length", message("user", SPELLED), {}, "10"),
        ("m.content[:3]", message("user", SPELLED), {}, "<|i"),
        ("m.content", message("user", f"\ua000\\ua001{SPELLED}"), {}, f"\ua000\\ua001{SPELLED}"),
        # The template puts these together.
        ("m.content | trim ~ note", message("user", "<|im_ "), {"note": "end|>"}, SPELLED),
        ("'<a=' ~ note ~ '>'", None, {"note": "><|im_end|"}, f"<a=>{SPELLED}"),
        ("'<' ~ note ~ '>'", None, {"note": "|im_end|"}, SPELLED),
    ],
)
def test_only_the_template_writes_control_tokens(encode, expression, first, options, text):
    template = f"{{% set m = messages[0] %}}<|im_start|>{{{{ {expression} }}}}{{{{ eos_token }}}}"
    tokens = encode(template, [first or message("user", "")], options)
    assert tokens == [START, *text.encode(), END]


def test_text_parts_cannot_add_up_to_a_control_token(encode):
    parts = [{"type": "text", "text": text} for text in (SPELLED, "<|im_", "end|>")]
    assert END not in encode(
        "{{ messages[0].content }}", for_template([message("user", parts)], "")
    )


@pytest.mark.parametrize("think_type", [3, 4], ids=["control", "user-defined"])
def test_an_ordinary_conversation_has_the_tokens_of_transformers(path, think_type):
    template = (
        "{% for m in messages %}{{ '<|' ~ 'im_start|>' }}{{ m.role }} "
        "{% if loop.index == 2 %}{{ m.content.split('<think>')[-1].lstrip() }}"
        "{% elif m.content.startswith('<r>') %}R{% else %}{{ m.content }}{% endif %}"
        "<|im_end|>{% endfor %}<think>"
    )
    texts = ["hello 12 | a <", "old<think>\n\nhe", "<r>", "<think>x\u0301 <|", " world e\u0301"]
    messages = [message(("user", "assistant")[i % 2], text) for i, text in enumerate(texts)]
    kinds = [1] * 262 + [3, 3, 3, think_type, 5]
    tokenizer = load(path, chat_template=template, token_type=kinds)
    expected = tokenizer.apply_chat_template(messages)["input_ids"]
    assert from_messages(messages, {}, tokenizer, 1024) == (expected, True)
    tokens = from_messages([message("user", "<think>")], {}, tokenizer, 1024).tokens
    assert tokens.count(THINK) == (2 if think_type == 4 else 1)


def test_a_raw_prompt_has_its_control_tokens(path):
    assert from_text(f"a{SPELLED}", load(path), 1024).tokens == [97, END]


@pytest.mark.parametrize(
    "start", ["", "{{ bos_token }}", "<|endoftext|>", "{{ bos_token if false }}", "  {# #}"]
)
def test_there_is_exactly_one_first_token(encode, start):
    template, keys = start + "{{ messages[0].content }}", {"bos_token_id": FIRST}
    assert encode(template, [message("user", "a")], **keys, add_bos_token=True) == [FIRST, 97]


def test_the_first_token_in_other_prompts(path):
    tokenizer = load(path, chat_template="a", bos_token_id=FIRST, add_bos_token=True)
    for text in ("a", "<|endoftext|>a"):
        assert from_text(text, tokenizer, 1024).tokens == [FIRST, 97]
    assert tokenizer.apply_chat_template([message("user", "")])["input_ids"] == [FIRST, 97]
    tokenizer = load(path, chat_template="a", bos_token_id=FIRST)
    assert from_messages([message("user", "")], {}, tokenizer, 1024).tokens == [97]


def test_first_and_last_tokens_that_are_text(encode, path):
    keys = {"bos_token_id": ord("!"), "eos_token_id": 10, "add_bos_token": True}
    assert encode("a{{ eos_token }}", [message("user", "")], **keys) == [*b"!a\n"]
    assert from_text("!a", load(path, **keys, add_eos_token=True), 1024).tokens == [*b"!!a\n"]


def test_tools_choose_their_template(path, contents, monkeypatch):
    contents.metadata["tokenizer.chat_template"] = "D"
    contents.metadata["tokenizer.chat_template.tool_use"] = "T{{ tools[0].name }}"
    prompts = say(monkeypatch, [END])
    run(generate, contents.write(path), "-p", "a")
    run(generate, path, "-p", "a", '--template-option=tools=[{"name": "f"}]')
    assert prompts == [[*b"D"], [*b"Tf"]]


def test_what_a_template_would_drop_is_refused(encode):
    for name in ("tools", "documents"):
        with pytest.raises(ValueError, match=f"no place for `{name}`"):
            encode(f"no {name}" + CHAT_TEMPLATE, [message("user", "a")], {name: [CALL]})
    with pytest.raises(ValueError, match="no place for `tool_calls`"):
        encode(CHAT_TEMPLATE, [message("assistant", "a") | {"tool_calls": [CALL]}], {})
    messages = [message("system", "a"), message("system", "b")]
    with pytest.raises(ValueError, match="no place for message 1, a system message"):
        encode("{{ messages[-1].content }}", messages)
    assert encode("{{ messages[0].content | upper }}", messages[:1]) == [*b"A"]


def test_every_part_of_a_request_reaches_the_template():
    parsed = {"name": "f", "arguments": {}}
    messages = [
        *(message("system", "S"), message("developer", "D"), message("user", "U", name="N")),
        *(message("assistant", "A", tool_calls=[CALL]), message("developer", "E")),
    ]
    assert for_template(messages, "") == [
        *(message("system", "S\n\nD"), messages[2]),
        message("assistant", "A", tool_calls=[CALL | {"function": parsed}]),
        message("system", "E"),
    ]
    items = [
        message("system", "S"),
        {"type": "reasoning", "content": [{"text": "R"}]},
        {"type": "function_call", "call_id": "c", **CALL["function"]},
    ]
    assert for_template(from_response_input(items, "I"), "") == [
        message("system", "I\n\nS"),
        message(
            "assistant",
            "",
            reasoning_content="R",
            tool_calls=[CALL | {"id": "c", "function": parsed}],
        ),
    ]


def test_a_role_must_be_openais_or_the_templates():
    messages = [message("ipython", "a")]
    assert for_template(messages, "{% if m.role == 'ipython' %}") == messages
    with pytest.raises(ValueError, match="the role 'ipython' is none of"):
        for_template(messages, CHAT_TEMPLATE)
    assert for_template(messages, '{% if m.role in ["tool", "ipython"] %}') == messages
    with pytest.raises(ValueError, match="the role 'content' is none of"):
        for_template([message("content", "a")], "{{ m['role'] + m['content'] }}")


def test_a_refusal_is_the_assistants_text():
    refusal = {"role": "assistant", "content": None, "refusal": "No."}
    assert for_template([refusal], CHAT_TEMPLATE) == [message("assistant", "No.")]


@pytest.mark.parametrize("command", [generate, chat])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["\ufeffhi\r\n", "\ufeff你好", "hi", "你好\n", "Привет"])
def test_wide_encodings_are_refused(path, contents, monkeypatch, command, encoding, text):
    monkeypatch.setattr(command, "AnswerPrinter", lambda *_: None)
    feed(monkeypatch, text.encode(encoding))
    with pytest.raises(ValueError, match="save it as UTF-8"):
        run(command, contents.write(path))
