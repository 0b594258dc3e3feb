"""Cuts the calls and small ops that a loaded model spends on each token.

Once the weights are ternary, a token's matrix products are so quick that the code between them
counts. The mixers' replacements are of the kind that `patch` installs, so `unpatch` removes them.
"""

from typing import Any

from ..activations import SiluAndMul
from ..pq2 import PQ2MLP, PQ2Linear
from ..transformers import patch
from ..transformers._delta_net import DeltaNet
from ..transformers._releases import is_tested_release
from ..transformers._replacement import install, installed
from .fused_attention import FusedAttention
from .fused_delta_net import FusedDeltaNet


def fuse(model: Any) -> None:
    for layer in model.model.layers:
        projections = layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
        if all(isinstance(projection, PQ2Linear) for projection in projections):
            layer.mlp = PQ2MLP(*projections, SiluAndMul())
    patch(model)
    if not is_tested_release():
        return  # The two replacements restate the layers' `forward` of the tested releases.
    for layer in model.model.layers:
        if hasattr(layer, "self_attn"):
            install(FusedAttention(layer.self_attn))
        elif isinstance(installed(layer.linear_attn), DeltaNet):
            install(FusedDeltaNet(layer.linear_attn))
