"""`serve`, as the `openai` client meets it."""

import copy
import json
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch

import torch_cpuops.commands
from tests.gguf.vocabulary import CHAT_TEMPLATE, TOKENS
from torch_cpuops.commands.cli import main
from torch_cpuops.commands.serving.app import MOST_BODY_BYTES
from torch_cpuops.commands.serving.stop_strings import StopFilter
from torch_cpuops.gguf import load_gguf, load_gguf_tokenizer

from .server import KEY, Server

CONTEXT, LONG = 8192, 8000
# The random model then writes readable text, and never ends it.
LETTERS = {token: 100 for token, text in enumerate(TOKENS) if re.fullmatch("[a-z]+", text)}
TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }}{% endif %}{{ note }}"
    "{% for message in messages %}{{ message.reasoning_content }}{% endfor %}"
    "{% if wasteful %}{{ 'a' * 300000 }}{% endif %}"
    + CHAT_TEMPLATE
    + "{{ '<think>' if enable_thinking }}"
)
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # the client's word on completions
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def file(_rotated_contents, tmp_path_factory):
    contents = copy.deepcopy(_rotated_contents)
    contents.metadata |= {
        "qwen35.context_length": CONTEXT,
        "general.sampling.top_k": 1,
        "tokenizer.ggml.padding_token_id": ord("!"),
        "tokenizer.ggml.suppress_tokens": [ord("#")],
        "tokenizer.chat_template": TEMPLATE,
        "tokenizer.chat_template.tool_use": "T{{ messages[0].tool_calls | length or '' }}"
        + TEMPLATE,
    }
    return contents.write(tmp_path_factory.mktemp("serve") / "model.gguf")


@pytest.fixture(scope="module")
def server(file):
    guard = ["--api-key", KEY, "--api-key", "another", "--allow-host", "mine.test"]
    with Server(file, "-t", 1, "-n", 12, "--prefix-cache", 4, *guard) as server:
        yield server
        server.process.terminate()
        assert "Traceback" not in server.rest_of_log()
        assert server.process.wait() == 128 + signal.SIGTERM


@pytest.fixture(scope="module")
def tokenizer(file):
    return load_gguf_tokenizer(file)


@pytest.fixture(scope="module")
def cold_answer(file, tokenizer):
    model = load_gguf(file)

    def answer(messages, length=12):
        tokens = torch.tensor([prompt_of(tokenizer, messages)])
        biases = {(token,): float(bias) for token, bias in LETTERS.items()}
        whole = model.generate(tokens, max_new_tokens=length, do_sample=False, sequence_bias=biases)
        return tokenizer.decode(whole[0, tokens.shape[1] :])

    return answer


def user(text):
    return [{"role": "user", "content": text}]


def prompt_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def request(server, messages, **fields):
    fields = {"model": server.name, "logit_bias": LETTERS} | fields
    return server.client.chat.completions.create(messages=messages, **fields)


def ask(server, messages, stream=False, **fields):
    """The text, the reason for its end, and the usage."""
    if not stream:
        reply = request(server, messages, **fields)
        return reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage
    options = {"include_usage": True}
    *chunks, last = request(server, messages, stream=True, stream_options=options, **fields)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, chunks[-1].choices[0].finish_reason, last.usage


def test_it_listens_on_loopback_with_the_threads_asked_for(server):
    assert re.search(r"at http://127\.0\.0\.1:\d+/v1 on 1 threads", server.greeting[0])
    assert server.http.get("/health").status_code == 200


@streamed_or_not
def test_an_answer_and_its_usage(server, tokenizer, cold_answer, stream):
    """The file's `top_k` of 1 makes it greedy."""
    text, reason, usage = ask(server, user("hello"), stream)
    assert (text, reason) == (cold_answer(user("hello")), "length")
    length = len(prompt_of(tokenizer, user("hello")))
    assert (usage.prompt_tokens, usage.completion_tokens) == (length, 12)
    assert usage.total_tokens == length + 12


@streamed_or_not
def test_an_end_token_ends_the_answer(server, stream):
    bias = {TOKENS.index("<|im_end|>"): 100}
    text, reason, usage = ask(server, user("hi"), stream, logit_bias=bias)
    assert (text, reason, usage.completion_tokens) == ("", "stop", 1)


