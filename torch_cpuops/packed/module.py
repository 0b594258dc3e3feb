"""What layers with a packed matrix share: how they hold it, save it and load it.

In memory the matrix is in the kernels' layout. State dicts and pickles hold GGUF's blocks instead,
which no CPU and no release will read differently.
"""

import copy
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..custom_op import CustomOp
from .blocks import BLOCK, BLOCK_BYTES
from .packing import PackedWeight, check_header, check_is_packed, check_size, pack, unpack
from .rotation import Rotation, check_rotation, rotation_arguments

_KEYS = ("blocks", "rotation_signs", "rotation_block_size")


def zero_matrix(rows: int, columns: int, device: torch.device | str | None) -> PackedWeight:
    if rows < 0 or columns < 0 or columns % BLOCK:
        raise ValueError(
            f"a packed matrix needs a multiple of 128 input features, got {rows} x {columns}"
        )
    row = torch.zeros(columns // BLOCK * BLOCK_BYTES, dtype=torch.uint8, device=device)
    return pack(row.expand(rows, -1))


class PackedModule(CustomOp):
    packed_data: Tensor
    signs: Tensor | None

    def __init__(self, packed: PackedWeight, rotation: Rotation | None) -> None:
        super().__init__()
        self.register_buffer("packed_data", None, persistent=False)
        self.register_buffer("signs", None, persistent=False)
        self._hold(packed, rotation)

    def _hold(self, packed: PackedWeight, rotation: Rotation | None) -> None:
        check_is_packed(packed)
        check_size(packed)
        check_header(packed)
        self.packed_data, self._rows = packed
        self.rotation = rotation

    @property
    def packed(self) -> PackedWeight:
        """The matrix itself, not a copy."""
        return PackedWeight(self.packed_data, self._rows)

    @property
    def blocks(self) -> Tensor:
        """A copy of the matrix, as PQ2_0 blocks."""
        return unpack(self.packed)

    @blocks.setter
    def blocks(self, _: Tensor) -> None:
        # Or torch.func.functional_call with a state dict would silently keep the old matrix.
        raise ValueError("blocks cannot be assigned: use load_state_dict, or swap packed_data")

    @property
    def rotation(self) -> Rotation | None:
        return None if self.signs is None else Rotation(self.block_size, self.signs)

    @rotation.setter
    def rotation(self, rotation: Rotation | None) -> None:
        signs, block_size = rotation_arguments(rotation)
        check_rotation(signs, block_size, self.packed.in_features)
        self.signs = None if signs is None else signs.to(self.packed_data.device)
        self.block_size = block_size

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "blocks"] = self.blocks
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.signs is not None:
            destination[prefix + "rotation_signs"] = self.signs.clone()  # others may share them
            destination[prefix + "rotation_block_size"] = torch.tensor(
                self.block_size, device="cpu"
            )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        blocks, signs, block_size = (rest.pop(prefix + key, None) for key in _KEYS)
        if blocks is None:
            missing_keys.append(prefix + "blocks")
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            rotation = self._stored_rotation(blocks, signs, block_size)
            if blocks is not None:
                self._load_blocks(blocks, assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}blocks: {error}")
            return
        if rotation is not None:
            self.rotation = rotation if assign else replace(rotation, signs=rotation.signs.clone())
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _stored_rotation(
        self, blocks: Tensor | None, signs: Tensor | None, block_size: Tensor | None
    ) -> Rotation | None:
        if signs is None and block_size is None:
            if blocks is not None and self.signs is not None:
                raise ValueError("the layer has a rotation, but these were saved without one")
            return None
        if signs is None or block_size is None:
            raise ValueError("a rotation needs both rotation_signs and rotation_block_size")
        rotation = Rotation(int(block_size), signs)
        check_rotation(rotation.signs, rotation.block_size, self.packed.in_features)
        return rotation

    def _load_blocks(self, blocks: Tensor, assign: bool) -> None:
        packed = pack(blocks)
        shape, expected = [(p.out_features, p.in_features) for p in (packed, self.packed)]
        if shape != expected:
            raise ValueError(f"expected a matrix of shape {list(expected)}, got {list(shape)}")
        if assign:
            self.packed_data = packed.data
        else:
            self.packed_data.copy_(packed.data)  # in place, so that tied layers stay tied

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {**state, "_buffers": {**self._buffers, "packed_data": _Pickled.of(self.packed)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffers = state["_buffers"]
        super().__setstate__(
            {**state, "_buffers": {**buffers, "packed_data": buffers["packed_data"].data}}
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedModule":
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(super().__getstate__(), memo))
        return clone


class _Pickled:
    """Pickles as `pack(blocks)`. Tied layers share one of these, and so stay tied."""

    _alive: ClassVar["WeakValueDictionary[int, _Pickled]"] = WeakValueDictionary()

    def __init__(self, packed: PackedWeight) -> None:
        self.data, self.out_features = packed

    @classmethod
    def of(cls, packed: PackedWeight) -> "_Pickled":
        return cls._alive.setdefault(id(packed.data), cls(packed))

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (unpack(PackedWeight(self.data, self.out_features)),)


# A worker process gets the matrix itself, in shared memory: unpacked blocks would be a temporary,
# freed before a spawned worker could open it.
ForkingPickler.register(_Pickled, lambda held: (PackedWeight, (held.data, held.out_features)))
