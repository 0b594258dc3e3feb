"""A server on a thread and a free loopback port, and the `openai` client for it."""

import re
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import openai.lib.streaming.chat

from tests.gguf.vocabulary import TOKENS
from torch_cpuops.gguf import ModelFile
from torch_cpuops.serving import Prompter, TextModel, text_app
from torch_cpuops.serving.server import Server
from torch_cpuops.transformers import PrefixCache, engine_on

KEY, NAME = "secret", "some/folder/model.gguf"
PATIENCE = 120  # seconds; it only turns a hang into a failure
# The random model then writes readable text, and never ends it.
LETTERS = {token: 100 for token, text in enumerate(TOKENS) if re.fullmatch("[a-z]+", text)}


@contextmanager
def listening(app):

    server, listener = Server(app, [], [KEY, "another"]), socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address = listener.getsockname()
    url = f"http://127.0.0.1:{address[1]}"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    headers = {"authorization": f"Bearer {KEY}"}
    http = openai.DefaultHttpxClient(
        base_url=url, trust_env=False, timeout=PATIENCE, headers=headers
    )
    with openai.OpenAI(
        base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=http
    ) as client:
        yield SimpleNamespace(client=client, http=http, address=address)
    server.should_exit = server.force_exit = True
    thread.join()


@contextmanager
def serving(path, places=64, **limits):
    """Its defaults are 12 greedy tokens."""
    file = ModelFile(path)
    tokenizer, model = file.tokenizer(), file.load()
    engine = engine_on(PrefixCache(model, 16 << 20), **limits)
    prompter, ends = (
        Prompter(tokenizer, file.context_length, {}),
        model.generation_config.eos_token_id,
    )
    served = TextModel(NAME, prompter, engine, ends, {}, 12)
    with listening(text_app(served, places)) as server:
        server.engine, server.model, server.tokenizer = engine, model, file.tokenizer()
        yield server
    served.close()


def user(text):
    return [{"role": "user", "content": text}]


def request(server, messages, **fields):
    fields = {"model": NAME, "logit_bias": LETTERS} | fields
    return server.client.chat.completions.create(messages=messages, **fields)


def ask(server, messages, stream=False, **fields):
    """The completion, which the client's own helper gathers from a stream."""
    if not stream:
        return request(server, messages, **fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"include_usage": True}
    for chunk in request(server, messages, stream=True, stream_options=options, **fields):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def outcome(completion):
    (choice,) = completion.choices
    return choice.message.content, choice.finish_reason, completion.usage.completion_tokens


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