@streamed_or_not
def test_a_stop_string_ends_the_answer_and_is_left_out(server, cold_answer, stream):
    whole = cold_answer(user("stop"), 30)
    stop = whole[9:12]
    text, reason, _ = ask(server, user("stop"), stream, stop=["?", stop], max_tokens=30)
    assert (text, reason) == (whole[: whole.index(stop)], "stop")
    # One starts in the prompt, and one is still open at the end.
    stops = ["\n" + whole[0], whole[-2:] + "?"]
    assert ask(server, user("stop"), stream, stop=stops, max_tokens=30)[:2] == (whole, "length")


@pytest.mark.parametrize(
    ("text", "stops", "kept"),
    [
        ("a hello", ["lo"], "a hel"),  # inside the token `hell`
        ("aaab!", ["aab"], "a"),
        ("abcd", ["bc", "abc"], ""),
        ("é日本語", ["本"], "é日"),
        ("ax\u0301", ["\u0301"], "ax"),  # one token holds the `x` and half of the accent
        ("a<think>b", ["ink"], "a<th"),
    ],
)
def test_where_a_stop_string_cuts(tokenizer, text, stops, kept):
    stop_filter, released = StopFilter(tokenizer, stops), []
    tokens = iter(tokenizer.encode(text))
    while not stop_filter.has_stopped:
        released += stop_filter.add(next(tokens))
    assert tokenizer.decode(released + stop_filter.flush()) == kept


def test_a_request_overrides_the_sampling(server):
    def sample(**fields):
        return ask(server, user("hi"), temperature=50, extra_body={"top_k": 0}, **fields)[0]

    seeded, after = sample(seed=1), sample()
    assert seeded == sample(seed=1) != sample(seed=2)
    sample(seed=1)
    assert sample() != after


@pytest.mark.parametrize(
    ("penalty", "expected"), [("presence_penalty", "aaaa"), ("frequency_penalty", "aaba")]
)
def test_the_penalties(server, penalty, expected):
    biases = dict.fromkeys(range(len(TOKENS)), -100) | {ord("a"): 100, ord("b"): 40}
    fields = {"logit_bias": biases, "max_tokens": 4, "temperature": 0}
    assert ask(server, user("hi"), **fields, **{penalty: 40})[0] == expected
    assert ask(server, user("hi"), **fields, **{penalty: 90})[0].startswith("aba")


def test_eight_clients_get_their_own_answers(server, cold_answer):
    questions = [user(letter * 5 * (index + 1)) for index, letter in enumerate("abcdefgh")]
    expected = [cold_answer(question, 24) for question in questions]
    assert len(set(expected)) == 8
    with ThreadPoolExecutor(8) as clients:
        replies = clients.map(lambda i: ask(server, questions[i], i % 2, max_tokens=24), range(8))
    assert [text for text, _, _ in replies] == expected


def test_a_second_turn_reuses_the_first(server, cold_answer):
    messages = user("a long story " * 40)
    text, _, first = ask(server, messages)
    messages += [{"role": "assistant", "content": text}, *user("go on")]
    text, _, second = ask(server, messages)
    assert server.turn(first.prompt_tokens).reused < 10
    assert server.turn(second.prompt_tokens).reused > 0.8 * first.prompt_tokens
    assert text == cold_answer(messages)


def test_a_client_that_leaves_a_stream_ends_its_generation(server, tokenizer):
    messages = user("z" * 101)
    with request(server, messages, stream=True, max_tokens=LONG) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    assert 0 < server.turn(len(prompt_of(tokenizer, messages))).answer < LONG
    assert ask(server, user("hi"))[1] == "length"


def test_a_client_that_stops_waiting_ends_its_generation(server, tokenizer):
    """It queues behind a stream, and leaves when that has ended."""
    messages = user("z" * 103)
    body = json.dumps({"messages": messages, "logit_bias": LETTERS, "max_tokens": LONG})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    head += f"\r\nAuthorization: Bearer {KEY}"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        with request(server, user("z" * 102), stream=True, max_tokens=LONG):
            connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            with pytest.raises(openai.BadRequestError):  # Prompts are read in order too.
                request(server, user("z" * CONTEXT))
        server.turn(len(prompt_of(tokenizer, user("z" * 102))))
    last = ask(server, user("z" * 104))[2].prompt_tokens
    turn = server.turn(f"{len(prompt_of(tokenizer, messages))}|{last}")  # unless it never began
    assert turn.answer < LONG


def test_an_answer_ends_with_the_context(server):
    _, reason, usage = ask(server, user("z" * (CONTEXT - 25)), max_tokens=100)
    assert (reason, usage.total_tokens) == ("length", CONTEXT)


