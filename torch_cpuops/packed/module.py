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
from torch import Tensor, nn

from .._core.custom_op import CustomOp
from .formats import FORMATS, TERNARY, describe
from .matrix import PackedMatrix, check_header, check_is_packed, check_size, pack, unpack
from .rotation import Rotation, check_rotation, rotation_arguments

_KEYS = ("blocks", "format", "rotation_signs", "rotation_block_size")


def zero_matrix(
    rows: int, columns: int, format: str, device: torch.device | str | None
) -> PackedMatrix:
    block = describe(format)
    if rows < 0 or columns < 0 or columns % block.block_weights:
        raise ValueError(
            f"a packed matrix needs a multiple of {block.block_weights} input features, "
            f"got {rows} x {columns}"
        )
    size = columns // block.block_weights * block.block_bytes
    return pack(torch.zeros(size, dtype=torch.uint8, device=device).expand(rows, -1), format)


class PackedModule(CustomOp):
    packed_data: Tensor
    signs: Tensor | None
    format = TERNARY  # of pickles that name none

    def __init__(self, matrix: PackedMatrix, rotation: Rotation | None) -> None:
        nn.Module.__init__(self)  # not that of a dense base class, which would allocate a weight
        self.register_buffer("packed_data", None, persistent=False)
        self.register_buffer("signs", None, persistent=False)
        self._hold(matrix, rotation)

    def _hold(self, matrix: PackedMatrix, rotation: Rotation | None) -> None:
        check_is_packed(matrix)
        one = self._one_of(matrix)
        check_size(one)
        check_header(one)
        self.packed_data, self.format, self._rows = matrix
        self.rotation = rotation

    def _one_of(self, matrix: PackedMatrix) -> PackedMatrix:
        return matrix

    @property
    def matrix(self) -> PackedMatrix:
        """The matrix itself, not a copy."""
        return PackedMatrix(self.packed_data, self.format, self._rows)

    @property
    def blocks(self) -> Tensor:
        """A copy of the matrix, as GGUF's blocks."""
        return unpack(self.matrix)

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
        check_rotation(signs, block_size, self.matrix.in_features)
        self.signs = None if signs is None else signs.to(self.packed_data.device)
        self.block_size = block_size

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "blocks"] = self.blocks
        if self.format != TERNARY:  # A tensor, which safetensors can hold.
            type_id = describe(self.format).type_id
            destination[prefix + "format"] = torch.tensor(type_id, device="cpu")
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
        blocks, type_id, signs, block_size = (rest.pop(prefix + key, None) for key in _KEYS)
        if blocks is None:
            missing_keys.append(prefix + "blocks")
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            rotation = self._stored_rotation(blocks, signs, block_size)
            if blocks is not None:
                self._check_stored_format(type_id)
                self._load_blocks(blocks, assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}blocks: {error}")
            return
        if rotation is not None:
            self.rotation = rotation if assign else replace(rotation, signs=rotation.signs.clone())
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _check_stored_format(self, type_id: Tensor | None) -> None:
        names = {describe(name).type_id: name for name in FORMATS}
        stored = TERNARY if type_id is None else names.get(int(type_id), f"type {int(type_id)}")
        if stored != self.format:
            remark = ", as blocks with no format beside them are" if type_id is None else ""
            raise ValueError(f"the layer holds {self.format}, but these are {stored}{remark}")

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
        check_rotation(rotation.signs, rotation.block_size, self.matrix.in_features)
        return rotation

    def _load_blocks(self, blocks: Tensor, assign: bool) -> None:
        matrix = pack(blocks, self.format)
        shape, expected = [
            (*m.data.shape[:-1], m.out_features, m.in_features) for m in (matrix, self.matrix)
        ]
        if shape != expected:
            raise ValueError(f"expected a matrix of shape {list(expected)}, got {list(shape)}")
        if assign:
            self.packed_data = matrix.data
        else:
            self.packed_data.copy_(matrix.data)  # in place, so that tied layers stay tied

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {**state, "_buffers": {**self._buffers, "packed_data": _Pickled.of(self)}}

    def _packing_call(self) -> tuple[Any, ...]:
        """The function and arguments that a pickle makes the matrix from."""
        return pack, (self.blocks, self.format)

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
    """Pickles as a call of `pack`. Tied layers share one of these, and so stay tied."""

    _alive: ClassVar["WeakValueDictionary[int, _Pickled]"] = WeakValueDictionary()

    def __init__(self, layer: PackedModule) -> None:
        self.layer, self.data = layer, layer.packed_data

    @classmethod
    def of(cls, layer: PackedModule) -> "_Pickled":
        return cls._alive.setdefault(id(layer.packed_data), cls(layer))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.layer._packing_call()


# A worker process gets the matrix itself, in shared memory: unpacked blocks would be a temporary,
# freed before a spawned worker could open it.
ForkingPickler.register(_Pickled, lambda held: (PackedMatrix, tuple(held.layer.matrix)))
