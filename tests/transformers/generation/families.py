"""A tiny packed model of each family, beside the stock model on the same rounded weights."""

import copy
import functools

import torch
import transformers

import torch_cpuops as cpuops

WINDOW = 6
COMMON = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "head_dim": 32,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = {**_ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 64}
_GEMMA4 = {
    **_WINDOWS,
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 256,
    "final_logit_softcapping": 3.0,
}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": 2 * _WINDOWS["layer_types"],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
}
_VISION = {"hidden_size": 32, "intermediate_size": 32}
_SIGLIP = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_FOR_IMAGES = {
    "qwen3_5": {"vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}},
    "gemma3": {
        "vision_config": _VISION | _SIGLIP,
        "mm_tokens_per_image": 4,
        "image_token_index": 256,
    },
    "gemma4": {"image_token_id": 7},
}

FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_next": ("qwen3_next", {**_DELTA, **_SHARED}),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5 for images": ("qwen3_5", _DELTA),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "gemma2": (
        "gemma2",
        {**_WINDOWS, "head_dim": 16, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", {**_WINDOWS, "head_dim": 16, "query_pre_attn_scalar": 12}),
    "gemma4, shared keys": ("gemma4_text", _GEMMA4 | _SHARED_KEYS),
    "gemma4, experts": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
        | {"num_global_key_value_heads": 1},
    ),
    "gemma3 for images": ("gemma3", {**_WINDOWS, "head_dim": 16}),
    "gemma4 for images": ("gemma4", _GEMMA4 | _SHARED_KEYS),
    "phi3": ("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 0.75}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "olmo2": ("olmo2", {}),
    "granite": (
        "granite",
        {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0}
        | {"attention_multiplier": 0.1},
    ),
    "gpt_oss": (
        "gpt_oss",
        {**_WINDOWS, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "gpt2": ("gpt2", {"n_positions": 48, "scale_attn_by_inverse_layer_idx": True}),
    # Other spellings: pairs, LayerNorm beside a parallel block, experts chosen in groups, a clamp.
    "cohere": ("cohere", {"use_qk_norm": True}),
    "glm4_moe": (
        "glm4_moe",
        {**_ROUTED, "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "head_dim": 16}
        | {"routed_scaling_factor": 2.5},
    ),
    "glm4": ("glm4", {"head_dim": 16}),
    "olmo": ("olmo", {"clip_qkv": 0.8}),
}


def stock_model(kind, settings):
    """With weights that make every part move the logits."""
    torch.manual_seed(0)
    settings, auto = COMMON | settings, transformers.AutoModelForCausalLM
    if kind in _FOR_IMAGES:
        settings = {"text_config": settings, **_FOR_IMAGES[kind]}
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    return randomized(model)


@torch.no_grad()
def randomized(model):
    scalars = [x for name, x in model.named_buffers() if name.endswith(("_scalar", "_bias"))]
    for weight in [*model.parameters(), *scalars]:
        if weight.dim() > 1:
            weight.normal_(std=0.1)
        else:
            weight.add_(0.2 * torch.randn_like(weight))
    return model


@torch.no_grad()
def packed_pair(stock):
    """Rounds the matrices to what Q8_0 holds exactly, whichever way its blocks run."""
    for weight in stock.parameters():
        if weight.dim() > 1 and weight.size(-1) % 32 == 0:
            weight.copy_((weight * 256).round().clamp(-127, 127))
            rows, columns = (torch.arange(size) % 32 for size in weight.shape[-2:])
            weight[..., rows[:, None] == columns] = 127
            weight /= 256
    model = copy.deepcopy(stock)
    cpuops.quantize(model, "Q8_0", activations="float")
    return model, stock


@functools.cache
def family_pair(name):
    """Shared between tests, so not to be changed."""
    return packed_pair(stock_model(*FAMILIES[name]))
