"""Tries the fused layers and the plan on a tiny model of the same architecture.

Both restate code of the tested transformers releases. Under another, they must first agree with it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..graph import close
from ..models import patch

# From a patched model to what gives the last logits, for some tokens and the first one's position.
Runner = Callable[[Any], Callable[[list[int], int], Tensor]]

_TOKENS = [3, 1, 4, 1, 5, 9, 2, 6]
_PIECES = (slice(0, 3), slice(3, 4), slice(4, 7), slice(7, 8))


def agrees_with_stock(config: Any, runner: Runner) -> bool:
    model = _tiny_model(config)
    expected = model(torch.tensor([_TOKENS]), use_cache=False).logits[0]
    patch(model)
    run = runner(model)
    return all(
        close(run(_TOKENS[piece], piece.start).flatten(), expected[piece.stop - 1], slack=1e-3)
        for piece in _PIECES
    )


def _tiny_model(config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    layer_types = list(dict.fromkeys(getattr(config, "layer_types", None) or ["full_attention"]))
    settings = config.to_dict() | {
        "vocab_size": 16,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    if hasattr(config, "num_experts_per_tok"):
        sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
        sizes |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
        settings |= {name: size for name, size in sizes.items() if name in settings}
    if "linear_attention" in layer_types:
        settings |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    model = AutoModelForCausalLM.from_config(type(config)(**settings), dtype=torch.float32)
    for weight in model.parameters():  # large enough for every part to move the logits
        weight.normal_(std=weight.size(-1) ** -0.5 if weight.dim() > 1 else 0.5)
    return model.eval()
