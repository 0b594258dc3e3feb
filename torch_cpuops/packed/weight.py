"""The `weight` of a packed layer: a tensor that holds the matrix, and acts as the dense one.

The layers read its `packed_data` directly, so their own calls never dispatch through it. Somebody
else's product runs on the matrix too, and any other op expands the rows that it reads. One that
writes packs the result again, for every alias and view.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core import changes
from .._core.checks import has_values
from .._core.library import ops
from .contents import Contents
from .matrix import PackedMatrix
from .pickling import PickledMatrix
from .products import PRODUCTS, product
from .rotation import Rotation

REMEDY = "first make the layer dense with torch_cpuops.transformers.dequantize(model)"
_NO_MEMORY = "a packed layer's weight has no dense memory to point to or share: use weight.clone()"

aten = torch.ops.aten


@dataclass(eq=False)
class _Shared:
    """What a weight and its views have in place of a storage."""

    contents: Contents


def _note_change(old: Contents, new: Contents) -> None:
    if old.data is not new.data or old.signs is not new.signs:
        changes.note()


class PackedTensor(Tensor):
    """Its strides and offset are those of a view of the whole dense weight."""

    _shared: _Shared
    _is_hf_initialized = True  # or transformers would fill it with random values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shared: _Shared, like: Tensor) -> "PackedTensor":
        layout, data = (like.shape, like.stride(), like.storage_offset()), shared.contents.data
        self: Any = Tensor._make_wrapper_subclass(
            cls, *layout, dtype=like.dtype, device=data.device
        )
        self._shared = shared
        if has_values(data):
            with torch._C._DisableTorchDispatch():
                ops._refuse_pointer(self, _NO_MEMORY)
        return self

    @classmethod
    def parameter(cls, contents: Contents, dtype: torch.dtype | None) -> "PackedTensor":
        like = torch.empty(contents.shape, dtype=dtype, device="meta")
        if not like.is_floating_point():
            raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
        with torch.inference_mode(False):
            weight = cls(_Shared(contents), like)
        weight._is_param = True
        return weight

    @property
    def contents(self) -> Contents:
        return self._shared.contents

    @property
    def packed_data(self) -> Tensor:
        return self._shared.contents.data

    @property
    def signs(self) -> Tensor | None:
        return self._shared.contents.signs

    @property
    def matrix(self) -> PackedMatrix:
        contents = self._shared.contents
        return PackedMatrix(self.packed_data, contents.format, contents.out_features)

    @property
    def is_whole(self) -> bool:
        return self.shape == self.contents.shape and self.is_contiguous()

    def hold(self, contents: Contents, dtype: torch.dtype | None = None) -> None:
        """As assigning `data` does: the layers that share it stay tied, and views stay behind."""
        self._rebind(_Shared(contents), dtype or self.dtype)

    def _rebind(self, shared: _Shared, dtype: torch.dtype) -> None:
        _note_change(self.contents, contents := shared.contents)
        self._shared = shared
        if (dtype, contents.data.device, contents.shape) != (self.dtype, self.device, self.shape):
            # `swap_tensors` refuses a tensor that has views, or that a compiled graph has seen.
            torch._C._swap_tensor_impl(self, PackedTensor.parameter(contents, dtype))

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        """For `Module.to` and its like. Only the device concerns the bytes."""
        floats = convert(torch.empty(0, dtype=self.dtype, device=self.device))
        if not floats.is_floating_point():
            raise TypeError(f"a packed layer needs a floating-point dtype, got {floats.dtype}")

        def moved(tensor: Tensor) -> Tensor:
            is_cast = convert(tensor.new_empty(0)).dtype != tensor.dtype
            return tensor.to(floats.device) if is_cast else convert(tensor)

        self.hold(self._with_tensors(moved), floats.dtype)

    def _with_tensors(self, function: Callable[[Tensor], Tensor]) -> Contents:
        signs = None if self.signs is None else function(self.signs)
        return replace(self.contents, data=function(self.packed_data), signs=signs)

    def _span(self) -> tuple[int, int]:
        """The dense rows that it covers."""
        width, first = self.contents.row_size, int(self.storage_offset())
        last = first + sum(
            (n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True)
        )
        return first // width, last // width + 1

    def _values(self) -> Tensor:
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        contents, (first, last) = self.contents, self._span()
        offset = self.storage_offset() - first * contents.row_size
        return contents.expand(first, last, self.dtype).as_strided(
            self.shape, self.stride(), offset
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in PRODUCTS and (result := product(op, args, kwargs, cls)) is not None:
            return result
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode
            return result
        if op.is_view and isinstance(args[0], cls):
            return args[0]._views(op, args[1:], kwargs)
        if written := _written(op, args, kwargs):
            return _write(op, args, kwargs, written)
        if (indices := _looked_up(op, args)) is not None:
            return args[0].contents.rows(indices, args[0].dtype)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return op(*args, **kwargs)

    def _views(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        whole = torch.empty(self.contents.shape, dtype=self.dtype, device="meta")
        like = whole.as_strided(self.shape, self.stride(), self.storage_offset())

        def view(like: Tensor) -> Tensor:
            if like.dtype != self.dtype or like.is_neg():
                raise RuntimeError(_NO_MEMORY)
            with torch.inference_mode(self.is_inference()):  # a view must be of its base's kind
                return PackedTensor(self._shared, like)

        result = op(like, *args, **kwargs)
        return view(result) if isinstance(result, Tensor) else [view(each) for each in result]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """A compiled model's guards call this for each weight on each call, so it is kept quick."""
        held = self._shared.contents
        names = ["packed_data"] if held.signs is None else ["packed_data", "signs"]
        form = held.format, held.out_features, held.block_size, held.column_grid, held.kernel_size
        return names, (*form, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], rest: Any, shape: Any, strides: Any) -> Tensor:
        format, outputs, block_size, grid, kernel_size, dtype, offset = rest
        data, signs = inner["packed_data"], inner.get("signs")
        contents = Contents(data, format, outputs, signs, block_size, grid, kernel_size=kernel_size)
        like = torch.empty(contents.shape, dtype=dtype, device="meta")
        return PackedTensor(_Shared(contents), like.as_strided(shape, strides, offset))

    def _stable_hash_for_caching(self) -> str:
        """Its part of the key of a compiled graph. Without this, torch warns."""
        names, rest = self.__tensor_flatten__()
        tensors = self, *(getattr(self, name) for name in names)
        return repr([rest, *((x.shape, x.stride(), x.dtype, x.device) for x in tensors)])

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not self.is_whole or values.shape != self.shape or not values.is_floating_point():
            raise RuntimeError(
                f"a packed layer's weight takes floats of its shape, {list(self.shape)}, got "
                f"{values.dtype} of {list(values.shape)}. To resize it, {REMEDY}"
            )
        if isinstance(values, PackedTensor):
            if values.is_whole and values.contents.column_grid == self.contents.column_grid:
                return self._rebind(values._shared, values.dtype)
            values = values.clone()
        self.convert(lambda tensor: tensor.to(values.device))
        # A cast, as in `weight.data = weight.data.float()`, changes no value.
        if values.dtype == self.dtype or values.is_meta or not self.to(values.dtype).equal(values):
            self.hold(self.contents.rewritten(values.detach().contiguous()))
        return self.hold(self.contents, values.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value:
            raise RuntimeError(
                "a packed layer's weight is frozen, so it cannot learn. Put an adapter on it, "
                f"leave it out with quantize's skip, or {REMEDY}"
            )
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> "PackedTensor":
        self.requires_grad = requires_grad
        return self

    def share_memory_(self) -> "PackedTensor":
        self._with_tensors(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self.packed_data.is_shared()

    def data_ptr(self) -> NoReturn:
        raise NotImplementedError(_NO_MEMORY)  # which tells peft not to compare addresses

    def __setitem__(self, index: Any, value: Any) -> None:
        # torch 2.16 copies a tensor of no axes into one element through their pointers.
        is_scalar = isinstance(value, Tensor) and value.dim() == 0
        super().__setitem__(index, value[None] if is_scalar else value)

    # torch does none of these for a tensor without memory.
    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_whole:
            return self.clone().__reduce_ex__(protocol)
        held = self.contents
        rest = held.signs, held.block_size, held.column_grid, self.dtype, held.kernel_size
        return _unpickle, (PickledMatrix.of(held.matrix), *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_whole:
            return self.clone()
        contents = self._with_tensors(lambda tensor: copy.deepcopy(tensor, memo))
        return PackedTensor.parameter(contents, self.dtype)

    def __format__(self, spec: str) -> str:
        return format(self.clone() if spec else repr(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({self.contents.format}, shape={list(self.shape)}, dtype={self.dtype})"


def _looked_up(op: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The rows, if that is all that the op takes."""
    if op is aten.embedding.default:
        indices = args[1]
    elif op is aten.index.Tensor and len(args[1]) == 1:
        (indices,) = args[1]
    elif op is aten.index_select.default and args[1] == 0 and args[2].dim() == 1:
        indices = args[2]
    else:
        return None
    table = args[0]
    is_plain = isinstance(table, PackedTensor) and table.dim() == 2 and table.is_whole
    if not is_plain or indices.dtype not in (torch.int32, torch.int64):
        return None
    if op is aten.index.Tensor:
        indices = torch.where(indices < 0, indices + len(table), indices)
    return indices.to(table.device)


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[PackedTensor]:
    formals = op._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    is_collective = op.namespace == "c10d"  # whose schemas do not say what they write
    written = [given.get(formal.name) for formal in formals if formal.is_write or is_collective]
    return [tensor for tensor in tree_leaves(written) if isinstance(tensor, PackedTensor)]


def _write(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[PackedTensor]
) -> Any:
    reshapes = torch.Tag.inplace_view in op.tags
    if op is aten.detach_.default or (written[0].is_meta and not reshapes):
        return args[0]
    if reshapes or not has_values(written[0].packed_data):
        raise RuntimeError(f"a packed layer's weight cannot take {op} here: {REMEDY}")
    wholes = {w._shared: PackedTensor.parameter(w.contents, w.dtype)._values() for w in written}
    originals = {}

    def dense(tensor: PackedTensor) -> Tensor:
        if not any(tensor is each for each in written):
            return tensor._values()
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        view = wholes[tensor._shared].as_strided(*layout)
        originals[id(view)] = tensor, view
        return view

    args, kwargs = tree_map_only(PackedTensor, dense, (args, kwargs))
    result = op(*args, **kwargs)
    for work in tree_leaves(result) if op.namespace == "c10d" else ():
        if hasattr(work, "wait"):
            work.wait()
    if any(view.shape != tensor.shape for tensor, view in originals.values()):
        raise RuntimeError(f"{op} would resize a packed layer's weight: {REMEDY}")
    for shared, contents in [(s, s.contents.rewritten(values)) for s, values in wholes.items()]:
        _note_change(shared.contents, contents)
        shared.contents = contents
    return tree_map_only(Tensor, lambda x: originals.get(id(x), (x,))[0], result)


def _unpickle(
    matrix: PackedMatrix,
    signs: Any,
    block_size: int,
    column_grid: Any,
    dtype: torch.dtype,
    kernel_size: tuple[int, ...] = (),
) -> PackedTensor:
    contents = Contents(*matrix, column_grid=column_grid, kernel_size=kernel_size)
    rotation = None if signs is None else Rotation(block_size, signs)
    return PackedTensor.parameter(contents.rotated(rotation), dtype)


torch.serialization.add_safe_globals([_unpickle])
