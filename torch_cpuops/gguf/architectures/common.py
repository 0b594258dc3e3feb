"""What an architecture's table holds, and the rows that all of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ..keys import Row, Settings, SettingTensor, Source

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

Task = Literal["generation", "embedding", "ranking"]

OUTER_NAMES = {
    "model.embed_tokens.weight": EMBEDDING,
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": HEAD,
}
_PROJECTIONS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
LAYER_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    **{
        f"{module}.{kind}": f"{tensor}.{kind}"
        for module, tensor in _PROJECTIONS.items()
        for kind in ("weight", "bias")
    },
}
FUSED_QKV = {
    f"attn_qkv.{kind}": tuple(f"attn_{part}.{kind}" for part in "qkv")
    for kind in ("weight", "bias")
}


class Change(NamedTuple):
    """Arithmetic on a float32 vector: from the file's values to transformers', and back."""

    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor], Tensor]


PLUS_ONE = Change(lambda stored: stored - 1, lambda held: held + 1)

# From a parameter to the views of it that are tensors of the file, by the names they stand under.
Views = Callable[[Tensor], dict[str, Tensor]]


def without_channel_axis(weight: Tensor) -> dict[str, Tensor]:
    """Of a depthwise convolution."""
    return {"weight": weight[:, 0]}


@dataclass(frozen=True)
class Architecture:
    """What `load_gguf` reads from left to right, and `save_gguf` from right to left.

    Tensors are named without their `blk.N.`, and a layer's parameters without its path.
    A `config` is transformers'.
    """

    name: str  # `general.architecture`
    model_type: str
    keys: tuple[Row, ...]
    # Of the tables with one name, a file gets the first that applies.
    applies: Callable[[Source], bool] = lambda file: True
    task: Task = "generation"
    layers: str = "model.layers"
    # The tensor for each parameter.
    outer_names: Mapping[str, str] = field(default_factory=lambda: OUTER_NAMES)
    layer_names: Mapping[str, str] = field(default_factory=lambda: LAYER_NAMES)
    # Parameters of a layer that the file has in another shape, or in pieces.
    views: Mapping[str, Views] = field(default_factory=dict)
    # Tensors that a file may have in place of others, whose rows they hold in turn. Never written.
    merged: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: FUSED_QKV)
    # From the config to the file's row for each of transformers' rows.
    row_orders: Mapping[str, Callable[[Any], Tensor]] = field(default_factory=dict)
    value_changes: Mapping[str, Change] = field(default_factory=dict)
    # Matrices whose columns are tiled value heads; from the config to the key and value heads.
    tiled_inputs: Mapping[str, Callable[[Any], tuple[int, int]]] = field(default_factory=dict)
    setting_tensors: Mapping[str, SettingTensor] = field(default_factory=dict)
    skipped_prefixes: tuple[str, ...] = ()  # of tensors that are no part of the text model
    # From the settings to the prefixes of tensors that some files have, and no layer reads.
    unused_tensors: Callable[[Settings], tuple[str, ...]] = lambda settings: ()
    expert_curve: Mapping[str, Any] = field(default_factory=dict)  # as `PackedExperts` takes it
    complete: Callable[[Any], None] = lambda model: None  # the empty one, where no setting can
    has_optional_biases: bool = False  # an absent one is zero
    unused_fields: tuple[str, ...] = ()  # of the config: no key holds them, and nothing reads them