@pytest.mark.parametrize("length", [CONTEXT, 4_000_000])
def test_a_prompt_past_the_context(server, length):
    client, text = server.client, "z" * length
    for send in (
        lambda: request(server, user(text), stream=True),
        lambda: client.completions.create(model=server.name, prompt=text),
        lambda: client.responses.create(model=server.name, input=text),
    ):
        with pytest.raises(openai.BadRequestError, match=f"context (is|of) {CONTEXT}"):
            send()


def test_a_body_past_the_limit(server):
    with pytest.raises(openai.APIStatusError) as refusal:
        request(server, user("z" * MOST_BODY_BYTES))
    assert refusal.value.status_code == 413
    of_unknown_length = (b" " * (1 << 20) for _ in range((MOST_BODY_BYTES >> 20) + 1))
    assert server.http.post("/v1/completions", content=of_unknown_length).status_code == 413


def test_the_other_endpoints_for_text(server, tokenizer, cold_answer):
    prompt = tokenizer.decode(prompt_of(tokenizer, user("hello")))
    reply = server.client.completions.create(model=server.name, prompt=prompt, logit_bias=LETTERS)
    assert reply.choices[0].text == cold_answer(user("hello"))
    response = server.client.responses.create(model=server.name, input="hi", max_output_tokens=3)
    assert response.output_text == ask(server, user("hi"), logit_bias=None, max_tokens=3)[0]


def test_what_a_request_gives_the_template(server):
    def length(messages=(), **fields):
        return ask(server, [*messages, *user("hi")], max_tokens=1, **fields)[2].prompt_tokens

    tools = [{"type": "function", "function": {"name": "zzz"}}]
    assert length(tools=tools) == length(tools=tools, tool_choice="none") + len("Tzzz")
    assert length(extra_body={"chat_template_kwargs": {"note": "<|im_end|>"}}) == length() + 10
    assert length(extra_body={"chat_template_kwargs": {"note": "zz"}}) == length() + 2
    earlier = {"role": "assistant", "content": "a"}
    assert length([earlier | {"reasoning_content": "zzzz"}]) == length([earlier]) + 4
    call = {"id": "c", "type": "function", "function": {"name": "zzz", "arguments": "{}"}}
    assert length([earlier | {"tool_calls": [call]}]) == length([earlier]) + len("T1")


def test_instructions_join_a_system_message(server, tokenizer):
    messages = [{"role": "system", "content": "S"}, *user("hi")]
    response = server.client.responses.create(model=server.name, instructions="I", input=messages)
    messages[0]["content"] = "I\n\nS"
    assert response.usage.input_tokens == len(prompt_of(tokenizer, messages))


@streamed_or_not
def test_the_files_pad_token_is_text_and_its_suppressed_token_never_comes(server, stream):
    fields = {"prompt": "hi", "max_tokens": 2, "logit_bias": {ord("#"): 100, ord("!"): 50}}
    reply = server.client.completions.create(model=server.name, stream=stream, **fields)
    assert "".join(each.choices[0].text for each in (reply if stream else [reply])) == "!!"


def test_every_route_is_guarded(server):
    posts = [("POST", f"/v1/{name}") for name in ("chat/completions", "completions", "responses")]
    for method, route in [*posts, ("GET", "/v1/models"), ("GET", "/health"), ("OPTIONS", "/a")]:
        for headers in ({"host": "other.test"}, {"origin": "http://other.test"}):
            assert server.http.request(method, route, headers=headers).status_code == 403
    assert server.http.get("/v1/models", headers={"host": "mine.test"}).status_code == 200
    assert server.client.with_options(api_key="another").models.list().data
    with pytest.raises(openai.AuthenticationError, match="key is missing or wrong"):
        server.client.with_options(api_key="wrong").models.list()


def test_reasoning_has_its_own_field(server):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    message = request(server, user("hi"), extra_body=thinking).choices[0].message
    assert re.fullmatch("[a-z]{12,}", message.reasoning_content) and not message.content


def test_it_serves_one_model(server, contents, path):
    other = str(contents.write(path))
    assert [model.id for model in server.client.models.list()] == [server.name]
    for route, fields in {
        "chat/completions": {"messages": user("hi")},
        "completions": {"prompt": "hi"},
        "responses": {"input": "hi"},
    }.items():
        reply = server.http.post(f"/v1/{route}", json={"model": other, **fields})
        assert reply.status_code == 400 and server.name in reply.text
    for route in ("/load_model", "/reset", "/v1/systemone", "/v1/audio/transcriptions"):
        assert server.http.post(route, json={"model": other}).status_code == 404


