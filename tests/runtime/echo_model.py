"""A model with attention, a window and a state, whose logits spell out all that it saw."""

import random
from types import SimpleNamespace

import torch

from torch_cpuops.runtime import Engine, Prefixes, Request, Rooms, Sampling

WINDOW, VOCABULARY, POISON = 24, 100, 99


class Model:
    repeatable_length, signature, constants, embeddings = 1 << 20, None, (), ()
    position_tables = ()

    def __init__(self):
        self.steps = []  # each one's chunks' lengths

    def step(self, chunks):
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        return torch.cat([self.logits(x.tokens, x.cache.layers, x.kept) for x in chunks])

    def logits(self, tokens, layers, kept):
        new, (full, window, other) = torch.tensor(tokens).float().view(1, 1, -1, 1), layers
        everything = full.append(new, -new)[0].flatten()
        if POISON in tokens:
            raise RuntimeError("poison")
        near, rows = window.append(new, -new)[0].flatten(), [torch.empty(0, VOCABULARY)]
        if other.sums is not None:
            other.sums.add_(sum(tokens))
        for later in reversed(range(kept)):
            seen = [everything[: len(everything) - later], near[: len(near) - later][-WINDOW:]]
            if other.sums is not None:
                seen.append(other.sums - sum(tokens[len(tokens) - later :]))
            rows.append(digest(*seen)[None])
        return torch.cat(rows)


def digest(*parts):
    generator = torch.Generator().manual_seed(hash(tuple(torch.cat(parts).tolist())) % 2**63)
    return torch.cat([torch.rand(POISON, generator=generator), torch.tensor([-9.0])])


def expected_logits(tokens, has_state):
    x = torch.tensor(tokens).float()
    return digest(x, x[-WINDOW:], *[x.sum()[None]] * has_state)


def greedy(prompt, count, has_state):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(expected_logits(tokens, has_state).argmax()))
    return tokens[len(prompt) :]


class Store(Prefixes):
    def __init__(self, has_state, max_bytes):
        super().__init__(max_bytes, None)
        self.has_state = has_state

    def _new_cache(self, plan, dtype):
        other = SimpleNamespace(sums=torch.zeros(1) if self.has_state else None)
        layers = [Rooms(), Rooms(window=WINDOW), other]
        return SimpleNamespace(layers=layers, get_seq_length=lambda: layers[0].length)


class Guesses:
    """A constraint that allows everything, and drafts the tokens that it was given."""

    def __init__(self, tokens):
        self.tokens = list(tokens)

    def allowed(self):
        return b"\xff" * 1000

    def advance(self, token):
        del self.tokens[:1]

    def is_finished(self):
        return False

    def forced(self):
        return self.tokens[:5]


def echo_engine(has_state=False, kept_bytes=1 << 30, rows=1024, **options):
    """With the list of its steps."""
    model = Model()
    engine = Engine(model, Store(has_state, kept_bytes), VOCABULARY, **options)
    engine.tokens_per_step = rows
    engine.pace.prompt_rows = lambda position: rows  # so that no test depends on the clock
    model.steps.clear()
    return engine, model.steps


def ask(engine, prompt, count, **options):
    engine.add(request := Request(prompt, Sampling(), count, top_logprobs=0, **options))
    return request


def finish(engine):
    while engine.running or engine.waiting:
        engine.step()


def assert_right(request, has_state):
    """As far as it got."""
    tokens, found = request.prompt + request.tokens, request.prompt_logprobs + request.logprobs
    assert request.tokens == greedy(request.prompt, len(request.tokens), has_state)
    assert len(request.logprobs) == len(request.tokens)
    for at, logprob in enumerate(found, 1 if request.scores_prompt else len(request.prompt)):
        assert logprob.value == expected_logits(tokens[:at], has_state).log_softmax(0)[tokens[at]]


def text(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)
