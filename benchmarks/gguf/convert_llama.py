"""Converts a Hugging Face model of the llama architecture to a GGUF file that llama.cpp loads.

python -m benchmarks convert HuggingFaceTB/SmolLM2-135M-Instruct model.gguf --type Q8_0
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

TYPES = ("F16", "Q8_0", "Q4_0")
# The steps of a tokenizer's pre-tokenizer, and llama.cpp's name for them.
PRE_TOKENIZERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}


def convert(name: str, path: str | Path, type: str = "F16") -> Path:
    """`name` is a model on the Hub or a folder. Matrices become `type`, and vectors F32."""
    if type not in TYPES:
        raise ValueError(f"type is {type!r}; expected one of {TYPES}")
    wanted = ["*.json", "*.jinja", "model*.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted))
    config = AutoConfig.from_pretrained(folder)
    form = config.model_type, config.hidden_act, config.rope_parameters["rope_type"]
    if form != ("llama", "silu", "default"):
        raise ValueError(f"{name} is {form}; expected a llama with SiLU and unscaled RoPE")

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(Path(name).name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_config(writer, config)
    add_tokenizer(writer, folder, config.vocab_size)

    # The table comes first in the file, so it is written from the shapes alone.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    sources = []
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (not a dict)
                target = names.get_name(key, try_suffixes=(".weight", ".bias"))
                if target is None:
                    raise ValueError(f"{file}: tensor {key!r} has no name in GGUF")
                shape = tensors.get_slice(key).get_shape()
                kind = gguf.GGMLQuantizationType[type if len(shape) == 2 else "F32"]
                size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
                writer.add_tensor_info(target, shape, np.dtype("float32"), size, raw_dtype=kind)
                sources.append((file, key, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for file, key, kind in sources:
        with safe_open(file, "pt") as tensors:
            values = tensors.get_tensor(key).float()
        if ".q_proj." in key or ".k_proj." in key:
            values = pairs_side_by_side(values, config.head_dim)
        writer.write_tensor_data(gguf.quantize(values.numpy(), kind))
    writer.close()
    return Path(path)


def pairs_side_by_side(values: Tensor, head_size: int) -> Tensor:
    """llama.cpp rotates neighbouring features, and transformers those half a head apart."""
    return values.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def add_config(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, rows: int) -> None:
    stored = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    pre = stored["pre_tokenizer"] or {"type": None}
    steps = tuple(step["type"] for step in pre.get("pretokenizers", [pre]))
    if steps not in PRE_TOKENIZERS:
        raise ValueError(f"{folder}: the pre-tokenizer {steps} is not supported")
    tokens = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(rows)]
    for token, index in stored["model"]["vocab"].items():
        tokens[index] = token, gguf.TokenType.NORMAL
    for added in stored["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[steps])
    writer.add_token_list([token for token, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    merges = stored["model"]["merges"]
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])

    tokenizer = AutoTokenizer.from_pretrained(folder)
    for role in ("bos", "eos", "unk", "pad"):
        if (token_id := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(token_id)
    writer.add_add_bos_token(tokenizer.encode("")[:1] == [tokenizer.bos_token_id])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("name", help="a model on the Hugging Face Hub, or a folder")
    parser.add_argument("path", type=Path, help="the file to write")
    parser.add_argument("--type", choices=TYPES, default="F16")
    args = parser.parse_args(arguments)
    convert(args.name, args.path, args.type)
