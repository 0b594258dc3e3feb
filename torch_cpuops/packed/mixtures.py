"""Which format each matrix of a model gets, under one of llama.cpp's mixtures or a single format.

A mixture spends more bits where errors cost most. Matrices are known by their names, which may be
GGUF's or those of a model's parameters.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import nn

from .._core.checks import check_choice
from .formats import R8, describe

# What a model can be packed as, with GGUF's `general.file_type`.
FILE_TYPES = {
    "Q8_0": 7,
    "Q6_K": 18,
    "Q5_K_M": 17,
    "Q5_K_S": 16,
    "Q5_K": 16,
    "Q5_1": 9,
    "Q5_0": 8,
    "Q4_K_M": 15,
    "Q4_K_S": 14,
    "Q4_K": 14,
    "Q4_0": 2,
    "IQ4_NL": 25,
}
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}  # for rows that 256 does not divide

# How a name ends, less its `.weight`. The first that fits counts.
_ROLES = {
    "head": r"^output|lm_head|embed_out|proj_out",
    "tokens": r"(per_layer_)?token_embd|embed_tokens(_per_layer)?|embed_in|(word|tok)_embeddings"
    r"|wte|shared",
    "value": r"attn_(v|qkv|qkv_gate|kv_b)|(v|qkv|kv_b)_proj|in_proj_qkvz?|(query_key_)?value"
    r"|v_lin|c_attn|qkv|v",
    "key": r"attn_k|k_proj",
    "attended": r"attn_output|o_proj|attention\.output\.dense",
    "down": r"ffn_down(_exps|_shexp)?|down_proj|down_weight|output\.dense|mlp\.c_proj"
    r"|dense_4h_to_h|fc2|lin2|w2|wo",
}


def check_model_format(format: str) -> None:
    check_choice("format", format, R8, *FILE_TYPES)


class Mixture:
    """`format` for one model, whose weights have these `shapes`, less a head that is tied."""

    def __init__(self, format: str, shapes: Mapping[str, Sequence[int]]) -> None:
        check_model_format(format)
        self._most = format.removesuffix("_M").removesuffix("_S")
        self._is_mixed, self._is_medium = format != self._most, format.endswith("_M")
        roles = {name: _role(name) for name, shape in shapes.items() if len(shape) > 1}
        self._has_head = "head" in roles.values()
        self._has_eight_experts = any(
            role == "down" and len(shapes[name]) == 3 and shapes[name][0] == 8
            for name, role in roles.items()
        )
        self._depths: dict[str, int] = defaultdict(int)
        self._value_layers: dict[str, set[int]] = defaultdict(set)
        for name, role in roles.items():
            stack, layer = _place(name)
            self._depths[stack] = max(self._depths[stack], layer + 1)
            if role == "value":
                self._value_layers[stack].add(layer)

    @classmethod
    def of(cls, model: nn.Module, format: str) -> "Mixture":
        weights = model.named_parameters()  # which names a tied one once
        return cls(format, {name: w.shape for name, w in weights if not nn.parameter.is_lazy(w)})

    def format_of(self, name: str, inputs: int) -> str:
        """If `inputs` is no multiple of 32, only R8 can hold the matrix."""
        format = self._by_role(name) if self._is_mixed else self._most
        return _FALLBACKS.get(format, format) if inputs % describe(format).block_weights else format

    def _by_role(self, name: str) -> str:
        role, (stack, layer) = _role(name), _place(name)
        depth = self._depths[stack]
        if role == "head" or (role == "tokens" and not self._has_head):
            return "Q6_K"
        # With as few experts as Mixtral's, attention is a small share of the weights.
        if self._has_eight_experts and role in ("value", "key", "attended"):
            return "Q5_K" if role == "attended" else "Q8_0"
        if role == "value":
            layers = self._value_layers[stack]
            index = sum(other < layer for other in layers)
            if self._is_medium and _is_favoured(index, len(layers)):
                return "Q6_K"
            is_early = not self._is_medium and index < 4
            return "Q5_K" if is_early or depth == 80 else self._most  # A 70B model's are small.
        if role == "down" and self._is_medium:
            return "Q6_K" if _is_favoured(layer, depth) else self._most
        return "Q5_K" if role == "down" and layer < depth // 8 else self._most


def _is_favoured(index: int, count: int) -> bool:
    """The first and the last eighth, and every third between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _role(name: str) -> str | None:
    name = name.removesuffix(".weight").removesuffix(".base_layer")  # as peft wraps it
    return next((role for role, end in _ROLES.items() if re.search(rf"(^|\.)({end})$", name)), None)


def _place(name: str) -> tuple[str, int]:
    """The stack of layers that a weight is in, such as an encoder's, and its layer's number."""
    found = re.match(r"((?:[^.]*\.)*?)(\d+)\.", name)
    return (found[1], int(found[2])) if found else ("", 0)
