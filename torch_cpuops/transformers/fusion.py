"""Cuts the calls and small ops that a loaded model spends on each token.

Once the weights are ternary, a token's matrix products are so quick that the code between them
counts. The mixers' replacements are of the kind that `patch` installs, so `unpatch` removes them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from ..activations import SiluAndMul
from ..pq2 import PQ2MLP, PQ2Linear
from ..transformers import patch
from ..transformers._delta_net import DeltaNet
from ..transformers._releases import is_safe
from ..transformers._replacement import install, installed
from .fused_attention import FusedAttention
from .fused_delta_net import FusedDeltaNet
from .trials import agrees_with_stock


def fuse(model: Any) -> None:
    for layer in model.model.layers:
        projections = layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
        if all(isinstance(projection, PQ2Linear) for projection in projections):
            layer.mlp = PQ2MLP(*projections, SiluAndMul())
    patch(model)
    trial = partial(agrees_with_stock, model.config, _fused_runner)
    if is_safe(trial, "a GGUF model's attention and delta-net layers are not fused"):
        fuse_mixers(model)


def _fused_runner(model: Any) -> Callable[[list[int], int], torch.Tensor]:
    fuse_mixers(model)
    cache = DynamicCache(config=model.config)
    return lambda tokens, _: model(torch.tensor([tokens]), cache=cache).logits[0, -1]


def fuse_mixers(model: Any) -> None:
    for layer in model.model.layers:
        if hasattr(layer, "self_attn"):
            install(FusedAttention(layer.self_attn))
        elif isinstance(installed(layer.linear_attn), DeltaNet):
            install(FusedDeltaNet(layer.linear_attn))
