"""Appending to a cache, and attention to it."""

from typing import Any

import torch
from torch import Tensor

from ..builder import Builder
from ..islands import Island, Noise
from ..places import leading_rows, rows_of
from ..probes import NotEquivalent
from ..steps import Attend, Span, Store
from ..tape import Value


def match_store(builder: Builder, value: Value) -> Tensor | None:
    node: Any = value.node
    if node.name == "store":
        raise NotEquivalent("it computes with cached keys or values, outside attention")
    return None


def add_store(builder: Builder, keys: Value, values: Value, layer: Value) -> None:
    if keys.shape[1] != values.shape[1]:
        raise NotEquivalent("its keys and values have different numbers of heads")
    spans = _heads(builder, keys), _heads(builder, values)
    builder.add(Store(*spans, keys.shape[1], builder.constant(layer)))


def match_attention(builder: Builder, value: Value) -> Tensor | None:
    node: Any = value.node
    if node.name != "attend":
        return None
    result, queries, keys, values, mask, layer, settings = node.args
    if not _is_attention(result, queries, keys, values, mask, settings):
        raise NotEquivalent("its attention function does not give the values of softmax attention")
    settings = settings | {"sinks": builder.constant(settings["sinks"], "flat")}
    step = Attend(_heads(builder, queries), queries.shape[1], builder.constant(layer), **settings)
    return builder.result(step, leading_rows(value.shape, *builder.shape))


def _heads(builder: Builder, x: Value) -> Span:
    places = builder.places(x).transpose(1, 2)
    if not torch.equal(rows_of(places), leading_rows(places.shape, *builder.shape)):
        raise NotEquivalent("its heads are not laid out as [batch, heads, tokens, size]")
    return builder.span(places)


def _is_attention(
    result: Value, q: Value, k: Value, v: Value, mask: Value | None, settings: dict[str, Any]
) -> bool:
    noise, sinks, softcap = Noise(), settings["sinks"], settings["softcap"]
    probes = {each: noise(each.shape) for each in (q, k, v, sinks) if each is not None}
    is_seen = torch.ones(*q.shape[:3], k.shape[2], dtype=torch.bool)
    if mask is not None:
        is_seen = (noise(mask.shape) > -0.5).index_fill(-1, torch.tensor(0), True)
        probes[mask] = is_seen if mask.dtype is torch.bool else is_seen.float().log()
    island, unit = Island([result], list(probes)), probes[q] / q.shape[3] ** 0.5
    if island.shore:
        return False
    keys, values = (probes[x].repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    for spread in (1, 30):  # Large scores show a cap, and small ones the sinks.
        probes[q] = unit * (spread / settings["scale"])
        scores = probes[q] @ keys.mT * settings["scale"]
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores.masked_fill(~is_seen, -torch.inf)
        extra = scores.new_tensor(-torch.inf) if sinks is None else probes[sinks].view(-1, 1, 1)
        weights = torch.cat([scores, extra.expand_as(scores[..., :1])], -1).softmax(-1)[..., :-1]
        found, expected = island.run(probes), (weights @ values).transpose(1, 2)
        if found is None or found[0].shape != expected.shape:
            return False
        if not torch.allclose(found[0], expected, rtol=0, atol=2e-5 * spread):
            return False
    return True
