"""Windows and states in the prefix cache, on a model whose logits spell out all that it saw."""

import random
from types import SimpleNamespace

import pytest
import torch

from torch_cpuops.runtime import Engine, Prefixes, Rooms, Sampling

WINDOW = 24


class Model:
    repeatable_length, signature, constants, embeddings = 1 << 20, None, (), ()
    position_tables = ()

    def step(self, chunks):
        return torch.stack([self.logits(tokens, cache.layers) for tokens, cache in chunks])

    def logits(self, tokens, layers):
        new, seen = torch.tensor(tokens).float().view(1, 1, -1, 1), []
        for layer in layers:
            if isinstance(layer, Rooms):
                seen.append(layer.append(new, -new)[0].flatten()[-(layer.window or 0) :])
            elif layer.sums is not None:
                seen.append(layer.sums.add_(sum(tokens)))
        return digest(*seen)


def digest(*parts):
    generator = torch.Generator().manual_seed(hash(tuple(torch.cat(parts).tolist())) % 2**63)
    return torch.rand(99, generator=generator)


def expected_logits(tokens, has_state):
    x = torch.tensor(tokens).float()
    return digest(x, x[-WINDOW:], *[x.sum()[None]] * has_state)


class Store(Prefixes):
    def __init__(self, has_state, max_bytes=1 << 30):
        super().__init__(max_bytes, None)
        self.has_state = has_state

    def _new_cache(self, plan, dtype):
        other = SimpleNamespace(sums=torch.zeros(1) if self.has_state else None)
        layers = [Rooms(), Rooms(window=WINDOW), other]
        return SimpleNamespace(layers=layers, get_seq_length=lambda: layers[0].length)


def turn(engine, prompt, count):
    request = engine.add(prompt, Sampling())
    while len(tokens := request.turn.tokens) < len(prompt) + count:
        if engine.step():
            expected = expected_logits(tokens[:-1], engine.prefixes.has_state)
            assert torch.equal(request.logits, expected)
    tokens = list(tokens)
    engine.remove(request)
    return tokens


def text(length, seed=0):
    return random.Random(seed).choices(range(99), k=length)


def test_a_window_is_cropped_while_it_can_be_and_else_goes_on_from_a_snapshot():
    engine, reused = Engine(Model, Store(has_state=False), 99), []
    turn(engine, text(20), 3)
    first = turn(engine, text(11) + text(89, 1), 200)
    reused.append(engine.prefixes.reused)
    for kept in (300, 97, 50):
        turn(engine, first[:kept] + text(5, 2), 1)
        reused.append(engine.prefixes.reused)
    assert reused == [11, 299, 84, 11]


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("max_bytes", [6000, 1 << 30])
def test_random_conversations(has_state, max_bytes):
    engine, choose = Engine(Model, Store(has_state, max_bytes), 99, (), 50), random.Random(0)
    chats, reused = [text(10, seed) for seed in range(3)], 0
    for seed in range(80):
        chat = choose.choice(chats)
        kept = max(len(chat) - choose.choice([0, 0, 2, 7, 17, 40, 150]), 1)
        prompt = chat[:kept] + text(choose.choice([0, 1, 25, 80]), seed)
        chats[choose.randrange(3)] = turn(engine, prompt, choose.choice([1, 3, 30]))
        reused += engine.prefixes.reused
        assert engine.prefixes.nbytes <= max_bytes
    assert reused > 1500
