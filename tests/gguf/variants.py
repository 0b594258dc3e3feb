"""Rewrites a file's contents as other converters and tools store the same model."""

import numpy as np

from .writer import Contents, RawTensor


def merge(contents, merged, *members):
    for block in ("blk.0.", "blk.1."):
        if all(block + member in contents.tensors for member in members):
            parts = [contents.tensors.pop(block + member) for member in members]
            shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
            data = np.concatenate([part.data.ravel() for part in parts])
            contents.tensors[block + merged] = RawTensor(shape, parts[0].type_id, data)
            if rotated := contents.metadata.get("prism.hadamard.weight_names"):
                rotated[:] = [
                    block + merged if name.removeprefix(block) in members else name
                    for name in rotated
                ]


def merge_delta_net(contents):
    merge(contents, "attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight")
    merge(contents, "ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight")


def merge_stacks(contents):
    for block in ("blk.0.", "blk.1."):
        halves = [contents.tensors.pop(f"{block}ffn_{part}_exps.weight") for part in ("gate", "up")]
        experts, rows, columns = halves[0].shape
        data = np.concatenate([half.data.reshape(experts, -1) for half in halves], axis=1)
        merged = RawTensor((experts, 2 * rows, columns), halves[0].type_id, data)
        contents.tensors[block + "ffn_gate_up_exps.weight"] = merged


def fuse_qkv(contents):
    for kind in ("weight", "bias"):
        merge(contents, f"attn_qkv.{kind}", *(f"attn_{part}.{kind}" for part in "qkv"))


def list_recurrent_layers(contents):
    flags = [f"blk.{layer}.ssm_a" in contents.tensors for layer in range(2)]
    architecture = contents.metadata["general.architecture"]
    contents.metadata[f"{architecture}.attention.recurrent_layers"] = flags


def as_ollama(contents):
    heads = [0 if f"blk.{layer}.ssm_a" in contents.tensors else 2 for layer in range(2)]
    architecture = contents.metadata["general.architecture"]
    contents.metadata |= {
        f"{architecture}.attention.head_count_kv": heads,
        f"{architecture}.ssm.v_head_reordered": True,
        f"{architecture}.rope.dimension_sections": [6, 5, 5],
    }
    merge(contents, "ssm_dt", "ssm_dt.bias")
    for name in ("v.blk.0.attn_q.weight", "mtp.fc.weight"):
        contents.tensors[name] = RawTensor((7, 99), 999, np.ones(5, np.uint8))


def split(contents, count=3):
    """The parts' contents. Tensors are dealt out in turn, so every layer needs every part."""
    tensors = list(contents.tensors.items())
    return [
        Contents(
            (contents.metadata if index == 0 else {"general.architecture": "none"})
            | {"split.no": index, "split.count": count, "split.tensors.count": len(tensors)},
            dict(tensors[index::count]),
        )
        for index in range(count)
    ]


def write_parts(parts, folder):
    return [
        part.write(folder / f"model-{index + 1:05}-of-{len(parts):05}.gguf")
        for index, part in enumerate(parts)
    ]
