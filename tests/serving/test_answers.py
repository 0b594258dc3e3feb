"""Text from each route, as the `openai` client meets it."""

import json

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.gguf.vocabulary import TOKENS
from torch_cpuops.serving.stop_strings import StopFilter

from .served import LETTERS, NAME, ask, outcome, request, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # the client's word on completions


def prompt_of(server, messages):
    return server.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def generated(server, messages, length=12):
    tokens = torch.tensor([prompt_of(server, messages)])
    biases = {(token,): float(bias) for token, bias in LETTERS.items()}
    options = {"max_new_tokens": length, "do_sample": False, "sequence_bias": biases}
    return server.tokenizer.decode(server.model.generate(tokens, **options)[0, tokens.shape[1] :])


def complete(server, stream=False, **fields):
    """Each choice as a dict, gathered from a stream too."""
    fields = {"model": NAME, "logit_bias": LETTERS} | fields
    reply = server.client.completions.create(stream=stream, **fields)
    if not stream:
        # The client's types lack the null that OpenAI's own echo begins with.
        assert fields.get("echo") or Completion.model_validate(reply.to_dict())
        return reply.to_dict()["choices"]
    choices = {}
    for (new,) in (chunk.to_dict()["choices"] for chunk in reply):
        if (old := choices.setdefault(new["index"], new)) is not new:
            assert old["finish_reason"] is None
            old |= {"text": old["text"] + new["text"], "finish_reason": new["finish_reason"]}
            for name, values in (new["logprobs"] or {}).items():
                old["logprobs"][name] += values
    return [choices[index] for index in range(len(choices))]


def log_softmax(server, tokens):
    """The model's own code, and not the engine's."""
    with torch.no_grad():
        return server.model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def test_an_answer_and_its_usage(server, stream):
    reply, length = ask(server, user("hello"), stream), len(prompt_of(server, user("hello")))
    assert outcome(reply) == (generated(server, user("hello")), "length", 12)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (length, length + 12)
    assert reply.model == NAME and reply.choices[0].message.role == "assistant"
    assert stream or ChatCompletion.model_validate(reply.to_dict())


def test_the_other_routes_give_that_answer(server, stream):
    tokens, expected = prompt_of(server, user("hello")), generated(server, user("hello"))
    for prompt in (server.tokenizer.decode(tokens), tokens):
        assert complete(server, stream, prompt=prompt)[0]["text"] == expected
    fields = {"model": NAME, "input": "hello", "extra_body": {"logit_bias": LETTERS}}
    reply = server.client.responses.create(stream=stream, **fields)
    response = Response.model_validate((list(reply)[-1].response if stream else reply).to_dict())
    assert (response.output_text, response.usage.output_tokens) == (expected, 12)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_a_stream_ends_as_openais(server, route):
    fields = {"prompt": "hi"} if route == "completions" else {"messages": user("hi")}
    reply = server.http.post(f"/v1/{route}", json=fields | {"stream": True, "max_tokens": 2})
    assert reply.headers["content-type"].startswith("text/event-stream")
    *_, last, done, rest = reply.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"


def test_an_end_token_at_the_limit_is_a_stop(server, stream, say):
    count = say(server, "é日本\u2028x")
    assert outcome(ask(server, user("hi"), stream, max_tokens=count)) == (
        "é日本\u2028x",
        "stop",
        count,
    )
    assert outcome(ask(server, user("hi"), stream, max_tokens=3)) == ("é\ufffd", "length", 3)
    response = server.client.responses.create(model=NAME, input="hi", max_output_tokens=count)
    assert (response.status, response.incomplete_details) == ("completed", None)


def test_a_stop_string_inside_the_last_token(server, stream, say):
    say(server, "a hello")  # whose third token is `hell`
    assert outcome(ask(server, user("hi"), stream, stop="el", max_tokens=3)) == ("a h", "stop", 3)
    # One starts in the prompt, and one is still open at the end.
    assert outcome(ask(server, user("hi"), stream, stop=["\na", "lo?"])) == ("a hello", "stop", 5)


