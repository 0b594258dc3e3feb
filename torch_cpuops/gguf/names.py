"""Matches a file's tensors with a transformers model's parameters."""

from torch import nn

from .._core.text import quoted
from .config import EMBEDDING, HEAD
from .layout import StoredTensor
from .reader import readable_type

_OUTER_NAMES = {
    "model.embed_tokens.weight": EMBEDDING,
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": HEAD,
}
_LAYER_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
    "mlp.gate_proj.weight": "ffn_gate.weight",
    "mlp.up_proj.weight": "ffn_up.weight",
    "mlp.down_proj.weight": "ffn_down.weight",
}
_MLP_NORM_NAMES = {"qwen3": "ffn_norm.weight", "qwen3_5_text": "post_attention_norm.weight"}


def match_tensors(
    model: nn.Module, model_type: str, tensors: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The tensor for each parameter name. A tied head is not a parameter of its own.

    Raises unless every parameter has a readable tensor of its shape and no tensor is left over.
    """
    unmatched = dict(tensors)
    matched = {}
    for parameter_name, parameter in model.named_parameters():
        name = _gguf_name(parameter_name, model_type)
        if name not in unmatched:
            raise ValueError(f"tensor '{name}' is missing")
        tensor = matched[parameter_name] = unmatched.pop(name)
        readable_type(tensor)
        expected = parameter.shape[::2] if parameter.ndim == 3 else parameter.shape  # the conv
        if tensor.shape != expected:
            raise ValueError(
                f"tensor '{name}' has shape {list(tensor.shape)}, "
                f"but the file's configuration gives {list(expected)}"
            )
    if unmatched:
        raise ValueError(f"tensor {quoted(next(iter(unmatched)))} has no place in this model")
    return matched


def _gguf_name(parameter_name: str, model_type: str) -> str:
    if parameter_name in _OUTER_NAMES:
        return _OUTER_NAMES[parameter_name]
    layer, _, name = parameter_name.removeprefix("model.layers.").partition(".")
    if name == "post_attention_layernorm.weight":
        return f"blk.{layer}.{_MLP_NORM_NAMES[model_type]}"
    return f"blk.{layer}.{_LAYER_NAMES[name]}"