def test_it_fetches_nothing_that_a_request_names(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        for kind in ("image_url", "audio_url", "video_url"):
            with pytest.raises(openai.BadRequestError, match=f"only text, not .*{kind}"):
                request(server, user([{"type": kind, kind: {"url": url}}]))
        with pytest.raises(openai.BadRequestError, match="only text"):
            parts = [{"type": "input_image", "image_url": url}]
            server.client.responses.create(model=server.name, input=user(parts))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "`messages` is missing or empty"),
        ({"messages": "hi"}, "`messages` is malformed"),
        ({"messages": [{"content": "hi"}]}, "`messages` lacks the key 'role'"),
        ({"messages": user("\udcff")}, "not valid UTF-8"),
        ({"messages": [{"role": "im_end", "content": "hi"}]}, "the role 'im_end' is none of"),
        ({"tools": [1]}, "`tools` is malformed"),
        ({"temperature": -1}, "`temperature` is -1; expected a number from 0 to 100"),
        ({"top_p": float("nan")}, "`top_p` is nan"),
        ({"max_tokens": 0}, "`max_tokens` is 0"),
        ({"seed": "1"}, "`seed` is '1'; expected an integer"),
        ({"stop": [""]}, "`stop` takes up to 16 strings"),
        ({"logit_bias": {"9999": 1}}, "token ids under 267"),
        ({"stream_options": "all"}, "`stream_options` must be an object"),
        ({"n": 2}, "does not support `n`"),
        ({"response_format": {"type": "json_object"}}, "does not support `response_format`"),
        ({"generation_config": '{"num_beams": 2}'}, "does not support `generation_config`"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot be a template option"),
        ({"chat_template_kwargs": {"wasteful": True}}, "limit of 262,144 characters"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, fields, message):
    body = json.dumps({"messages": user("hi"), "stream": True} | fields)
    headers = {"content-type": "application/json"}
    reply = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_500_requests(server):
    def resident_after(indices):
        for index in indices:
            text, fields = f"{index} " * (10 + index % 20), {"stop": f"{index}", "max_tokens": 3}
            if index % 5 < 2:
                ask(server, user(text), index % 2, **fields)
            else:
                server.http.post(
                    "/v1/completions", json={"prompt": text, **fields}
                ).raise_for_status()
        pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    full = resident_after(range(50))  # The prefix cache is, by then.
    growth = resident_after(range(50, 550)) - full
    print(f"growth: {growth >> 10} KiB")
    assert growth < 4 << 20  # 8 KiB a request; one token's keys and values take 1 KiB


def test_ctrl_c_ends_it_in_the_middle_of_an_answer(contents, path):
    """The file has no template, which leaves plain completions."""
    del contents.metadata["tokenizer.chat_template"]
    with Server(contents.write(path), "-t", 1) as server:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            request(server, user("hi"))
        with server.client.completions.create(
            model=server.name, prompt="hi", logit_bias=LETTERS, stream=True
        ) as chunks:
            next(chunks)
            os.killpg(server.process.pid, signal.SIGINT)
            assert "Traceback" not in server.rest_of_log()
        assert server.process.wait() == 128 + signal.SIGINT
        with pytest.raises(ProcessLookupError):
            os.killpg(server.process.pid, 0)


def test_a_busy_port_is_one_line(file, capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert main(["serve", str(file), "--port", str(port)]) == 1
    line = rf"torch-cpuops: cannot listen on 127.0.0.1, port {port}: .*in use\n"
    assert re.fullmatch(line, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "65536"], "--port is 65536"),
        (["--host", ""], "--host is empty"),
        (["--host", "a" * 99], "cannot listen on"),
        (["--prefix-cache", "-1"], "--prefix-cache is -1"),
        (["--template-option", "tokenize=true"], "cannot be a template option"),
    ],
)
def test_a_bad_flag(file, capsys, flags, message):
    assert main(["serve", str(file), *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("package", ["fastapi", "openai"])
def test_a_missing_extra_is_named(file, capsys, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "torch_cpuops.commands.serving")
    monkeypatch.delattr(torch_cpuops.commands, "serving")
    assert main(["serve", str(file)]) == 1
    assert re.fullmatch(f".*its `serve` extra .*{package}.*\n", capsys.readouterr().err)
