"""The kinds of work. Each yields rows of what was done, our figure, the other and their ratio."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

import torch_cpuops as cpuops

from ..measuring import answers
from ..measuring.llama_peer import batched_loop
from .client import Answer, Server, serving
from .texts import COPY, QUESTIONS, RECORDS, SCHEMA, chat

Rows = Iterator[tuple[str, ...]]
_LENGTH = 64  # of an answer


@dataclass
class Setup:
    path: Path
    rounds: int
    requests: int  # of the crowd
    long_prompt: int
    servers: ExitStack

    @cached_property
    def drafting(self) -> Server:
        return self.servers.enter_context(serving(self.path))

    @cached_property
    def plain(self) -> Server:
        return self.servers.enter_context(serving(self.path, "--no-drafts"))


def _compare(work: str, rounds: int, *contenders: Callable[[], float]) -> tuple[str, ...]:
    """Two rates, in turns."""

    def rested(contender: Callable[[], float]) -> float:
        time.sleep(0.1)  # The other's threads stop spinning.
        return contender()

    turns = [[*map(rested, contenders)] for _ in range(rounds)]
    ours, other = map(statistics.median, zip(*turns, strict=True))
    return work, f"{ours:.1f}", f"{other:.1f}", f"{statistics.median(a / b for a, b in turns):.2f}×"


def _prompts(path: Path) -> tuple[list[list[int]], dict[str, Any]]:
    """With the fields under which no answer ends early."""
    tokenizer = cpuops.load_gguf_tokenizer(path)
    options = {"add_generation_prompt": True, "return_dict": False}
    prompts = [tokenizer.apply_chat_template(chat(text), **options) for text in QUESTIONS]
    return prompts, {"max_tokens": _LENGTH, "logit_bias": {tokenizer.eos_token_id: -100}}


def _rate(tokens: int, run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return tokens / (time.perf_counter() - start)


def eight(setup: Setup) -> Rows:
    (prompts, fields), server = _prompts(setup.path), setup.plain
    with (
        batched_loop(setup.path, prompts, _LENGTH) as peer,
        ThreadPoolExecutor(len(prompts)) as clients,
    ):

        def ours() -> None:
            for answer in clients.map(lambda x: server.ask(prompt=x, **fields), prompts):
                _require(answer.tokens == _LENGTH, "an answer ended early")

        rates = (partial(_rate, len(prompts) * _LENGTH, run) for run in (ours, peer))
        yield _compare("eight clients; llama.cpp's batched loop", setup.rounds, *rates)


def one(setup: Setup) -> Rows:
    (prompt, *_), fields = _prompts(setup.path)
    model, inputs = cpuops.load_gguf(setup.path), torch.tensor([prompt])
    # Without a mask, the template's end tokens would be taken for padding.
    options = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(inputs)}
    model.generate(inputs, max_new_tokens=4, **options)
    ours = partial(setup.plain.ask, prompt=prompt, **fields)
    other = partial(model.generate, inputs, max_new_tokens=_LENGTH, **options)
    rates = (partial(_rate, _LENGTH, run) for run in (ours, other))
    yield _compare("one client; `model.generate`", setup.rounds, *rates)


def pause(setup: Setup) -> Rows:
    (prompt, *_), fields = _prompts(setup.path)
    server, long, calm, sent = setup.plain, answers.tokens(setup.long_prompt), 32, []
    with ThreadPoolExecutor(1) as other:

        def is_over(answer: Answer) -> bool:
            if len(answer.times) == calm and not sent:
                sent.append(other.submit(server.ask, prompt=long, max_tokens=1))
            return bool(sent) and sent[0].done()

        times = server.ask(is_over, prompt=prompt, **fields | {"max_tokens": 4000}).times
        sent[0].result()
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    # A mean, since a client that shares the cores reads its tokens in bursts.
    step, longest = statistics.fmean(gaps[: calm - 1]), max(gaps[calm - 1 :])
    arrival = f"{len(long):,} tokens in {sum(gaps[calm - 1 :]):.0f} s"
    work = f"ms of the longest pause beside {arrival}; of a step"
    yield work, f"{1e3 * longest:.0f}", f"{1e3 * step:.1f}", f"{longest / step:.1f}×"


def drafts(setup: Setup) -> Rows:
    said: dict[str, str] = {}

    def rate(server: Server, texts: Iterator[str]) -> float:
        answer = server.ask(messages=chat(text := next(texts)), max_tokens=2 * _LENGTH)
        _require(said.setdefault(text, answer.text) == answer.text, "drafts changed a text")
        return answer.rate

    for name, texts in {"a copy of the prompt": [COPY], "free text": QUESTIONS}.items():
        rates = (partial(rate, x, itertools.cycle(texts)) for x in (setup.drafting, setup.plain))
        yield _compare(f"{name}, with drafts; without", setup.rounds, *rates)


def json(setup: Setup) -> Rows:
    form = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}

    def rate(server: Server, text: str, **fields: Any) -> float:
        return server.ask(messages=chat(text), max_tokens=_LENGTH, **fields).rate

    for name, server in {"with": setup.drafting, "without": setup.plain}.items():
        ours = partial(rate, server, RECORDS, response_format=form)
        other = partial(rate, server, QUESTIONS[0])
        yield _compare(
            f"JSON under a schema; free text, both {name} drafts", setup.rounds, ours, other
        )


def crowd(setup: Setup) -> Rows:
    """Fifty clients draw from 200 sampled requests, whose answers were first taken alone."""
    asked = [
        {"prompt": answers.tokens(24, seed % 10) + answers.tokens(2, seed), "seed": seed}
        | {"temperature": 1, "max_tokens": 3}
        for seed in range(200)
    ]
    with serving(setup.path, "--prefix-cache=256") as server, ThreadPoolExecutor(50) as clients:
        alone = [server.ask(**fields) for fields in asked]

        def is_right(number: int) -> bool:
            index = random.Random(number).randrange(len(asked))
            fields, expected = asked[index], alone[index]
            if number % 10 == 0:
                found = server.ask(lambda x: x.text, **fields | {"max_tokens": 1000})
                return expected.text.startswith(found.text) or found.text.startswith(expected.text)
            found = server.ask(**fields)
            return (found.text, found.tokens) == (expected.text, expected.tokens)

        wrong, sizes = 0, []
        for results in itertools.zip_longest(*[clients.map(is_right, range(setup.requests))] * 50):
            wrong += results.count(False)
            sizes.append(server.resident_bytes())
    _require(not wrong, f"{wrong} answers were not those that they are alone")
    first, last = max(sizes[: len(sizes) // 4 + 1]), max(sizes[len(sizes) * 3 // 4 :])
    work = f"{setup.requests:,} requests, none lost or mixed: MB in the last quarter; in the first"
    yield work, f"{last / 1e6:,.0f}", f"{first / 1e6:,.0f}", f"{last / first:.2f}×"


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise RuntimeError(fault)


WORK = {each.__name__: each for each in (eight, one, pause, drafts, json, crowd)}
