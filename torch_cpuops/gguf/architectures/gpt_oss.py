"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from torch import Tensor

from ..keys import Row, Settings, Source, integer, neutral
from ..settings import ATTENTION, MAX_WIDTH
from .common import HEAD, LAYER_NAMES, Architecture
from .mixture import STACK_NAMES, routing
from .windows import SLIDING_BASE_KEY, windows

_WIDTHS = "expert_feed_forward_length", "feed_forward_length"
_ALPHA, _LIMIT = 1.702, 7.0


def _read_fixed(file: Source, settings: Settings) -> Settings:
    if settings["tie_word_embeddings"]:
        raise ValueError(f"tensor '{HEAD}' is missing")
    neutral({SLIDING_BASE_KEY: (settings["rope_parameters"]["rope_theta"],)}).read(file, settings)
    return {"swiglu_alpha": _ALPHA, "swiglu_limit": _LIMIT}


def _alternate(both: Tensor, kind: str) -> dict[str, Tensor]:
    return {f"gate_{kind}": both[:, ::2], f"up_{kind}": both[:, 1::2]}


ARCHITECTURE = Architecture(
    name="gpt-oss",
    model_type="gpt_oss",
    keys=(
        *ATTENTION,
        windows(period=2),
        *routing("num_local_experts"),
        integer(_WIDTHS[0], "intermediate_size", MAX_WIDTH)._replace(
            write=lambda config: dict.fromkeys(_WIDTHS, config.intermediate_size)
        ),
        Row((), _read_fixed),
    ),
    layer_names={
        **LAYER_NAMES,
        "post_attention_layernorm.weight": "post_attention_norm.weight",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router.weight": "ffn_gate_inp.weight",
        "mlp.router.bias": "ffn_gate_inp.bias",
        **STACK_NAMES,
        **{f"mlp.experts.{x}_bias": f"ffn_{x}_exps.bias" for x in ("gate", "up", "down")},
    },
    views={
        "mlp.experts.gate_up_proj": lambda both: _alternate(both.mT, "proj"),
        "mlp.experts.gate_up_proj_bias": lambda both: _alternate(both, "bias"),
        "mlp.experts.down_proj": lambda down: {"down_proj": down.mT},
        "mlp.experts.down_proj_bias": lambda bias: {"down_bias": bias},
    },
    expert_curve={"alpha": _ALPHA, "gate_limit": _LIMIT, "up_limit": _LIMIT, "up_offset": 1.0},
)
