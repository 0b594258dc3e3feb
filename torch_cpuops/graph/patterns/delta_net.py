"""A gated delta net between its projections: convolution, gates, rule and gated norm."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..builder import Builder
from ..islands import Island, Noise, agree, dominators, is_shore, keeps_values, only_moves
from ..places import leading_rows, rows_of
from ..probes import NotEquivalent
from ..steps import DeltaNet, Span
from ..tape import Node, Source, Value
from .norm import SCALES, Form, epsilons


def match_delta_net(builder: Builder, value: Value) -> Tensor | None:
    node: Any = value.node
    if is_shore(value) or only_moves(node):
        if node.name in ("gated_delta_rule", "causal_conv1d_update", "state"):
            raise NotEquivalent(f"its {node.name} is no part of a delta net with a gated norm")
        return None
    found = _gated_norm(value)
    if found is None:
        return None
    rule, normed, z, form = found
    given, rows = rule.named(), leading_rows(rule.outputs[0].shape, *builder.shape)
    heads, value_size = rows.shape[2:]
    conv = _convolution(given)
    layer = _layer(builder, conv["state"], given["initial_state"], rule.outputs[1])
    _require(_is_in_order(normed, rule.outputs[0]), "norm takes the heads in another order")
    _require(
        given["use_qk_l2norm_in_kernel"] and given["scale"] is None and given["cu_seqlens"] is None,
        "rule has other settings",
    )
    a, A_log, dt_bias = _decay(given["g"], heads)
    inputs = builder.places(conv["x"]).mT, *map(builder.places, (z, a, _strength(given["beta"])))
    spans = [_in_order(builder, places) for places in inputs]
    weights = [builder.constant(each) for each in (A_log, dt_bias, form.weight)]
    shape = heads, given["q"].shape[3], value_size
    fields: Any = *spans, builder.constant(conv["weight"], "depthwise"), *weights, form.eps, shape
    step = DeltaNet(*fields, layer=builder.constant(layer))  # type: ignore[misc]
    return builder.result(step, rows.reshape(value.shape))


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise NotEquivalent(f"its delta net's {fault}")


def _in_order(builder: Builder, places: Tensor) -> Span:
    rows = rows_of(places).reshape(builder.rows, -1)
    _require(bool((rows == torch.arange(builder.rows)[:, None]).all()), "tokens are reordered")
    return builder.span(places)


def _origins(value: Value) -> list[Value]:
    """What it only rearranges."""
    if value.node is None or not only_moves(value.node):
        return [value]
    return list(dict.fromkeys(each for x in value.node.inputs for each in _origins(x)))


def _numbered(value: Value, origin: Value) -> Tensor | None:
    """Which of `origin`'s elements it has."""
    numbers = torch.arange(torch.Size(origin.shape).numel()).view(origin.shape)
    found = (
        Island([value], [origin]).run({origin: numbers}) if _origins(value) == [origin] else None
    )
    return None if found is None else found[0]


def _is_in_order(value: Value, origin: Value) -> bool:
    numbers = _numbered(value, origin)
    count = torch.Size(origin.shape).numel()
    return numbers is not None and torch.equal(numbers.flatten(), torch.arange(count))


def _gated_norm(value: Value) -> tuple[Node, Value, Value, Form] | None:
    """The rule, its result as the norm takes it, the gate and the norm, if `value` is that."""
    inputs, waiting, seen = [], [value], set()
    while waiting:  # back to where the elements last changed their places
        each = waiting.pop()
        node: Any = each.node
        if each not in seen and each.source is Source.TOKENS:
            seen.add(each)
            is_input = is_shore(each) or (only_moves(node) and not keeps_values(node))
            inputs += [each] if is_input else []
            waiting += [] if is_input else node.inputs
    for x, z in itertools.permutations(inputs) if len(inputs) == 2 else ():
        rule = _origins(x)[0].node
        if rule is None or rule.name != "gated_delta_rule" or not x.shape == z.shape == value.shape:
            continue
        island, noise = Island([value], [x, z]), Noise()
        if [each.shape for each in island.shore] != [rule.outputs[0].shape[-1:]]:
            continue
        probes = {each: 3 * noise(each.shape) for each in (x, z, *island.shore)}
        for eps in epsilons(island):
            form = Form(eps, False, island.shore[0], False, None)
            trials = [probes | {x: scale * (probes[x] + 1)} for scale in SCALES]
            trials.append(probes | {z: 1e4 * probes[z]})
            if all(island.gives(p, form.apply(p[x], p) * p[z] * p[z].sigmoid()) for p in trials):
                return rule, x, z, form
    return None


