"""What is refused, and in what words."""

import json
import socket

import openai
import pytest

from torch_cpuops.serving.exchange import MOST_BODY_BYTES
from torch_cpuops.text import template

from .served import NAME, ask, outcome, request, serving, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # the client's word on completions
CHAT, TEXT, RESPONSES = "chat/completions", "completions", "responses"
VALID = {CHAT: {"messages": user("hi")}, TEXT: {"prompt": "hi"}, RESPONSES: {"input": "hi"}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def refusal(reply):
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return reply.status_code, error["message"]


def called_with(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        (CHAT, {"messages": None}, "`messages` is missing"),
        (CHAT, {"messages": []}, "`messages` is an array of 0"),
        (CHAT, {"messages": "hi"}, "`messages` is 'hi': it should be a valid list"),
        (CHAT, {"messages": [{"content": "hi"}]}, "`messages` lacks the key 'role'"),
        (CHAT, {"messages": user(1)}, "`messages` is malformed"),
        (CHAT, {"messages": user("\udcff")}, "not valid UTF-8"),
        (CHAT, {"messages": [{"role": "im_end", "content": "hi"}]}, "the role 'im_end' is none of"),
        (CHAT, called_with("{"), "`arguments` is not JSON"),
        (CHAT, called_with("[" * 65 + "]" * 65), "`arguments` is nested deeper than"),
        (CHAT, called_with("[" * 100_000), "`arguments` is nested deeper than"),
        (CHAT, called_with(json.loads("[" * 400 + "]" * 400)), "the body is nested deeper than"),
        (CHAT, {"tools": [1]}, "`tools.0` is 1"),
        (CHAT, {"tools": [{"function": {}}]}, "`tools` lacks the key 'name'"),
        (CHAT, {"tool_choice": "required"}, "there are no `tools`"),
        (CHAT, {"tools": TOOLS, "tool_choice": "required"}, "does not support `tool_choice`"),
        (CHAT, {"tools": TOOLS, "tool_choice": "any"}, "does not support `tool_choice`"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "names 'g'"),
        (CHAT, {"temperature": -1}, "`temperature` is -1: it should be greater than or equal to 0"),
        (CHAT, {"top_p": float("nan")}, "`top_p` is nan"),
        (CHAT, {"max_tokens": 0}, "`max_tokens` is 0"),
        (CHAT, {"seed": "1"}, "`seed` is '1': it should be a valid integer"),
        (CHAT, {"stop": [""]}, "`stop.0` is ''"),
        (CHAT, {"stop": "\udcff"}, "`stop.0` is"),
        (CHAT, {"stop": ["a"] * 17}, "at most 16 items"),
        (CHAT, {"logit_bias": {"9999": 1}}, "token ids under 267"),
        (CHAT, {"stream_options": "all"}, "`stream_options` is 'all'"),
        (CHAT, {"n": 129}, "`n` is 129"),
        (CHAT, {"n": 65}, "asks for 65 answers; the server has places for 64"),
        (CHAT, {"top_logprobs": 1}, "`top_logprobs` needs `logprobs`"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "`top_logprobs` is 21"),
        (CHAT, {"response_format": {"type": "regex"}}, "does not support `response_format`"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "lacks the key 'schema'"),
        (CHAT, under({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (
            CHAT,
            under({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
            "uni",
        ),
        (CHAT, under({"const": 2**53 + 1}), "for an integer"),
        (CHAT, under({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be enforced"),
        (
            CHAT,
            under({"const": "a" * 300_000}),
            "`response_format` is past the limit of 256",
        ),
        (CHAT, under({"const": "a" * 9000}), "8,192 characters in a string"),
        (CHAT, under({"properties": dict.fromkeys(range(1001), True)}), "1,000 keys in an object"),
        (CHAT, under({"enum": [*range(10_000)]}), "10,000 values"),
        (CHAT, {"web_search_options": {}}, "does not support `web_search_options`"),
        (CHAT, {"generation_config": '{"num_beams": 2}'}, "does not support `generation_config`"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "cannot be a template option"),
        (CHAT, {"chat_template_kwargs": {"wasteful": True}}, "limit of 262,144 characters"),
        (TEXT, {"prompt": ""}, "the prompt is empty"),
        (TEXT, {"prompt": []}, "the prompt is empty"),
        (TEXT, {"prompt": [1, "a"]}, "`prompt` must be"),
        (TEXT, {"prompt": [[1], [267]]}, "token 267 is outside the vocabulary"),
        (TEXT, {"prompt": [-1]}, "token -1 is outside the vocabulary"),
        (TEXT, {"prompt": [1] * 8192}, "context is 8192"),
        (
            TEXT,
            {"prompt": [1] * 8000, "n": 20, "echo": True, "logprobs": 20},
            "`echo` gives at most",
        ),
        (TEXT, {"logprobs": 21}, "`logprobs` is 21"),
        (TEXT, {"suffix": "a"}, "does not support `suffix`"),
        (TEXT, {"best_of": 2}, "does not support `best_of`"),
        (RESPONSES, {"input": []}, "`input` is empty"),
        (RESPONSES, {"text": {"type": "json_object"}}, "does not support `text.type`"),
        (RESPONSES, {"input": [1]}, "`input` is malformed"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "the type 'item_reference'"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "the type 'web_search'"),
        (RESPONSES, {"previous_response_id": "a"}, "does not support `previous_response_id`"),
        (RESPONSES, {"truncation": "auto"}, "does not support `truncation`"),
        *[(route, {"model": "other"}, f"only the model '{NAME}'") for route in VALID],
    ],
)
def test_a_bad_request_is_refused_by_name(server, route, fields, message):
    body = json.dumps(VALID[route] | {"stream": True} | fields)
    status, text = refusal(server.http.post(f"/v1/{route}", content=body))
    assert status == 400 and message in text


def test_a_long_chain_of_references_overflows_no_stack(server):
    def nested(schema, depth):
        return nested({"anyOf": [schema]}, depth - 1) if depth else schema

    links = {str(i): nested({"$ref": f"#/$defs/{i + 1}"}, 4) for i in range(990)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"990": {"type": "array"}}}
    assert (
        outcome(ask(server, user("hi"), max_tokens=1, logit_bias={ord("["): 100}, **under(schema)))[
            0
        ]
        == "["
    )


def test_every_error_has_openais_shape(server):
    post = server.http.post
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000):
        assert refusal(post("/v1/completions", content=body))[0] == 400
    unknown = post("/v1/completions", json={"prompt": "a", "mirostat": 1})
    assert refusal(unknown) == (422, "`mirostat` is not a field of this request")
    assert refusal(server.http.get("/v1/completions"))[0] == 405
    assert [refusal(post(route))[0] for route in ("/load_model", "/docs")] == [404, 404]
    assert "gives no embeddings" in refusal(post("/v1/embeddings", json={"input": "a"}))[1]


def test_it_serves_one_model(server):
    assert list(server.client.models.list()) == [model := server.client.models.retrieve(NAME)]
    assert model.id == NAME
    with pytest.raises(openai.NotFoundError, match="only the model"):
        server.client.models.retrieve("other")


def test_every_route_is_guarded(server):
    posts = [("POST", f"/v1/{name}") for name in (*VALID, "embeddings")]
    for method, route in [*posts, ("GET", "/v1/models"), ("GET", "/health"), ("OPTIONS", "/a")]:
        for headers in ({"host": "other.test"}, {"origin": "http://other.test"}):
            assert refusal(server.http.request(method, route, headers=headers))[0] == 403
        status = server.http.request(method, route, headers={"authorization": ""}).status_code
        assert status == (200 if route == "/health" else 401)


@pytest.mark.parametrize("length", [8192, 1_000_000])
def test_a_prompt_past_the_context(server, length):
    client, text = server.client, "z" * length
    for send in (
        lambda: request(server, user(text), stream=True),
        lambda: client.completions.create(model=NAME, prompt=text),
        lambda: client.responses.create(model=NAME, input=text),
    ):
        with pytest.raises(openai.BadRequestError, match=r"context (is|of) 8192"):
            send()


def test_a_body_past_the_limit(server):
    with pytest.raises(openai.APIStatusError, match="limit of 8 MiB") as error:
        request(server, user("z" * MOST_BODY_BYTES))
    assert error.value.status_code == 413
    of_unknown_length = (b" " * (1 << 20) for _ in range((MOST_BODY_BYTES >> 20) + 1))
    assert refusal(server.http.post("/v1/completions", content=of_unknown_length))[0] == 413


def test_it_fetches_nothing_that_a_request_names(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        for kind in ("image_url", "audio_url", "video_url"):
            with pytest.raises(openai.BadRequestError, match=f"only text, not .*{kind}"):
                request(server, user([{"type": kind, kind: {"url": url}}]))
        with pytest.raises(openai.BadRequestError, match="only text"):
            parts = [{"type": "input_image", "image_url": url}]
            server.client.responses.create(model=NAME, input=user(parts))
        with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
            request(server, user("hi"), **under({"$ref": url}))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_template_that_ran_too_long_serves_the_next_request(write_model, monkeypatch):
    monkeypatch.setattr(template, "MOST_SECONDS", 1)
    with serving(write_model({"tokenizer.chat_template": "a{{ 9 ** (9 ** power) }}"})) as server:
        with pytest.raises(openai.BadRequestError, match="past the limit of 1 seconds"):
            ask(server, user("hi"), extra_body={"chat_template_kwargs": {"power": 9}})
        reply = ask(server, user("hi"), extra_body={"chat_template_kwargs": {"power": 0}})
        assert reply.usage.prompt_tokens == len("a9")


def test_a_file_without_a_template_and_the_end_of_its_context(write_model):
    keys = {"tokenizer.chat_template": None, "qwen35.context_length": 64}
    with serving(write_model(keys)) as server:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            request(server, user("hi"))
        fields = {"prompt": [1] * 60, "max_tokens": 100, "logit_bias": {1: 100}}
        reply = server.client.completions.create(model=NAME, **fields)
        assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 64)


def test_the_caches_memory(write_model):
    with serving(write_model({}), max_bytes=1 << 20) as server:
        longest = server.engine.longest
        assert 50 < longest < 4000
        with pytest.raises(openai.BadRequestError, match=f"memory holds {longest} tokens"):
            ask(server, user("z" * longest), stream=True)
        reply = ask(server, user("z" * (longest - 30)), max_tokens=100)
        assert (outcome(reply)[1], reply.usage.total_tokens) == ("length", longest)
