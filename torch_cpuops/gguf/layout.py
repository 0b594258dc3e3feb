"""Works out each tensor's type and extent, and checks that they fit the file."""

from collections.abc import Callable
from dataclasses import dataclass

from .._core.text import quoted
from .header import Header, TensorEntry, round_up
from .tensor_types import Q2_0_ID, Q2_0_LAYOUTS, TYPES, TensorType, unsupported_name


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    start: int
    nbytes: int  # for an unsupported type, the distance to whatever follows
    type_name: str
    type: TensorType | None  # None if unsupported
    part: int = 0  # of a split file
    gap: int = 0  # bytes between the experts of a stack that is half of a merged one
    scales: tuple[float, ...] = ()  # what its values are multiplied by: one, or each expert's


@dataclass(frozen=True)
class _Slot:
    """An entry and the bytes up to the next tensor, or to the end of the file."""

    entry: TensorEntry
    room: int
    following: TensorEntry | None


def locate_tensors(
    header: Header, skip: Callable[[str], bool] = lambda name: False
) -> dict[str, StoredTensor]:
    """The tensors by name, in the order of their data. A skipped one's type is never looked at."""
    entries = sorted(header.entries, key=lambda entry: entry.start)
    slots = [
        _Slot(entry, (after.start if after else header.file_size) - entry.start, after)
        for entry, after in zip(entries, [*entries[1:], None], strict=False)
    ]
    wanted = [slot for slot in slots if not skip(slot.entry.name)]
    types = dict(TYPES)
    if q2_0_slots := [slot for slot in wanted if slot.entry.type_id == Q2_0_ID]:
        types[Q2_0_ID] = _q2_0_layout(q2_0_slots, header.alignment)
    tensors = [_locate(slot, types.get(slot.entry.type_id), header.file_size) for slot in wanted]
    if slots and slots[-1].room < 0:
        raise _cut_off(slots[-1].entry, slots[-1].entry.start, header.file_size)
    return {tensor.name: tensor for tensor in tensors}


def _q2_0_layout(slots: list[_Slot], alignment: int) -> TensorType:
    def fits(layout: TensorType, slot: _Slot) -> bool:
        size = layout.nbytes(slot.entry.shape)
        whole_blocks = slot.entry.shape[-1] % layout.block_weights == 0
        return whole_blocks and size <= slot.room <= round_up(size, alignment)

    layouts = list(Q2_0_LAYOUTS)
    for slot in slots:
        if slot.following is None and len(layouts) == 1:
            break  # If the last tensor is short, the file is cut off: the caller says so.
        layouts = [layout for layout in layouts if fits(layout, slot)]
        if not layouts:
            raise ValueError(
                f"tensor {quoted(slot.entry.name)} of type 42 has {max(slot.room, 0)} bytes, and "
                "neither Q2_0 layout fits every tensor: tensors overlap, or the file is cut off"
            )
    if len(layouts) > 1:
        raise ValueError(
            f"tensor {quoted(slots[0].entry.name)} of type 42 fits both Q2_0 layouts at an "
            f"alignment of {alignment}, so it cannot be read safely"
        )
    return layouts[0]


def _locate(slot: _Slot, tensor_type: TensorType | None, file_size: int) -> StoredTensor:
    entry = slot.entry
    if tensor_type is None:
        nbytes, type_name = max(slot.room, 0), unsupported_name(entry.type_id)
    else:
        nbytes, type_name = tensor_type.nbytes(entry.shape), tensor_type.name
        if entry.shape[-1] % tensor_type.block_weights:
            raise ValueError(
                f"tensor {quoted(entry.name)} has rows of {entry.shape[-1]} weights, "
                f"but a {type_name} block holds {tensor_type.block_weights}"
            )
    if entry.start + nbytes > file_size:
        raise _cut_off(entry, entry.start + nbytes, file_size)
    if slot.following and nbytes > slot.room:
        raise ValueError(f"tensors {quoted(entry.name)} and {quoted(slot.following.name)} overlap")
    return StoredTensor(entry.name, entry.shape, entry.start, nbytes, type_name, tensor_type)


def _cut_off(entry: TensorEntry, needed: int, file_size: int) -> ValueError:
    return ValueError(
        f"the file is cut off in tensor {quoted(entry.name)}: it has {file_size} bytes "
        f"and needs at least {needed}"
    )