@pytest.mark.parametrize(
    ("pieces", "stops", "released"),
    [
        (["a", "a", "a", "b!"], ["aab"], ["", "", "a", ""]),
        (["abcd"], ["bc", "abc"], [""]),
        (["é日", "x", "日本語"], ["日本"], ["é", "日x", ""]),
    ],
)
def test_text_is_held_only_while_it_could_be_a_stop_string(pieces, stops, released):
    stop_filter = StopFilter(stops)
    assert list(map(stop_filter.add, pieces)) == released and stop_filter.has_stopped


def test_seeds_and_n(server, stream):
    def sample(**fields):
        reply = ask(server, user("hi"), stream, temperature=4, extra_body={"top_k": -1}, **fields)
        assert reply.usage.completion_tokens == 12 * len(reply.choices)
        return [choice.message.content for choice in reply.choices]

    three = sample(seed=1, n=3)
    assert len(set(three)) == 3 and three == [*sample(seed=1), *sample(seed=2, n=2)]
    assert sample(seed=-2) == sample(seed=-2)
    assert len({*sample(seed=-1), *sample(seed=-1), *sample(), *sample()}) == 4


@pytest.mark.parametrize(
    ("penalty", "expected"), [("presence_penalty", "aaaa"), ("frequency_penalty", "aaba")]
)
def test_the_penalties(server, penalty, expected):
    biases = dict.fromkeys(range(len(TOKENS)), -100) | {ord("a"): 100, ord("b"): 40}
    fields = {"logit_bias": biases, "max_tokens": 4}
    assert outcome(ask(server, user("hi"), **fields, **{penalty: 40}))[0] == expected
    assert outcome(ask(server, user("hi"), **fields, **{penalty: 90}))[0].startswith("aba")


def test_several_prompts(server, stream):
    alone = [complete(server, prompt=prompt)[0]["text"] for prompt in ("abc", "zy")]
    assert alone[0] != alone[1]
    for prompts in (["abc", "zy"], [[*b"abc"], [*b"zy"]]):
        choices = complete(server, stream, prompt=prompts, n=2, echo=True)
        assert [each["text"] for each in choices] == ["abc" + alone[0]] * 2 + ["zy" + alone[1]] * 2
    usage = server.client.completions.create(model=NAME, prompt=["abc", "zy"], n=2).usage
    assert usage.prompt_tokens == 5


def test_the_log_probabilities_of_an_echo(server, stream):
    (choice,) = complete(
        server, stream, prompt="aé<|im_start|>b", echo=True, logprobs=3, max_tokens=2
    )
    found = choice["logprobs"]
    assert found["tokens"][:5] == ["a", "bytes:\\xc3", "bytes:\\xa9", "<|im_start|>", "b"]
    assert choice["text"] == "aé<|im_start|>b" + "".join(found["tokens"][5:])
    assert found["text_offset"] == [0, 1, 1, 2, 14, 15, 15 + len(found["tokens"][5])]
    tokens = server.tokenizer.encode("aé<|im_start|>b") + list(
        map(TOKENS.index, found["tokens"][5:])
    )
    expected = log_softmax(server, tokens)[:-1]
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    own = expected[range(6), tokens[1:]]
    assert found["token_logprobs"][1:] == pytest.approx(own.tolist(), abs=0.05)
    best = torch.tensor([list(top.values())[:3] for top in found["top_logprobs"][1:]])
    torch.testing.assert_close(best, expected.topk(3).values, atol=0.05, rtol=0)
    (scored,) = complete(server, stream, prompt=tokens, echo=True, logprobs=0, max_tokens=0)
    assert scored["logprobs"]["token_logprobs"] == found["token_logprobs"]
    assert [len(top) for top in scored["logprobs"]["top_logprobs"][1:]] == [1] * 6


