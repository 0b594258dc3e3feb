"""Reasoning, tool calls and JSON, for each way in which a template writes them."""

import json
from typing import Literal

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from tests.gguf.vocabulary import CHAT_TEMPLATE, MERGES, TOKENS
from torch_cpuops.serving.dialects import dialect_of

from .served import NAME, ask, outcome, serving, user


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    floor: int = Field(ge=-3, le=40)


class Visit(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    note: str
    code: str = Field(pattern="^[0-9]{3}$")
    unit: Literal["km", "1"]
    is_far: bool
    place: Place


VISIT = {"note": "  12\n<b> é", "code": "123", "unit": "1", "is_far": True, "place": {"floor": 2}}
TOOLS = [
    {"type": "function", "function": {"name": "visit", "parameters": Visit.model_json_schema()}},
    {"type": "function", "function": {"name": "rest"}},
]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def hermes(name, arguments, _is_forced=False):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def llama(name, arguments, _is_forced=False):
    return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)


def tagged(name, arguments, is_forced=False):
    def text(key, value):
        is_json = isinstance(value, dict) or (is_forced and key not in ("note", "unit"))
        return json.dumps(value) if is_json else value

    tags = "".join(f"<parameter={k}>\n{text(k, v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def with_marks_as_tokens(kind):
    tokens = [*TOKENS[:260], "<tool_call>", "</tool_call>", *TOKENS[262:-1], "</think>"]
    return {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 260 + [kind, kind, 3, 3, 3, kind, kind],
        "tokenizer.ggml.merges": MERGES[:4],
    }


@pytest.fixture(
    scope="module",
    params=[(hermes, None), (hermes, 3), (tagged, 4), (llama, None)],
    ids=["hermes-spelled", "hermes-control", "tagged", "llama"],
)
def server(request, write_model):
    """The architecture is always the same."""
    call, kind = request.param
    template = (
        f"{{% if tools %}}{{{{ tools | map(attribute='function.name') | join }}}}{{% endif %}}"
        f"{{# <|start_header_id|> {call('f', {'a': 'b'})} #}}"
        "{% for message in messages %}{{ message.tool_calls | length }}{% endfor %}"
        + CHAT_TEMPLATE
        + "{{ {true: '<think>\n', false: '<think></think>'}.get(enable_thinking, '') }}"
    )
    keys = {"tokenizer.chat_template": template} | (with_marks_as_tokens(kind) if kind else {})
    with serving(write_model(keys)) as server:
        server.call = call
        yield server


def answer(server, stream=False, **fields):
    """The reasoning, the content, the calls and the reason for the end."""
    fields = {"max_tokens": 600, "logit_bias": None} | fields
    (choice,) = ask(server, user("hi"), stream, **fields).choices
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    reasoning = getattr(choice.message, "reasoning_content", None)
    return reasoning, choice.message.content or None, calls, choice.finish_reason


def under(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def test_a_mark_alone_is_no_dialect():
    assert dialect_of("<tool_call>{{ name }}<arg_key>{{ key }}</arg_key></tool_call>") is None
    assert dialect_of('[{"name": "{{ name }}", "parameters": {{ arguments }}}]') is None
    escaped = json.dumps(hermes("f", {}))  # as in a string of the template's
    assert dialect_of(f"{{{{ {escaped} }}}}").arguments_key == "arguments"


def test_reasoning_comes_first_or_not_at_all(server, stream, say):
    say(server, "<think>\na\n\nb\n</think>\n\nc <think>d</think>\n")
    assert answer(server, stream) == ("a\n\nb", "c <think>d</think>\n", [], "stop")
    say(server, "a\n</think>\n\nc")
    assert answer(server, stream, extra_body=THINKING) == ("a", "c", [], "stop")
    assert answer(server, stream, extra_body=THINKING, max_tokens=1) == ("a", None, [], "length")
    say(server, " <thin")
    assert answer(server, stream) == (None, " <thin", [], "stop")


def test_a_call_is_parsed_by_its_tools_types(server, stream, say):
    say(server, f"<think>a</think>\n{server.call('visit', VISIT)}")
    assert answer(server, stream, tools=TOOLS) == ("a", None, [("visit", VISIT)], "tool_calls")


def test_text_and_several_calls(server, say):
    if server.call is llama:
        say(server, '{"name": "Ada"} is text')
        assert answer(server, tools=TOOLS) == (None, '{"name": "Ada"} is text', [], "stop")
        return
    say(server, f"So.\n\n{server.call('rest', {})}\n{server.call('visit', VISIT)}\n")
    calls = [("rest", {}), ("visit", VISIT)]
    assert answer(server, True, tools=TOOLS) == (None, "So.", calls, "tool_calls")
    assert answer(server, tools=TOOLS, parallel_tool_calls=False)[2:] == (calls[:1], "tool_calls")
    assert answer(server, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


def test_a_call_that_is_cut_off_or_malformed_is_text(server, stream, say):
    text = server.call("visit", VISIT)
    count = say(server, text)
    _, content, calls, reason = answer(server, stream, tools=TOOLS, max_tokens=count - 4)
    assert text.startswith(content) and "floor" in content and (calls, reason) == ([], "length")
    text = server.call("rest", {}).replace("{}", "{,}").replace("<function=", "<function ")
    say(server, text)
    assert answer(server, stream, tools=TOOLS) == (None, text, [], "stop")


def test_the_clients_own_helper_follows_a_response_with_a_call(server, say):
    say(
        server,
        f"<think>a</think>{'' if server.call is llama else 'So.'}{server.call('visit', VISIT)}",
    )
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    fields = {"model": NAME, "tools": tools, "max_output_tokens": 600}
    with server.client.responses.stream(input="hi", **fields) as events:
        response = events.get_final_response()
    reasoning, *_, call = response.output
    assert (response.status, reasoning.content[0].text) == ("completed", "a")
    assert response.output_text == ("" if server.call is llama else "So.")
    assert (call.name, json.loads(call.arguments)) == ("visit", VISIT)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    items = [*user("hi"), *response.output, result]
    events = list(server.client.responses.create(input=items, stream=True, **fields))
    assert events[-1].response.usage.input_tokens > response.usage.input_tokens
    assert [event.sequence_number for event in events] == list(range(len(events)))
    last_of_each_type = {event.type: event for event in events}
    for event in last_of_each_type.values():
        EVENT.validate_python(event.to_dict())


EVENT = TypeAdapter(ResponseStreamEvent)


def test_a_random_model_makes_the_call_that_is_forced(server, stream):
    schema = Visit.model_json_schema()
    schema["properties"]["note"]["maxLength"] = 5
    tools = [{"type": "function", "function": {"name": "visit", "parameters": schema}}, TOOLS[1]]
    fields = {"tools": tools, "temperature": 1, "seed": int(stream)}
    fields["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    named = {"type": "function", "function": {"name": "visit"}}
    *texts, [(name, arguments)], reason = answer(server, stream, tool_choice=named, **fields)
    assert (texts, name, reason) == ([None, None], "visit", "tool_calls")
    Visit.model_validate(arguments)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    calls = answer(server, stream, tool_choice=allowed, parallel_tool_calls=False, **fields)[2]
    assert calls == [("rest", {})]


def test_what_a_grammar_lets_a_model_say(server, say):
    def allows(text, **fields):
        say(server, text)
        try:
            return answer(server, **fields)
        except openai.BadRequestError as error:
            assert "forbidden" in error.message
            return None

    good, calls = server.call("visit", VISIT, True), [("visit", VISIT)]
    bad = server.call("visit", VISIT | {"unit": "mi"}, True)
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert allows(f"a\n</think>\n\n{good}", extra_body=THINKING, **required)[::2] == ("a", calls)
    assert allows(f"<think>a</think>{good}", **required)[::2] == ("a", calls)
    assert not allows(bad, **required) and not allows(f"So. {good}", **required)
    assert not allows("a", extra_body=THINKING, **required)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert allows("So.", tools=strict)[1] == "So." and allows(good, tools=strict)[2] == calls
    assert not allows(bad, tools=strict) and not allows(f"<think>a</think>{bad}", tools=strict)
    few = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert allows("So.", tools=TOOLS, tool_choice=few)
    assert not allows(good, tools=TOOLS, tool_choice=few)
    either = {"tools": TOOLS, "response_format": under(Place.model_json_schema())}
    assert allows('{"floor": 1}', **either)[1] == '{"floor": 1}'
    assert allows(good, **either)[2] == calls and not allows("So.", **either)
    if server.call is not llama:
        assert allows(f"{good}\n{good}", **required)[2] == calls * 2
        assert allows(f"So.\n{good}", tools=strict)[1:3] == ("So.", calls)


@pytest.mark.parametrize("server", [(hermes, None)], indirect=True, ids=["hermes-spelled"])
def test_arguments_are_json_whatever_they_spell(server, say):
    visit = VISIT | {"note": "}</tool_call>"}
    say(server, hermes("visit", visit))
    assert answer(server, tools=TOOLS, tool_choice="required")[2] == [("visit", visit)]
    say(server, text := hermes("unknown", {}))
    assert answer(server, tools=TOOLS) == (None, text, [], "stop")
    for value in ("NaN", "[" * 70 + "]" * 70):
        say(server, text := hermes("rest", {"hours": 7}).replace("7", value))
        assert answer(server, tools=TOOLS) == (None, text, [], "stop")


@pytest.mark.parametrize("server", [(tagged, 4)], indirect=True, ids=["tagged"])
@pytest.mark.parametrize(
    "parameters", [{"allOf": [Place.model_json_schema()]}, {"required": ["a"]}]
)
def test_a_forced_call_drops_no_argument(server, parameters):
    tools = [{"type": "function", "function": {"name": "go", "parameters": parameters}}]
    with pytest.raises(openai.BadRequestError, match="each argument in `properties`"):
        answer(server, tools=tools, tool_choice="required")


@pytest.mark.parametrize("server", [(hermes, None)], indirect=True, ids=["hermes-spelled"])
def test_a_schema_may_spell_a_control_token_and_have_the_bounds_of_int64(server):
    def value(schema):
        extra = {"chat_template_kwargs": {"enable_thinking": False}}
        return json.loads(answer(server, response_format=under(schema), extra_body=extra)[1])

    assert value({"const": "<|im_end|>"}) == "<|im_end|>"
    assert 7 <= value({"type": "integer", "minimum": 7, "maximum": 2**63 - 1}) <= 2**53


def test_a_random_model_writes_json_under_a_schema(server, stream):
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    fields = {"model": NAME, "temperature": 1, "extra_body": extra | {"seed": 1}}
    chat, responses = server.client.chat.completions, server.client.responses
    asked = {"messages": user("hi"), "response_format": Place, "max_tokens": 50, "n": 4} | fields
    told = {"input": "hi", "text_format": Place, "max_output_tokens": 50} | fields
    if stream:
        with chat.stream(**asked) as one, responses.stream(**told) as other:
            reply, response = one.get_final_completion(), other.get_final_response()
    else:
        reply, response = chat.parse(**asked), responses.parse(**told)
    places = [choice.message.parsed for choice in reply.choices]
    assert len({place.floor for place in places}) > 1 and response.output_parsed == places[0]
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {ord("}"): 100}}
    assert outcome(ask(server, user("hi"), stream, extra_body=extra, **fields)) == ("{}", "stop", 2)
