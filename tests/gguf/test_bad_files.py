"""A bad file raises a ValueError that names the cause, and the tensor or key."""

import os
import re
import struct

import gguf
import numpy as np
import pytest

from torch_cpuops.gguf import header, load_gguf

from .writer import RawTensor

UP = "blk.1.ffn_up.weight"


def refused(path, pattern):
    with pytest.raises(ValueError, match=pattern) as caught:
        load_gguf(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert str(caught.value).isprintable()


def string(text):
    return struct.pack("<Q", len(text)) + text


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def key(type_id, payload):
    return string(b"name") + struct.pack("<I", type_id) + payload


def entry(*dimensions, offset=0):
    layout = f"<I{len(dimensions)}QIQ"
    return string(b"w") + struct.pack(layout, len(dimensions), *dimensions, 0, offset)


BAD_HEADERS = {
    "not a GGUF file: it is empty": b"",
    "not a GGUF file: it starts with b'<!DOC": b"<!DOCTYPE html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "version 1 is not supported": start(version=1),
    "version 4 is not supported": start(version=4),
    "tensor count.*over the limit": start(tensors=1 << 60),
    "key count.*over the limit": start(keys=1 << 60),
    "cut off in the header": start(tensors=1000),
    "name of key 0.*over the limit": start(keys=1) + struct.pack("<Q", 1 << 40) + bytes(8),
    "length in key 'name'.*over the limit": start(keys=1) + key(8, struct.pack("<Q", 1 << 62)),
    "array length in key 'name'": start(keys=1) + key(9, struct.pack("<IQ", 0, 1 << 40)),
    "cut off in key 'name'": start(keys=1) + key(9, struct.pack("<IQ", 8, 1 << 20)),
    "'name' is an array of arrays": start(keys=1) + key(9, struct.pack("<IQ", 9, 1)),
    "'name' has the unknown value type 13": start(keys=1) + key(13, bytes(8)),
    "'name' is not valid UTF-8": start(keys=1) + key(8, string(b"\xff")),
    "key 'name' appears twice": start(keys=2) + key(0, b"\0") * 2,
    "tensor 'w' appears twice": start(tensors=2) + entry(1) * 2,
    "tensor 'w' has 5 dimensions": start(tensors=1) + entry(1, 1, 1, 1, 1),
    "tensor 'w' is at offset 7": start(tensors=1) + entry(1, offset=7),
}


@pytest.mark.parametrize("pattern", BAD_HEADERS)
def test_bad_header(path, pattern):
    path.write_bytes(BAD_HEADERS[pattern])
    refused(path, pattern)


def test_header_limit(path, contents, monkeypatch):
    monkeypatch.setattr(header, "MAX_HEADER_BYTES", 2000)
    refused(contents.write(path), "'tokenizer.ggml.tokens' takes the header over the limit")


def test_big_endian(path, contents):
    refused(contents.write(path, gguf.GGUFEndian.BIG), "big-endian")


def test_not_a_regular_file(tmp_path):
    refused(tmp_path, "a directory")
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "a pipe")
    with pytest.raises(FileNotFoundError):
        load_gguf(tmp_path / "absent.gguf")


