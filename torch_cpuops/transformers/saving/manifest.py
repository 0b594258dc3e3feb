"""The saved form of a packed model: its state dict, and a manifest of what that does not say.

The manifest is JSON in the metadata of every safetensors file. docs/saving.md describes both.
"""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...packed import STATE_KEYS, PackedEmbedding, PackedExperts, PackedLinear, PackedTensor
from ..value_heads import TiledLinear, TileValueHeads

METHOD = "torch_cpuops"
INVENTORY = "torch_cpuops_inventory"
VERSION = 1
PACKED_KEY = rf"\.({'|'.join(STATE_KEYS)})$"

# The attributes that are saved of each kind of layer.
SETTINGS = {
    PackedLinear: ("activations",),
    PackedEmbedding: ("padding_idx",),
    PackedExperts: ("activation", "beta", "linear_beta", "activations"),
}


@dataclass(frozen=True)
class Manifest:
    layers: dict[str, dict[str, Any]] = field(default_factory=dict)  # their settings
    ties: dict[str, str] = field(default_factory=dict)  # a layer, and the one that has its blocks
    tiled_heads: dict[str, list[int]] = field(default_factory=dict)  # key heads and value heads
    placeholder: str | None = None
    dtype: str | None = None
    format_version: int = VERSION

    @property
    def is_empty(self) -> bool:
        return not (self.layers or self.tiled_heads)

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        try:
            fields = json.loads(text)
            check_version(fields["format_version"])
            return cls(**fields)
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"the checkpoint's {METHOD} metadata is damaged: {error}") from None


def check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"format_version is {version!r}; expected a positive integer")
    if version > VERSION:
        raise ValueError(
            f"this model was saved in format_version {version}, and this torch-cpuops reads up to "
            f"{VERSION}: upgrade torch-cpuops"
        )


def needs_manifest(model: nn.Module) -> bool:
    return any(isinstance(module, (*SETTINGS, TileValueHeads)) for module in model.modules())


def manifest_of(model: Any) -> Manifest:
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {
        name: {setting: getattr(module, setting) for setting in settings}
        for name, module in modules.items()
        for kind, settings in SETTINGS.items()
        if isinstance(module, kind)
    }
    for name, settings in layers.items():
        if isinstance(modules[name], PackedEmbedding):  # `model.dtype` may be that of a wider norm
            settings["dtype"] = str(modules[name].weight.dtype).removeprefix("torch.")
    tiled_heads = {  # `TileValueHeads` is the first of a Sequential
        name.removesuffix(".0"): [module.key_heads, module.value_heads]
        for name, module in modules.items()
        if isinstance(module, TileValueHeads | TiledLinear)
    }
    stock_keys = (
        f"{name}.gate_up_proj" if isinstance(modules[name], PackedExperts) else f"{name}.weight"
        for name in (*tiled_heads, *layers)
    )
    ties = dict(_ties({name: modules[name] for name in layers}))
    return Manifest(layers, ties, tiled_heads, next(stock_keys, None), str(model.dtype))


def _ties(layers: dict[str, Any]) -> Iterator[tuple[str, str]]:
    owners: dict[int, str] = {}
    for name, layer in layers.items():
        if not isinstance(layer, PackedExperts):
            owner = owners.setdefault(id(layer.packed_data), name)
            if owner != name:
                yield name, owner


def stored_tensors(
    model: nn.Module, manifest: Manifest, given: dict[str, Tensor] | None
) -> dict[str, Tensor]:
    tensors = model.state_dict() if given is None else dict(given)
    for name, owner in manifest.ties.items():
        blocks = tensors.pop(f"{name}.blocks", None)
        if blocks is not None and not torch.equal(blocks, tensors.get(f"{owner}.blocks", blocks)):
            raise ValueError(f"{name} is tied to {owner}, but their blocks in state_dict differ")
    # A dense layer may have been given a packed one's weight.
    tensors = {key: x.clone() if isinstance(x, PackedTensor) else x for key, x in tensors.items()}
    # A stock model finds a weight of the wrong shape, which is an error. Absent ones only warn.
    assert manifest.placeholder is not None
    tensors[manifest.placeholder] = torch.empty(0, dtype=torch.uint8, device="cpu")
    return tensors


def stored_metadata(manifest: Manifest, tensors: dict[str, Tensor]) -> dict[str, str]:
    """The inventory shows a lost or a spare tensor, and a shard that another save has written."""
    checksum = 0
    for tensor in tensors.values():
        checksum = zlib.crc32(
            tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, checksum
        )
    inventory = {"crc32": checksum, "keys": [key for key in tensors if re.search(PACKED_KEY, key)]}
    return {METHOD: manifest.to_json(), INVENTORY: json.dumps(inventory, separators=(",", ":"))}


def accept_stored_tensors(*_: Any) -> None:
    """Older pickles name this as a hook of `load_state_dict`, which no longer needs one."""
