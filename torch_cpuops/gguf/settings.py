"""The arguments of a transformers configuration that every architecture has."""

from collections.abc import Callable, Mapping
from typing import Any

from .._core.text import quoted
from .metadata import MAX_INT32, Metadata
from .rope import rope_parameters, rotary_size

# A 27B model has 64 layers, widths up to 17,408, and up to 48 heads of up to 256.
MAX_LAYERS = 1 << 10
MAX_WIDTH = 1 << 20
MAX_HEADS = 1 << 10
MAX_HEAD_SIZE = 1 << 12

# Keys for arithmetic that no model here has, and the values that ask for none. 0 is "unset".
_NEUTRAL_VALUES = {
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "rope.scale_linear": (0, 1),
    "attention.output_scale": (0, 1),
    "attention.temperature_scale": (0,),
    "attention.shared_kv_layers": (0,),
    "router_logit_softcapping": (0,),
    "use_parallel_residual": (False,),
    "swin_norm": (False,),
    "rescale_every_n_layers": (0,),
    "ssm.dt_b_c_rms": (False,),
}

MlpSettings = Callable[[Metadata, str], dict[str, Any]]  # given the architecture's name


def dense_mlp_settings(metadata: Metadata, name: str) -> dict[str, Any]:
    refuse_unless_neutral(metadata, name, {"expert_count": (0,)})
    return {"intermediate_size": metadata.integer(f"{name}.feed_forward_length", 1, MAX_WIDTH)}


def transformer_settings(
    metadata: Metadata,
    name: str,
    has_partial_rotary: bool = False,
    mlp_settings: MlpSettings = dense_mlp_settings,
) -> dict[str, Any]:
    attention = f"{name}.attention"
    context = metadata.integer(f"{name}.context_length", 1, MAX_INT32)
    _refuse_other_arithmetic(metadata, name, context)
    hidden = metadata.integer(f"{name}.embedding_length", 1, MAX_WIDTH)
    heads = metadata.integer(f"{attention}.head_count", 1, MAX_HEADS)
    kv_heads = metadata.integer(f"{attention}.head_count_kv", 1, MAX_HEADS, default=heads)
    check_divides(f"{attention}.head_count_kv", kv_heads, f"{attention}.head_count", heads)
    head_size = metadata.integer(f"{attention}.key_length", 2, MAX_HEAD_SIZE, hidden // heads)
    metadata.integer(f"{attention}.value_length", head_size, head_size, default=head_size)
    rotary_size(metadata, name, head_size, least=2 if has_partial_rotary else head_size)
    return {
        "hidden_size": hidden,
        **mlp_settings(metadata, name),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": metadata.number(f"{attention}.layer_norm_rms_epsilon", above=0),
        "rope_parameters": rope_parameters(metadata, name, context),
    }


def check_divides(divisor_key: str, divisor: int, key: str, value: int) -> None:
    if value % divisor:
        raise ValueError(f"key '{key}' is {value}, not a multiple of '{divisor_key}' ({divisor})")


def refuse_unless_neutral(
    metadata: Metadata, name: str, neutral_values: Mapping[str, tuple[object, ...]]
) -> None:
    for suffix, neutral in neutral_values.items():
        if (value := metadata.get(f"{name}.{suffix}", neutral[0])) not in neutral:
            raise ValueError(f"key '{name}.{suffix}' is {quoted(value)}, which is not supported")


def _refuse_other_arithmetic(metadata: Metadata, name: str, context: int) -> None:
    refuse_unless_neutral(metadata, name, _NEUTRAL_VALUES)
    if (pooling := metadata.get(f"{name}.pooling_type", 0)) not in (0, -1):
        raise ValueError(
            f"key '{name}.pooling_type' is {quoted(pooling)}: "
            "this model gives embeddings or ranks, not text, which is not supported"
        )
    key = f"{name}.attention.sliding_window"
    if 0 < (window := metadata.integer(key, 0, MAX_INT32, default=0)) < context:
        raise ValueError(
            f"key '{key}' is {window}: a window shorter than the context is not supported"
        )