def test_cut_off_anywhere(path, contents):
    size = contents.write(path).stat().st_size
    os.truncate(path, size - 1)
    refused(path, "cut off in tensor 'blk.1.ffn_down.weight'")
    for length in np.geomspace(size - 2, 4, 80).astype(int):
        os.truncate(path, length)
        refused(path, "cut off")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("general.architecture", "clip", "'clip', which is not supported"),
        ("general.architecture", "qwen2moe", "'qwen2moe', which is not supported"),
        ("general.architecture", "gptoss", "'gptoss', which is not supported"),
        ("general.architecture", "qwen3next", "'qwen3next', which is not supported"),
        ("general.architecture", "dspark", "'dspark', which is not supported"),
        ("general.architecture", "\x1b[2J\n", r"\\x1b\[2J\\n"),
        ("general.alignment", 24, "power of two"),
        ("general.quantization_version", "v2", "scale last"),
        ("split.count", 3, "one part of a file split in 3"),
        ("qwen35.block_count", None, "missing"),
        ("qwen35.block_count", 1 << 30, "expected 1 to 1024"),
        ("qwen35.block_count", "2", "expected an integer"),
        ("qwen35.nextn_predict_layers", 2, "expected 0 to 1"),
        ("qwen35.attention.head_count_kv", 3, "not a multiple"),
        ("qwen35.attention.value_length", 32, "expected 64"),
        ("qwen35.attention.layer_norm_rms_epsilon", float("nan"), "finite"),
        ("qwen35.attention.head_count_kv", [2], "for 2 layers"),
        ("qwen35.attention.head_count_kv", [4, 2], "differs between"),
        ("qwen35.attention.recurrent_layers", ["a", "b"], "for 2 layers"),
        ("qwen35.ssm.v_head_reordered", False, "not supported"),
        ("qwen35.ssm.group_count", 3, "not a multiple"),
        ("qwen35.full_attention_interval", 0, "expected 1 to"),
        ("qwen35.rope.dimension_count", 31, "even"),
        ("qwen35.rope.dimension_sections", [16, 0, 0, 0], "three sections"),
        ("qwen35.rope.scaling.type", "longrope", "not supported"),
        ("qwen35.rope.scaling.attn_factor", 2.0, "not supported"),
        ("qwen35.rope.scaling.yarn_log_multiplier", 0.1, "unknown"),
        ("tokenizer.ggml.eos_token_id", 1000, "expected 0 to"),
        ("prism.hadamard.version", 3, "expected 1 to 2"),
        ("prism.hadamard.version", None, "missing"),
        ("prism.hadamard.tied_output", True, "version 2"),
        ("prism.hadamard.block_size", 96, "power of two"),
        ("prism.hadamard.block_size", 512, "does not divide the 256 inputs of tensor"),
        ("prism.hadamard.transform", "dct", "not supported"),
        ("prism.hadamard.axis", "output", "not supported"),
        ("prism.hadamard.sign_mode", "random", "not supported"),
        ("prism.hadamard.sign_widths", [128, 256], "add up"),
        ("prism.hadamard.sign_widths", [384, 512], "lacks 256"),
        ("prism.hadamard.sign_values", [0] * 896, "other than"),
        ("prism.hadamard.weight_names", ["blk.0.ssm_alpha.weight"], "cannot be rotated"),
        ("prism.hadamard.inverse_weight_names", ["output.weight"], "expected only"),
        ("prism.hadamard.seed", 1, "unknown"),
        ("prism.other", 1, "unknown"),
    ],
)
def test_bad_key(path, contents, name, value, cause):
    contents.metadata[name] = value
    if value is None:
        del contents.metadata[name]
    refused(contents.write(path), f"(?=.*'{re.escape(name)}')(?=.*{cause})")


def test_version_2_with_a_head_of_its_own(path, contents):
    contents.metadata |= {"prism.hadamard.version": 2, "prism.hadamard.tied_output": True}
    refused(contents.write(path), "'prism.hadamard.version' is 2.*'output.weight'")


def test_version_1_with_a_tied_rotated_head(path, contents):
    del contents.tensors["output.weight"]
    contents.metadata["prism.hadamard.weight_names"].remove("output.weight")
    refused(contents.write(path), "'prism.hadamard.version' is 1.*'output.weight'")


@pytest.mark.parametrize("name", [UP, "output.weight", "token_embd.weight", "blk.0.ssm_a"])
def test_missing_tensor(path, contents, name):
    del contents.tensors[name]
    refused(contents.write(path), f"tensor '{name}' is missing")


def test_extra_tensor(path, contents):
    contents.tensors["blk.1.attn_q.bias"] = RawTensor.of_floats(np.ones(512))
    refused(contents.write(path), "tensor 'blk.1.attn_q.bias' has no place")


@pytest.mark.parametrize(("type_id", "type_name"), [(15, "Q8_K"), (999, "type 999")])
def test_unsupported_type(path, contents, type_id, type_name):
    contents.tensors[UP].type_id = type_id
    refused(contents.write(path), f"tensor '{UP}' is {type_name}, which is not supported")


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ((513, 256), f"tensors '{UP}' and 'blk.1.ffn_down.weight' overlap"),
        ((1 << 62, 1 << 62), f"cut off in tensor '{UP}'"),
        ((512, 100), f"tensor '{UP}' has rows of 100"),
        ((0, 256), f"tensor '{UP}' is empty"),
        ((256, 512), rf"tensor '{UP}' has shape \[256, 512\], but.*\[512, 256\]"),
    ],
)
def test_bad_shape(path, contents, shape, pattern):
    contents.tensors[UP].shape = shape
    refused(contents.write(path), pattern)


@pytest.mark.parametrize(
    ("name", "value", "tensor"),
    [
        ("qwen35.feed_forward_length", 1 << 20, "blk.0.ffn_gate.weight"),
        ("qwen35.attention.head_count", 8, "blk.1.attn_q.weight"),
        ("tokenizer.ggml.tokens", [str(index) for index in range(300)], "token_embd.weight"),
    ],
)
def test_configuration_that_disagrees_with_the_shapes(path, contents, name, value, tensor):
    contents.metadata[name] = value
    refused(contents.write(path), f"tensor '{tensor}' has shape")


@pytest.mark.parametrize("name", [UP, "output_norm.weight"])
def test_values_that_are_not_finite(path, contents, name):
    contents.tensors[name].data.reshape(-1)[:4] = 0xFF
    refused(contents.write(path), f"tensor '{name}': it holds a NaN")


def test_decay_of_the_wrong_sign(path, contents):
    contents.tensors["blk.0.ssm_a"] = RawTensor.of_floats(np.ones(4))
    refused(contents.write(path), "tensor 'blk.0.ssm_a' holds a positive value")
