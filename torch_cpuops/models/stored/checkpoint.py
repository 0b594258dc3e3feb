"""Reads the packed matrices in a folder's safetensors files, one at a time."""

import glob
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...packed import (
    TERNARY,
    PackedMatrix,
    Rotation,
    check_blocks,
    format_numbered,
    is_finite,
    pack,
    pack_stack,
)
from .manifest import INVENTORY, METHOD, PACKED_KEY, Manifest


class Checkpoint:
    def __init__(self, files: Sequence[str] | None) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError("a packed model loads only from the safetensors files of its folder")
        self.file_of: dict[str, str] = {}
        _check_no_later_shards(Path(files[0]))
        records = set()
        for file in files:
            with _opened(file) as opened:
                self.file_of |= dict.fromkeys(opened.keys(), file)
                records.add(tuple(map((opened.metadata() or {}).get, (METHOD, INVENTORY))))
        if len(records) > 1:
            raise ValueError("the checkpoint's shards were saved from different models")
        text, self._inventory = records.pop()
        self.manifest = None if text is None else Manifest.from_json(text)
        self._matrices: dict[str, PackedMatrix] = {}
        self._rotations: list[Rotation] = []

    def packed_names(self) -> list[str]:
        return [key.removesuffix(".blocks") for key in self.file_of if key.endswith(".blocks")]

    def check_packed_keys(self, matrices: Collection[str], unused: Collection[str]) -> None:
        """Each is of one of these matrices, or of a layer that this load leaves unused."""
        found = {key for key in self.file_of if re.search(PACKED_KEY, key)}
        starts = tuple(f"{layer}." for layer in unused)
        used = {key for key in found if not key.startswith(starts)}
        spare = {key for key in used if key.rpartition(".")[0] not in matrices}
        if self._inventory is not None:
            try:
                saved = set(json.loads(self._inventory)["keys"])
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"the checkpoint's {INVENTORY} is damaged: {error}") from None
            if saved - found:
                raise ValueError(f"the checkpoint lacks {listed(saved - found)}")
            spare |= found - saved
        if spare:
            raise ValueError(f"the model has no place for the checkpoint's {listed(spare)}")

    def inferred_manifest(self, config: Any) -> Manifest:
        """For a folder that holds a plain state dict."""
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
            format = self.format(name)
            with self._open(f"{name}.blocks") as opened:
                blocks = opened.get_slice(f"{name}.blocks")
                if len(shape := blocks.get_shape()) == 3:
                    experts = (_finite(name, blocks[index], format) for index in range(shape[0]))
                    self._matrices[name] = pack_stack(experts, shape[0], format)
                else:
                    self._matrices[name] = pack(_finite(name, blocks[...], format), format)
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

    def format(self, name: str) -> str:
        if f"{name}.format" not in self.file_of:
            return TERNARY
        return format_numbered(int(self._read(f"{name}.format")))

    def _read(self, key: str) -> Tensor:
        with self._open(key) as opened:
            return opened.get_tensor(key).clone()  # or it would change with the file

    def _open(self, key: str) -> Any:
        if key not in self.file_of:
            raise ValueError(f"the checkpoint lacks {key}")
        return _opened(self.file_of[key])


def listed(keys: Collection[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")


def _opened(file: str) -> Any:
    from safetensors import safe_open  # which only those who load a folder need to have

    return safe_open(file, "pt")


def _finite(name: str, blocks: Tensor, format: str) -> Tensor:
    check_blocks(blocks, format)
    if not is_finite(blocks, format):
        raise ValueError(f"{name}.blocks holds a NaN or an infinity")
    return blocks


def _check_no_later_shards(file: Path) -> None:
    """transformers' own saving leaves an earlier single file in place, and then prefers it."""
    if shard := next(file.parent.glob(f"{glob.escape(file.stem)}-*-of-*.safetensors"), None):
        raise ValueError(
            f"the folder holds two models, in {file.name} and in shards such as {shard.name}: "
            "delete the older one"
        )