def _convolution(rule: dict[str, Any]) -> dict[str, Any]:
    """Its channels must be the queries, keys and values in order. Key heads may be repeated."""
    result = _origins(rule["q"])[0]
    _require(result.node and result.node.name == "causal_conv1d_update", "rule has other inputs")
    conv = result.node.named()  # type: ignore[union-attr]
    options = conv["bias"], conv["state_indices"], conv["cu_seqlens"], conv["activation"]
    _require(options == (None, None, None, "silu"), "convolution has a bias or another activation")
    channels = torch.arange(torch.Size(result.shape).numel()).view(result.shape).mT
    heads, value_size = rule["v"].shape[2:]
    keys = (channels.size(2) - heads * value_size) // 2
    for name, part in zip("qkv", channels.tensor_split([keys, 2 * keys], 2), strict=True):
        found, expected = (
            _numbered(rule[name], result),
            part.unflatten(2, (-1, rule[name].shape[3])),
        )
        expected = expected.repeat_interleave(rule[name].shape[2] // expected.size(2), 2)
        _require(found is not None and torch.equal(found, expected), "heads have another order")
    return conv


def _layer(builder: Builder, conv_state: Value, initial: Value | None, final: Value) -> Value:
    """The layer of the cache that both states come from, and that the new one goes to."""
    reads = [each and _origins(each)[0].node for each in (conv_state, initial)]
    uses = [node.args[:2] for node in reads if node and node.name == "state"]
    kept = [node.args for node in builder.region.nodes if node.name == "keep_state"]
    layer = uses[0][0] if uses else None
    is_cached = uses == [(layer, "conv"), (layer, "rule")] and kept == [(final, layer)]
    _require(is_cached, "states do not go through one layer of the cache")
    return layer  # type: ignore[return-value]


def _gate_sources(gate: Value) -> list[tuple[Value, Island]]:
    """The farthest first. The rule may get its gates through slices that keep all the tokens."""
    sources = [x for x in reversed(dominators(gate)) if x.shape == gate.shape]
    return [(x, Island([gate], [x])) for x in sources]


def _decay(g: Value, heads: int) -> tuple[Value, Value, Value]:
    for a, island in _gate_sources(g):
        if [each.shape for each in island.shore] != [(heads,)] * 2:
            continue
        noise = Noise()
        probes = {each: noise(each.shape) for each in (a, *island.shore)}
        trials = [probes | {a: scale * probes[a].abs()} for scale in (1, -3, 1e4)]
        for A_log, dt_bias in itertools.permutations(island.shore):
            if all(island.gives(p, -p[A_log].exp() * _softplus(p[a] + p[dt_bias])) for p in trials):
                return a, A_log, dt_bias
    raise NotEquivalent("its delta net's decay is not -exp(A_log) * softplus(a + dt_bias)")


def _softplus(x: Tensor) -> Tensor:
    return x.logaddexp(x.new_zeros(()))


def _strength(beta: Value) -> Value:
    for b, island in _gate_sources(beta):
        probe = Noise()(b.shape)
        found = [(island.run({b: scale * probe}), scale * probe) for scale in (1, -1, 30, -30)]
        if all(result and agree(result[0], x.sigmoid()) for result, x in found):
            return b
    raise NotEquivalent("its delta net's beta is not a sigmoid")
