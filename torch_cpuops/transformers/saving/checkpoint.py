"""Reads the packed matrices in a folder's safetensors files, one at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ...packed import FORMATS, TERNARY, PackedMatrix, Rotation, describe, pack, pack_stack
from .manifest import METHOD, Manifest

PACKED_KEY = r"\.(blocks|format|rotation_signs|rotation_block_size)$"


class Checkpoint:
    def __init__(self, files: Sequence[str] | None) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError("a packed model loads only from the safetensors files of its folder")
        self.file_of: dict[str, str] = {}
        manifests = set()
        for file in files:
            with safe_open(file, "pt") as opened:
                self.file_of |= dict.fromkeys(opened.keys(), file)
                manifests.add((opened.metadata() or {}).get(METHOD))
        if len(manifests) > 1:
            raise ValueError("the checkpoint's shards were saved from different models")
        text = manifests.pop()
        self.manifest = None if text is None else Manifest.from_json(text)
        self._matrices: dict[str, PackedMatrix] = {}
        self._rotations: list[Rotation] = []

    def packed_names(self) -> list[str]:
        return [key.removesuffix(".blocks") for key in self.file_of if key.endswith(".blocks")]

    def inferred_manifest(self, config: Any) -> Manifest:
        """For a plain state dict, which is what release 0.1 saved."""
        names, suffix = self.packed_names(), "linear_attn.out_proj.1"
        places = {key.rpartition(".")[0] for key in self.file_of}
        tiled_heads = {
            place.removesuffix(".1"): [config.linear_num_key_heads, config.linear_num_value_heads]
            for place in places
            if place.endswith(suffix)
        }
        tie = "lm_head", "model.embed_tokens"
        is_tied = set(tie) <= set(names) and torch.equal(*(self._read(f"{n}.blocks") for n in tie))
        return Manifest({name: {} for name in names}, dict([tie] if is_tied else []), tiled_heads)

    def matrix(self, name: str) -> PackedMatrix:
        """The same one each time, which is what ties layers."""
        if name not in self._matrices:
            format = self._format(name)
            with self._open(f"{name}.blocks") as opened:
                blocks = opened.get_slice(f"{name}.blocks")
                if len(shape := blocks.get_shape()) == 3:
                    experts = (blocks[index] for index in range(shape[0]))
                    self._matrices[name] = pack_stack(experts, shape[0], format)
                else:
                    self._matrices[name] = pack(blocks[...], format)
        return self._matrices[name]

    def rotation(self, name: str) -> Rotation | None:
        """Equal ones are shared, which spares fused layers a comparison at each call."""
        keys = f"{name}.rotation_block_size", f"{name}.rotation_signs"
        if not any(key in self.file_of for key in keys):
            return None
        block_size, signs = map(self._read, keys)
        rotation = Rotation(int(block_size), signs)
        if rotation not in self._rotations:
            self._rotations.append(rotation)
        return self._rotations[self._rotations.index(rotation)]

    def _format(self, name: str) -> str:
        if f"{name}.format" not in self.file_of:
            return TERNARY
        type_id = int(self._read(f"{name}.format"))
        for format in FORMATS:
            if describe(format).type_id == type_id:
                return format
        raise ValueError(f"its blocks are of type {type_id}, which this torch-cpuops cannot run")

    def _read(self, key: str) -> Tensor:
        with self._open(key) as opened:
            return opened.get_tensor(key).clone()  # or it would change with the file

    def _open(self, key: str) -> Any:
        if key not in self.file_of:
            raise ValueError(f"the checkpoint lacks {key}")
        return safe_open(self.file_of[key], "pt")
