"""Prefill and decode times of transformers models, stock and patched, with random weights.

python -m benchmarks patch                  # Qwen3.5-0.8B's layer sizes in bfloat16
python -m benchmarks patch --models all --layers 2 --tokens 128 --dtype float32
"""

import argparse
import copy
from functools import partial
from typing import Any

import torch
import transformers

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import race
from torch_cpuops.transformers import patch, unpatch

VOCABULARY = 32_000

_DENSE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
_DELTA = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_ROUTED = {"moe_intermediate_size": 512, "num_experts_per_tok": 2}
_QWEN_MOE = dict(**_DELTA, **_ROUTED, num_experts=8, shared_expert_intermediate_size=512)
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_KDA = dict(**_ROUTED, num_key_value_heads=8, num_local_experts=8, n_group=1, topk_group=1)
_INKLING = dict(
    **_ROUTED, n_routed_experts=8, swa_num_attention_heads=8, unpadded_vocab_size=VOCABULARY
)

# Every model has Qwen3.5-0.8B's hidden and feed-forward sizes, and its own kind of layers.
SETTINGS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": dict(**_DELTA, head_dim=256),
    "qwen3_5_moe_text": _QWEN_MOE,
    "qwen3_next": _QWEN_MOE,
    "olmo_hybrid": _DELTA,
    "qwen4_text": dict(**_DELTA, **_INDEXER),
    "qwen4_moe_text": dict(**_QWEN_MOE, **_INDEXER),
    "qwen4_exp_text": dict(**_QWEN_MOE, **_INDEXER),
    "lara_mini": _QWEN_MOE,
    "kimi_linear": dict(**_KDA, linear_num_heads=8),
    "bailing_hybrid": _KDA,
    "inkling2_text": _INKLING,
    "inkling2_loop_text": dict(
        **_INKLING,
        loop_layer_index_start=1,
        loop_layer_index_end=2,
        loop_num_passes=2,
        n_layers_per_attn_res_block=1,
    ),
    "llama": {},
    "phi3": {},
    "mixtral": {"num_local_experts": 8, "intermediate_size": 512},
    "gemma3_text": {},
    "gpt2": {},
    "t5": {"feed_forward_proj": "gated-gelu", "d_ff": 3584},
}
_HYBRIDS = ("qwen", "olmo", "lara", "kimi", "bailing")


def build(model_type: str, layers: int, dtype: torch.dtype) -> Any:
    settings: dict[str, Any] = _DENSE | SETTINGS[model_type]
    if model_type.startswith(_HYBRIDS):  # every fourth layer has attention, and so has the last
        attends = [index % 4 == 3 or index == layers - 1 for index in range(layers)]
        settings["layer_types"] = ["full_attention" if a else "linear_attention" for a in attends]
    if model_type == "t5":
        settings |= {"num_layers": layers, "num_decoder_layers": layers}
    special_tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
        **special_tokens,
        **settings,
    )
    torch.manual_seed(0)
    kind: Any = (
        transformers.AutoModelForSeq2SeqLM
        if config.is_encoder_decoder
        else transformers.AutoModelForCausalLM
    )
    return kind.from_config(config, dtype=dtype).eval()


def variants(stock: Any) -> dict[str, Any]:
    """The stock model and patched copies of it, which share its weights."""

    def patched_copy() -> Any:
        model = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
        return model, patch(model)

    patched, report = patched_copy()
    models = {"stock": stock, "patched": patched}
    linears = [entry.name for entry in report.replaced if entry.module_type == "Linear"]
    if linears:  # shows how much of the gain is the kernels' own
        models["stock linears"], _ = patched_copy()
        for name in linears:
            unpatch(models["stock linears"].get_submodule(name))
    return models


def prefill(model: Any, prompt: torch.Tensor) -> Any:
    if model.config.is_encoder_decoder:
        return model(prompt, decoder_input_ids=prompt[:, :1])
    return model(prompt, logits_to_keep=1, use_cache=True)


def decode(model: Any, prefilled: Any, token: torch.Tensor) -> Any:
    if model.config.is_encoder_decoder:
        encoded = (prefilled.encoder_last_hidden_state,)
        return model(encoder_outputs=encoded, decoder_input_ids=token, cache=prefilled.cache)
    return model(token, cache=prefilled.cache)


@torch.no_grad()
def compare(model_type: str, args: argparse.Namespace) -> None:
    models = variants(build(model_type, args.layers, getattr(torch, args.dtype)))
    prompt = torch.randint(3, VOCABULARY, (1, args.tokens))
    outputs = {name: prefill(model, prompt) for name, model in models.items()}
    prefills = {name: partial(prefill, model, prompt) for name, model in models.items()}
    decodes = {
        name: partial(decode, model, outputs[name], prompt[:, :1]) for name, model in models.items()
    }
    logits = {name: step().logits.float() for name, step in decodes.items()}
    races = race(prefills, args.repeats), race(decodes, args.steps, turn=0)

    for name in models:
        error = (logits[name] - logits["stock"]).norm() / logits["stock"].norm()
        times = (
            f"{1e3 * t[name].best:10.1f} {t['stock'].best / t[name].best:6.2f}x" for t in races
        )
        print(f"{model_type:17} {name:14}", *times, f"{error:12.1e}", flush=True)


def print_setup(args: argparse.Namespace) -> None:
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{cpuops.isa()}, {torch.get_num_threads()} threads, {versions}")
    print(f"{args.dtype}, {args.layers} layers, {args.tokens} tokens")


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--models", nargs="+", choices=[*SETTINGS, "all"], default=["qwen3_5_text"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument(
        "--repeats", type=int, default=2, help="prefills, of which the best is shown"
    )
    parser.add_argument("--steps", type=int, default=24, help="decode steps, likewise")
    args = parser.parse_args(arguments)
    transformers.logging.set_verbosity_error()
    print_setup(args)
    print(f"{'':32} {'prefill ms':>10} {'':7} {'decode ms':>10} {'':7} {'logit error':>12}")
    for model_type in SETTINGS if "all" in args.models else args.models:
        compare(model_type, args)
