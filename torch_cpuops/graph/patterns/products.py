"""Products with a weight, and lookups in one."""

from typing import Any

import torch
from torch import Tensor

from ..builder import Builder
from ..islands import Island, only_moves
from ..places import last_axis_rows
from ..probes import FAR, NotEquivalent
from ..steps import Activate, Embed, Matrix, Project, Span
from ..tape import Node, Source, Value

_MOST_PLACEHOLDERS = 16


def match_product(builder: Builder, value: Value) -> Tensor | None:
    node: Any = value.node
    if node.name == "packed_mlp":
        x, step = _mlp(builder, node.named())
    elif (found := _operands(builder, node, node.outputs.index(value))) is not None:
        x, matrix, bias = found
        step = Project(token_rows(builder, x), matrix, builder.constant(bias))
    else:
        return None
    return builder.result(step, like_rows(builder, x, value))


def match_embedding(builder: Builder, value: Value) -> Tensor | None:
    node: Any = value.node
    if node.name == "packed_embedding":
        given = node.named()
        indices, table = given["indices"], _packed(builder, given, outputs=given["num_embeddings"])
    elif node.name == "embedding" and len(node.args) == 2 and not node.kwargs.get("max_norm"):
        indices, table = node.args[0], _dense(builder, node.args[1])
    else:
        return None
    tokens = builder.region.arguments.get((0, 0))
    if builder.region.number or tokens is None:
        raise NotEquivalent("it looks values up in a table of its own")
    renumbering = _renumbering(indices, tokens, table.outputs)
    builder.renumbering.append(renumbering)
    rows = builder.rows_moved_to(indices if renumbering is None else tokens, tokens)
    if rows.numel() != builder.rows:
        raise NotEquivalent("it looks each token up more than once")
    return builder.result(Embed(table), rows[..., None].expand(value.shape))


def _renumbering(indices: Value, tokens: Value, count: int) -> Tensor | None:
    """Each token's index, for a model that looks up another row for an image's placeholder."""
    island = Island([indices], [tokens])
    if all(map(only_moves, island.nodes)):
        return None
    every = torch.arange(max([count, *(n for n in island.numbers(int) if n < FAR)]) + 1)
    found = [island.run({tokens: x}) for x in (every[None], every.flip(0)[:, None])]
    numbers, flipped = (each[0].flatten() if each else every[:0] for each in found)
    if len(numbers) != len(every) or not torch.equal(numbers, flipped.flip(0)):
        raise NotEquivalent("it computes with the tokens' numbers")
    if indices.shape != tokens.shape or int((numbers != every).sum()) > _MOST_PLACEHOLDERS:
        raise NotEquivalent("it computes with the tokens' numbers")
    return numbers.long()


def token_rows(builder: Builder, x: Value) -> Span:
    """For a tensor whose last axis has all of a token's values."""
    places = builder.places(x)
    if last_axis_rows(places).numel() != builder.rows:
        raise NotEquivalent("it multiplies each head by a matrix")
    return builder.span(places)


def like_rows(builder: Builder, x: Value, result: Value) -> Tensor:
    return builder.places(x)[..., :1].expand(result.shape)


def _operands(builder: Builder, node: Node, index: int) -> tuple[Value, Matrix, Any] | None:
    if node.name == "packed_linear":
        given = node.named()
        return given["x"], _packed(builder, given), given["bias"]
    if node.name == "packed_project":
        given = node.named()
        own = {name: given[name][index] for name in ("data", "out_features", "bias")}
        return given["x"], _packed(builder, given | own, given["formats"][index]), own["bias"]
    if node.name == "linear":
        given = dict(zip(("input", "weight", "bias"), node.args, strict=False)) | node.kwargs
        return given["input"], _dense(builder, given["weight"]), given.get("bias")
    if node.name in ("matmul", "__matmul__", "mm") and len(node.args) == 2:
        x, weight = node.args
        if weight.source is Source.CONSTANT and len(weight.shape) == 2:
            return x, Matrix(builder.constant(weight, "transposed"), None, weight.shape[1]), None
    return None


def _dense(builder: Builder, weight: Value) -> Matrix:
    return Matrix(builder.constant(weight), None, weight.shape[0])


def _packed(
    builder: Builder, given: dict[str, Any], format: str | None = None, outputs: int | None = None
) -> Matrix:
    return Matrix(
        builder.constant(given["data"]),
        format or given["format"],
        outputs or given["out_features"],
        given.get("activations", "float"),
        builder.constant(given["signs"]),
        given["block_size"],
    )


def _mlp(builder: Builder, given: dict[str, Any]) -> tuple[Value, Project]:
    def project(x: Span, name: str, outputs: int, **rotation: Any) -> Project:
        own = given | rotation | {"data": given[f"{name}_data"]}
        matrix = _packed(builder, own, given[f"{name}_format"], outputs)
        return Project(x, matrix, builder.constant(given[f"{name}_bias"]))

    x, width = token_rows(builder, given["x"]), given["hidden_features"]
    gate, up = (Span(builder.add(project(x, name, width)), 0, width) for name in ("gate", "up"))
    curve = given["activation"], given["beta"], given["linear_beta"]
    hidden = Span(builder.add(Activate(gate, up, *curve)), 0, width)
    rotation = {"signs": given["down_signs"], "block_size": given["down_block_size"]}
    return given["x"], project(hidden, "down", given["out_features"], **rotation)
