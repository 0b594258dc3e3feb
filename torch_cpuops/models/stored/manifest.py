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

from ...packed import STATE_KEYS, PackedModule, PackedTensor
from ..value_heads import TiledLinear, TileValueHeads

METHOD = "torch_cpuops"
INVENTORY = "torch_cpuops_inventory"
VERSION = 1
PACKED_KEY = rf"\.({'|'.join(STATE_KEYS)})$"


@dataclass(frozen=True)
class Manifest:
    layers: dict[str, dict[str, Any]] = field(default_factory=dict)  # their settings
    ties: dict[str, str] = field(default_factory=dict)  # a matrix, and the one with its blocks
    tiled_heads: dict[str, list[int]] = field(default_factory=dict)  # key heads and value heads
    placeholder: str | None = None
    dtype: str | None = None
    format_version: int = VERSION
    subclasses: list[str] = field(default_factory=list)  # layers that keep their model's own class

    @property
    def is_empty(self) -> bool:
        return not (self.layers or self.tiled_heads)

    def to_json(self) -> str:
        fields = asdict(self)
        if not self.subclasses:
            del fields["subclasses"]
        return json.dumps(fields, separators=(",", ":"))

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
    return any(isinstance(module, PackedModule | TileValueHeads) for module in model.modules())


def manifest_of(model: Any) -> Manifest:
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: each for name, each in modules.items() if isinstance(each, PackedModule)}
    tiled_heads = {  # `TileValueHeads` is the first of a Sequential
        name.removesuffix(".0"): [module.key_heads, module.value_heads]
        for name, module in modules.items()
        if isinstance(module, TileValueHeads | TiledLinear)
    }
    stock_keys = [f"{name}.weight" for name in tiled_heads]
    stock_keys += [f"{n}.{m.dense_weight_name}" for n, m in layers.items() if m.packed_weights]
    return Manifest(
        {name: _settings(layer) for name, layer in layers.items()},
        dict(_ties(layers)),
        tiled_heads,
        next(iter(stock_keys), None),
        str(model.dtype),
        subclasses=[name for name, layer in layers.items() if layer.dense_subclass],
    )


def matrix_name(layer: str, key_prefix: str) -> str:
    """What the names of its tensors start with."""
    return f"{layer}.{key_prefix}".removesuffix(".")


def _settings(layer: PackedModule) -> dict[str, Any]:
    settings = {name: getattr(layer, name) for name in layer.settings}
    for weight in layer.packed_weights.values():  # `model.dtype` may be that of a wider norm
        settings["dtype"] = str(weight.dtype).removeprefix("torch.")
    return settings


def _ties(layers: dict[str, PackedModule]) -> Iterator[tuple[str, str]]:
    owners: dict[int, str] = {}
    for path, layer in layers.items():
        for weight, prefix in layer.weight_prefixes.items():
            name = matrix_name(path, prefix)
            owner = owners.setdefault(id(layer.packed_weight(weight).packed_data), name)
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
    if manifest.placeholder is not None:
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
