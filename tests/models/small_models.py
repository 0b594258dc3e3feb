"""A small random model of each supported family, and ways to compare a patched one with stock."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
import transformers

from torch_cpuops.transformers import patch

VOCABULARY = 96

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_MOE = dict(**_ROUTED, num_experts=4, shared_expert_intermediate_size=24)
_QWEN4 = dict(
    **_DELTA,
    hc_count=2,
    hc_lowrank=8,
    indexer_n_heads=2,
    indexer_kv_heads=1,
    indexer_head_dim=16,
    indexer_budget=64,
    indexer_compress_ratio=4,
)
_NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 16,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 101,
    "eos_token_id": 2,
}
_KDA = dict(
    **_ROUTED,
    layer_types=["linear_attention", "full_attention"],
    mlp_layer_types=["dense", "sparse"],
    num_key_value_heads=4,
    kv_lora_rank=16,
    qk_nope_head_dim=8,
    v_head_dim=8,
    n_group=1,
    topk_group=1,
)
_GLM5 = {
    "n_routed_experts": 4,
    "q_lora_rank": 16,
    "linear_head_dim": 8,
    "linear_num_heads": 4,
    "index_topk": 64,
    "index_head_dim": 8,
    "index_n_heads": 2,
    "index_kpool": 4,
    "hc_mult": 2,
    "head_dim": 0,
}
_INKLING = dict(
    **_ROUTED,
    n_routed_experts=4,
    unpadded_vocab_size=VOCABULARY,
    swa_num_attention_heads=4,
    swa_num_key_value_heads=2,
    swa_head_dim=16,
    rel_extent=32,
)

DELTA_FAMILIES = {
    "qwen3_next": ("qwen3_next", {**_DELTA, **_MOE}),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_DELTA, **_MOE}),
    "olmo_hybrid": ("olmo_hybrid", _DELTA),
    "qwen4": ("qwen4_text", {**_QWEN4, "output_gate_type": "sigmoid"}),
    "qwen4_moe": ("qwen4_moe_text", {**_QWEN4, **_MOE, **_NGRAMS}),
    "qwen4_exp": ("qwen4_exp_text", {**_QWEN4, **_MOE, **_NGRAMS}),
    "lara_mini": ("lara_mini", {**_DELTA, **_MOE}),
    "kimi_linear": (
        "kimi_linear",
        dict(
            **_KDA, num_local_experts=4, qk_rope_head_dim=8, linear_head_dim=8, linear_num_heads=4
        ),
    ),
    "bailing_hybrid": ("bailing_hybrid", dict(**_KDA, num_local_experts=4, qk_rope_head_dim=8)),
    "glm5_next": ("glm5_next_text", {**_KDA, **_GLM5}),
}
FAMILIES = {
    **DELTA_FAMILIES,
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "phi3": ("phi3", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma3": ("gemma3_text", {}),
    "gpt2": ("gpt2", {}),
    "t5": (
        "t5",
        {
            "feed_forward_proj": "gated-gelu",
            "d_ff": 48,
            "num_layers": 2,
            "num_decoder_layers": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "inkling2": ("inkling2_text", _INKLING),
    "inkling2_loop": (
        "inkling2_loop_text",
        dict(
            **_INKLING,
            num_hidden_layers=3,
            loop_layer_index_start=1,
            loop_layer_index_end=2,
            loop_num_passes=2,
            n_layers_per_attn_res_block=1,
        ),
    ),
}


def build(family, seed=0, **overrides):
    """A fresh stock model. Its weights are large enough for every part to move the logits."""
    model_type, settings = FAMILIES[family]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(_COMMON | settings | overrides)
    )
    torch.manual_seed(seed)
    model = _instantiate(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-3, 0)  # a slow decay, so that the state matters
            elif name.endswith("Attention.q.weight"):
                pass  # T5 keeps its attention's scale in this initialisation
            elif parameter.dim() > 1:
                parameter.normal_(std=parameter.size(-1) ** -0.5)
            else:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def _instantiate(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config)
    if config.model_type == "glm5_next_text":  # it generates only as part of the multimodal model
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 2,
            "intermediate_size": 16,
            "out_hidden_size": 32,
            "projection_intermediate_size": 16,
        }
        config = transformers.Glm5NextConfig(text_config=config.to_dict(), vision_config=vision)
        return transformers.Glm5NextForConditionalGeneration(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def stock_and_patched(family, **overrides):
    stock, patched = build(family, **overrides), build(family, **overrides)
    patch(patched)
    return stock, patched


def tokens(batch, length, seed=0):
    return torch.randint(
        3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed)
    )


def logits(model, input_ids, **kwargs):
    if model.config.is_encoder_decoder:
        kwargs["decoder_input_ids"] = input_ids
    with torch.no_grad():
        return model(input_ids, **kwargs).logits


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@contextlib.contextmanager
def native_calls():
    """Yields a counter that holds, after the block, the calls of each `torch.ops.cpuops` op."""
    calls = Counter()
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        yield calls
    names = (event.name() for event in profile.kineto_results.events())  # without their slow tree
    calls.update(name.removeprefix("cpuops::") for name in names if name.startswith("cpuops::"))
