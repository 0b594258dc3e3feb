"""A tiny transformers model of each family, made without any of the loader's tables."""

import copy
import functools
import zlib

import numpy as np
import torch
import transformers

from .tiny_models import PROMPT
from .vocabulary import TOKENS

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = 5
LAST = 4  # the positions whose logits are recorded
# Where a family's arithmetic changes with the position, the prompt goes past this one.
ORIGINAL_CONTEXT = PROMPT.size(1) // 2
_COMMON = {
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def _rope(kind="default", theta=500.0, **parameters):
    return {"rope_type": kind, "rope_theta": theta, **parameters}


def _yarn(**more):
    return _rope("yarn", factor=4.0, original_max_position_embeddings=64) | more


_GEMMA3 = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": len(TOKENS),
    "rope_parameters": {
        SLIDING: _rope(theta=100.0),
        FULL: _rope("proportional", partial_rotary_factor=0.25),
    },
}
_FACTORS = {"short_factor": [1, 1.5, 2, 2.5, 3, 4.0], "long_factor": [1.25, 2, 4, 6, 8, 16.0]}

# The model's type, and its settings.
FAMILIES = {
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 64}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": _yarn(
                factor=32.0,
                original_max_position_embeddings=ORIGINAL_CONTEXT,
                llama_4_scaling_beta=0.5,
                mscale=1.0,
                mscale_all_dim=1.0,
                beta_fast=1.0,
                beta_slow=0.125,
            ),
        },
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA3
        | {"num_hidden_layers": 6, "intermediate_size": 32}
        | {"rope_parameters": {SLIDING: _rope(theta=100.0), FULL: _rope("linear", factor=8.0)}},
    ),
    "gemma3, no windows": (
        "gemma3_text",
        _GEMMA3
        | {"sliding_window_pattern": 1, "final_logit_softcapping": 3.0}
        | {"rope_parameters": {SLIDING: _rope(), FULL: _yarn()}},
    ),
    "gemma4, shared keys": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * [SLIDING, FULL], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True},
    ),
    "gemma4, experts": (
        "gemma4_text",
        _GEMMA4
        | {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "phi3": ("phi3", {"original_max_position_embeddings": 256}),
    "phi3, LongRoPE": (
        "phi3",
        {
            "tie_word_embeddings": True,
            "original_max_position_embeddings": ORIGINAL_CONTEXT,
            "rope_parameters": _rope("longrope", partial_rotary_factor=0.75, **_FACTORS),
        },
    ),
    "phi3, short factors": (
        "phi3",
        {
            "max_position_embeddings": 1024,
            "original_max_position_embeddings": 256,
            "rope_parameters": _rope("longrope", partial_rotary_factor=0.75, **_FACTORS),
        },
    ),
    # As in DeepSeek's distilled Qwen3. Neither transformers nor llama.cpp uses this setting.
    "qwen3, attn_factor": ("qwen3", {"head_dim": 16, "rope_parameters": _yarn(attn_factor=0.5)}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "rope_parameters": _rope()}),
    "granite": (
        "granite",
        {"embedding_multiplier": 12.0, "residual_multiplier": 0.25, "logits_scaling": 8.0}
        | {"attention_multiplier": 0.125, "attention_bias": True, "mlp_bias": True},
    ),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": WINDOW, "num_local_experts": 4}
        | {"num_experts_per_tok": 2, "rope_parameters": _yarn()},
    ),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "block_multiple_of": 32},
    ),
}


@functools.cache
def original(name):
    """Shared between tests, so not to be changed."""
    return tiny_model(*FAMILIES[name])


def tiny_model(kind, settings, auto_class=transformers.AutoModelForCausalLM):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_COMMON | settings))
    model = auto_class.from_config(config).eval()
    for name, weight in reversed(model.state_dict().items()):
        weight.copy_(_values(name, weight))
    return model


def _values(name, default):
    """The same on every machine, and exact in float16. No weight is left at its default."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    steps = torch.from_numpy(generator.integers(-127, 128, default.shape))
    if default.dim() == 1:
        return default.mean().round() + steps / 256
    # Experts reach gpt-oss's clamps.
    return steps / (128 if "gate_up_proj" in name and default.dim() == 3 else 512)
