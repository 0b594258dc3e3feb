"""The rows of keys that architectures share."""

from .._core.text import quoted
from .keys import Row, Settings, Source, integer, neutral, number
from .metadata import MAX_INT32
from .rope import ROPE, WHOLE_ROTARY, head_size

# A 27B model has 64 layers, widths up to 17,408, and up to 48 heads of up to 256.
MAX_LAYERS = 1 << 10
MAX_WIDTH = 1 << 20
MAX_HEADS = 1 << 10
MAX_HEAD_SIZE = 1 << 12

HEADS_KEY, KV_HEADS_KEY = "attention.head_count", "attention.head_count_kv"
_KEY_SIZE, _VALUE_SIZE = "attention.key_length", "attention.value_length"
WINDOW_KEY, POOLING_KEY = "attention.sliding_window", "pooling_type"

# Keys for arithmetic that needs a row of its own, and the values that ask for none. 0 is "unset".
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
    "expert_count": (0,),
}


def _refuse_pooling(file: Source, settings: Settings) -> Settings:
    if POOLING_KEY not in file.claimed and (pooling := file.get(POOLING_KEY, 0)) not in (0, -1):
        raise ValueError(
            f"key '{file.key(POOLING_KEY)}' is {quoted(pooling)}: "
            "embeddings and ranks are supported only from bert and qwen3"
        )
    return {}


def _refuse_window(file: Source, settings: Settings) -> Settings:
    window = 0 if WINDOW_KEY in file.claimed else file.integer(WINDOW_KEY, 0, MAX_INT32, default=0)
    if 0 < window < settings["max_position_embeddings"]:
        raise ValueError(
            f"key '{file.key(WINDOW_KEY)}' is {window}: "
            "a window shorter than the context is not supported"
        )
    return {}


def _read_kv_heads(file: Source, settings: Settings) -> Settings:
    heads = settings["num_attention_heads"]
    return _grouped(file, heads, file.integer(KV_HEADS_KEY, 1, MAX_HEADS, default=heads))


def _read_listed_kv_heads(file: Source, settings: Settings) -> Settings:
    if not isinstance(file.get(KV_HEADS_KEY), list):
        return _read_kv_heads(file, settings)
    kinds = settings.get("layer_types", settings["num_hidden_layers"] * ["full_attention"])
    key = file.key(KV_HEADS_KEY)
    listed = zip(file.per_layer(KV_HEADS_KEY, len(kinds)), kinds, strict=True)
    counts = {heads for heads, kind in listed if kind == "full_attention"}
    if len(counts) > 1:
        raise ValueError(f"key '{key}' differs between attention layers; expected one count")
    if (count := max(counts, default=1)) < 1:
        raise ValueError(f"key '{key}' is {count} for an attention layer")
    return _grouped(file, settings["num_attention_heads"], count)


def _grouped(file: Source, heads: int, kv_heads: int) -> Settings:
    file.check_divides(KV_HEADS_KEY, kv_heads, HEADS_KEY, heads)
    return {"num_key_value_heads": kv_heads}


def _read_head_size(file: Source, settings: Settings) -> Settings:
    even_share = settings["hidden_size"] // settings["num_attention_heads"]
    size = file.integer(_KEY_SIZE, 2, MAX_HEAD_SIZE, default=even_share)
    file.integer(_VALUE_SIZE, size, size, default=size)
    return {"head_dim": size}


SIZES = (
    neutral(_NEUTRAL_VALUES),
    Row((), _refuse_pooling),
    integer("context_length", "max_position_embeddings", MAX_INT32),
    Row((), _refuse_window),
    integer("embedding_length", "hidden_size", MAX_WIDTH),
    integer(HEADS_KEY, "num_attention_heads", MAX_HEADS),
)
KV_HEADS = Row(
    (KV_HEADS_KEY,), _read_kv_heads, lambda config: {KV_HEADS_KEY: config.num_key_value_heads}
)
# The key may have a count for each layer. This comes after any row that gives `layer_types`.
LISTED_KV_HEADS = KV_HEADS._replace(read=_read_listed_kv_heads)
HEAD_SIZE = Row(
    (_KEY_SIZE, _VALUE_SIZE),
    _read_head_size,
    lambda config: dict.fromkeys((_KEY_SIZE, _VALUE_SIZE), head_size(config)),
)
RMS_NORM = number("attention.layer_norm_rms_epsilon", "rms_norm_eps")
DENSE_MLP = integer("feed_forward_length", "intermediate_size", MAX_WIDTH)

ATTENTION = (*SIZES, KV_HEADS, HEAD_SIZE, RMS_NORM, ROPE, WHOLE_ROTARY)
DECODER = (*ATTENTION, DENSE_MLP)