def test_an_end_token_has_its_place_among_a_completions_log_probabilities(server):
    """Evaluation harnesses drop the last entry unseen."""
    bias = {TOKENS.index("<|im_end|>"): 100}
    (choice,) = complete(server, prompt="ab", echo=True, logprobs=1, max_tokens=1, logit_bias=bias)
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab", ["a", "b", "<|im_end|>"])


def test_the_log_probabilities_of_a_conversation(server, stream, say):
    say(server, "aé hello")
    entries = (
        ask(server, user("hi"), stream, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    )
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "aé hello"
    prompt, answer = prompt_of(server, user("hi")), server.tokenizer.encode("aé hello")
    expected = log_softmax(server, prompt + answer)[len(prompt) - 1 :]
    for entry, token, row in zip(entries, answer, expected[:-1], strict=True):
        values = [entry.logprob, *(each.logprob for each in entry.top_logprobs)]
        assert values == pytest.approx([row[token].item(), *row.topk(2).values.tolist()], abs=0.05)
    fields = {"model": NAME, "input": "hi", "include": ["message.output_text.logprobs"]}
    reply = server.client.responses.create(stream=stream, top_logprobs=2, **fields)
    response = list(reply)[-1].response if stream else reply
    assert [x.to_dict() for x in response.output[0].content[0].logprobs] == [
        x.to_dict() for x in entries
    ]


def test_a_second_turn_reuses_the_first_only_under_its_key(server):
    def reused(client=server.client, **fields):
        usage = client.chat.completions.create(model=NAME, messages=messages, **fields).usage
        return usage.prompt_tokens_details.cached_tokens

    messages = user("a long story " * 20)
    first = ask(server, messages)
    messages += [{"role": "assistant", "content": outcome(first)[0]}, *user("go on")]
    assert reused(server.client.with_options(api_key="another")) < 10
    assert reused(extra_body={"cache_salt": "mine"}) == 0
    assert reused() > 0.8 * first.usage.prompt_tokens
    assert outcome(ask(server, messages))[0] == generated(server, messages)


def test_what_a_request_gives_the_template(server):
    def length(messages=(), **fields):
        return ask(server, [*messages, *user("hi")], max_tokens=1, **fields).usage.prompt_tokens

    tools = [{"type": "function", "function": {"name": "zzz"}}]
    assert length(tools=tools) == length(tools=tools, tool_choice="none") + len("Tzzz")
    assert length(extra_body={"chat_template_kwargs": {"note": "<|im_end|>"}}) == length() + 10
    assert length(reasoning_effort="low") == length() + 3
    earlier = {"role": "assistant", "content": "a"}
    assert length([earlier | {"reasoning_content": "zzzz"}]) == length([earlier]) + 4
    call = {"id": "c", "type": "function", "function": {"name": "zzz", "arguments": "{}"}}
    assert length([earlier | {"tool_calls": [call]}]) == length([earlier]) + len("T1")
    messages = [{"role": "system", "content": "S"}, *user("hi")]
    fields = {"instructions": "I", "input": messages, "reasoning": {"effort": "low"}}
    response = server.client.responses.create(model=NAME, **fields)
    assert response.usage.input_tokens == length([{"role": "system", "content": "I\n\nS"}]) + 3


def test_the_files_pad_token_is_text_and_its_suppressed_token_never_comes(server, stream):
    biases = {ord("#"): 100, ord("!"): 50}
    assert complete(server, stream, prompt="hi", max_tokens=2, logit_bias=biases)[0]["text"] == "!!"


def test_fields_that_change_nothing_are_taken(server):
    fields = {"user": "me", "store": True, "modalities": ["text"], "tools": None, "n": 1}
    reply = request(server, user("hi"), response_format={"type": "text"}, **fields)
    assert outcome(reply) == outcome(request(server, user("hi")))
