"""The keys and tensors that every mixture of experts has."""

from torch import Tensor

from ..keys import Row, Settings, Source, integer, neutral
from ..settings import MAX_WIDTH

MAX_EXPERTS = 1 << 12  # The largest published models have 512.

# Named as `PackedExperts` has them. transformers' own experts hold the first two as one parameter.
STACK_NAMES = {
    "mlp.experts.gate_proj": "ffn_gate_exps.weight",
    "mlp.experts.up_proj": "ffn_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
MIXTURE_NAMES = {**STACK_NAMES, "mlp.gate.weight": "ffn_gate_inp.weight"}
MERGED_STACKS = {"ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight")}

# The values that ask for a softmax, its top k renormalized, in every layer. 0 is "unset".
_NEUTRAL_VALUES = {
    "expert_gating_func": (0, 1),
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "leading_dense_block_count": (0,),
    "moe_every_n_layers": (0, 1),
}


def halves(gate_up: Tensor) -> dict[str, Tensor]:
    return dict(zip(("gate_proj", "up_proj"), gate_up.chunk(2, dim=1), strict=True))


def _refuse_unknown(file: Source, settings: Settings) -> Settings:
    known = {file.key(key) for key in (*_NEUTRAL_VALUES, *file.claimed)}
    for prefix in ("expert", "moe_", "swiglu_"):
        file.metadata.refuse_unknown(file.key(prefix), known)
    return {}


def routing(
    count_field: str = "num_experts", used_field: str = "num_experts_per_tok"
) -> tuple[Row, ...]:
    def read_used(file: Source, settings: Settings) -> Settings:
        return {used_field: file.integer("expert_used_count", 1, settings[count_field])}

    return (
        neutral(_NEUTRAL_VALUES),
        Row((), _refuse_unknown),
        integer("expert_count", count_field, MAX_EXPERTS),
        integer("expert_used_count", used_field, MAX_EXPERTS)._replace(read=read_used),
    )


STACK_VIEWS = {"mlp.experts.gate_up_proj": halves}
EXPERT_WIDTH = integer("expert_feed_forward_length", "moe_intermediate_size", MAX_WIDTH)
MIXTURE = (*routing(), EXPERT_WIDTH)
