"""Makes transformers' `num_parameters` count packed weights, which are no parameters."""

import math
from functools import partial
from typing import Any

from torch import nn

from .embedding import PackedEmbedding
from .module import PackedModule
from .weight import WeightedModule


def count_packed_weights(model: nn.Module) -> None:
    for module in model.modules():
        kind = type(module)
        if hasattr(kind, "num_parameters") and _is_from_transformers(kind.num_parameters):
            # Its contents and not itself: with a cycle, a dropped model would keep its memory.
            contents = module._modules, module._parameters
            vars(module).setdefault("num_parameters", partial(num_parameters, kind, *contents))


def _is_from_transformers(method: Any) -> bool:
    return getattr(method, "__module__", "").startswith("transformers.")


def num_parameters(
    kind: Any,
    modules: dict[str, Any],
    parameters: dict[str, Any],
    /,
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
) -> int:
    model = nn.Module()
    model._modules, model._parameters = modules, parameters
    dense: int = kind.num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return dense
    layers = [module for module in model.modules() if isinstance(module, PackedModule)]
    matrices = {id(layer.packed_data): layer for layer in layers}  # tied ones count once
    for layer in layers:
        if exclude_embeddings and isinstance(layer, PackedEmbedding):
            matrices.pop(id(layer.packed_data), None)
    return dense + sum(map(_weights_of, matrices.values()))


def _weights_of(layer: PackedModule) -> int:
    if isinstance(layer, WeightedModule):  # whose matrix may be only this rank's part
        return layer.weight.numel()
    stack = layer.matrix
    return math.prod(stack.data.shape[:-1]) * stack.out_features * stack.in_features
