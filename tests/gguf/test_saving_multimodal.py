"""Of a model that also takes images, `save_gguf` writes the text model."""

import peft
import pytest
import torch
import transformers

from torch_cpuops import load_gguf, quantize, save_gguf

from .comparing import logits_of
from .families import FULL, SLIDING, original, tiny_model
from .saved import keys_of, tiny_tokenizer, types_of
from .test_saving_failures import tiny

_VISION = {"hidden_size": 32, "intermediate_size": 32}
_TOWER = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
_QWEN_TOWER = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN = {"layer_types": ["linear_attention", FULL], "partial_rotary_factor": 0.5}
_QWEN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_UNIFIED = {"layer_types": [SLIDING, FULL], "head_dim": 16, "global_head_dim": 32}
_UNIFIED |= {"sliding_window": 5, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_PATCHES = {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 8, "output_proj_dims": 32}
# The text model, and the vision tower's settings.
PARTS = {
    "gemma3": (lambda: original("gemma3"), _TOWER | {"image_size": 224}),
    "gemma4": (lambda: original("gemma4, shared keys"), _TOWER | {"position_embedding_size": 8}),
    "gemma4_unified": (lambda: tiny_model("gemma4_unified_text", _UNIFIED), _PATCHES),
    "mistral3": (lambda: original("ministral3"), _TOWER | {"model_type": "pixtral"}),
    "qwen3_5": (lambda: tiny("qwen3_5_text", **_QWEN), _QWEN_TOWER),
    "qwen3_5_moe": (lambda: tiny("qwen3_5_moe_text", **_QWEN, **_EXPERTS), _QWEN_TOWER),
}


def multimodal(kind):
    make, vision = PARTS[kind]
    text = make()
    own = text.config.to_dict() | {"pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, text_config=own, vision_config=dict(vision))
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.get_decoder().load_state_dict(text.model.state_dict())
    return model


def save(model, path):
    with pytest.warns(UserWarning, match="only the text model of this .*ForConditional") as caught:
        save_gguf(model, tiny_tokenizer(), path)
    assert len(caught) == 1


@pytest.mark.parametrize("kind", PARTS)
def test_the_file_answers_text_as_the_whole_model_does(kind, path):
    model = multimodal(kind)
    model.generation_config.update(do_sample=True, top_k=64)
    save(model, path)
    torch.testing.assert_close(logits_of(load_gguf(path)), logits_of(model), atol=1e-4, rtol=1e-4)
    assert keys_of(path)["general.sampling.top_k"] == 64


def test_an_adapter_is_merged(path):
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(multimodal("gemma3"), config).eval()
    save(model, path)
    torch.testing.assert_close(logits_of(load_gguf(path)), logits_of(model), atol=1e-3, rtol=1e-3)


def test_a_packed_one_stays_packed_and_tied(path):
    quantize(model := multimodal("gemma3"), "Q4_0")
    save(model, path)
    assert (types := types_of(path))["blk.0.attn_q.weight"] == "Q4_0"
    assert "output.weight" not in types
