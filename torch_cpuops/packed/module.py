"""What layers with packed weights share: how they hold them, move them, save them and load them."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._core import changes
from .._core.custom_op import CustomOp
from .._core.wrapping import wrap
from . import functions, state_dicts
from .contents import Contents
from .formats import TERNARY, describe
from .matrix import PackedMatrix, blocks_shape, pack, unpack
from .rotation import Rotation
from .weight import REMEDY, PackedTensor


def zero_matrix(
    rows: int, columns: int, format: str, device: torch.device | str | None
) -> PackedMatrix:
    block = describe(format)
    if rows < 0 or columns < 0 or columns % block.block_weights:
        raise ValueError(
            f"a packed matrix needs a multiple of {block.block_weights} input features, "
            f"got {rows} x {columns}"
        )
    count, size = blocks_shape(format, rows, columns)
    return pack(torch.zeros(size, dtype=torch.uint8, device=device).expand(count, -1), format)


class PackedModule(CustomOp):
    # The packed parameters, and what their keys start with in a state dict.
    weight_prefixes: dict[str, str] = {}  # noqa: RUF012
    settings: ClassVar[tuple[str, ...]] = ()  # the attributes that a saved folder keeps
    dense_subclass: ClassVar[type | None] = None  # somebody's class, which this one derives from
    _is_hf_initialized = True  # or transformers would zero its bias
    replaces_dense = False  # in a model whose class builds a dense layer there

    def __init__(self) -> None:
        nn.Module.__init__(self)  # not that of a dense base class, which would allocate a weight

    def packed_weight(self, name: str = "weight") -> PackedTensor:
        weight = self._parameters.get(name)
        if not isinstance(weight, PackedTensor):
            raise TypeError(f"a dense tensor has been swapped in for this packed layer's {name}")
        return weight

    @property
    def packed_weights(self) -> dict[str, PackedTensor]:
        parameters: dict[str, Any] = self._parameters
        return {n: w for n, w in parameters.items() if isinstance(w, PackedTensor)}

    def expanded_bytes(self) -> int:
        """Of any dense copy that it keeps once it has run."""
        return 0

    @property
    def dense_weight_name(self) -> str | None:
        """A parameter of the layer that it stands for, which this one does not save."""
        return next(iter(self.weight_prefixes), None)

    def register_parameter(self, name: str, param: Any) -> None:
        old: Any = self._parameters.get(name)
        if name in self.weight_prefixes and old is not None and param is not old:
            if _is_replicated(param):  # as a plain packed matrix counts
                old.data = param.to_local()
                return
            if not (isinstance(param, PackedTensor) and param.is_whole):
                raise RuntimeError(
                    f"a packed layer's {name} cannot be replaced by a dense one. Write to it, as "
                    f"with {name}.copy_(values), or {REMEDY}"
                )
            layouts = [(list(w.shape), w.contents.column_grid) for w in (old, param)]
            if layouts[0] != layouts[1]:
                raise ValueError(f"{name} has the shape and order {layouts[0]}, got {layouts[1]}")
            changes.note()
        if isinstance(param, PackedTensor):  # accelerate's `init_empty_weights` would rebuild it
            self._parameters[name] = param  # type: ignore[assignment]
        else:
            super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        rest = nn.Module()  # torch's own method would expand the packed ones
        rest._modules, rest._buffers = self._modules, self._buffers
        for name, parameter in self._parameters.items():
            if isinstance(parameter, PackedTensor):
                parameter.convert(fn)
            else:
                rest._parameters[name] = parameter
        self._parameters.update(rest._apply(fn, recurse)._parameters)
        return self

    def _stored_blocks(self, name: str) -> Tensor:
        return unpack(self.packed_weight(name).matrix)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        entries: dict[str, Any] = {}
        super()._save_to_state_dict(entries, "", keep_vars)
        for name, start in self.weight_prefixes.items():
            if isinstance(weight := self._parameters.get(name), PackedTensor):
                del entries[name]
                matrix = state_dicts.matrix_entries(
                    self._stored_blocks(name), weight.contents.format
                )
                rotation = state_dicts.rotation_entries(weight.signs, weight.contents.block_size)
                destination.update({prefix + start + key: x for key, x in matrix.items()})
                entries |= {start + key: x for key, x in rotation.items()}
        destination.update({prefix + key: x for key, x in entries.items()})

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
        rest = {key: x for key, x in state_dict.items() if not is_placeholder(x)}
        assign, load = local_metadata.get("assign_to_params_buffers", False), error_msgs
        for name, start in self.weight_prefixes.items():
            weight, key = self._parameters.get(name), f"{prefix}{start}blocks"
            if not isinstance(weight, PackedTensor):  # as after `torch.nn.utils.prune`
                continue
            if rest.get(prefix + name) is weight:  # torch.distributed fills in the model's own
                del rest[prefix + name]
            entries = {
                each: rest.pop(prefix + start + each, None) for each in state_dicts.STATE_KEYS
            }
            try:
                new = state_dicts.stored_contents(weight.contents, entries, assign)
                if entries["blocks"] is not None:
                    self._parameters[name] = state_dicts.adopt(weight, new, assign, load)
                elif prefix + name in rest:
                    values = rest.pop(key := prefix + name)
                    new = self._with_dense(new, values)
                    self._parameters[name] = state_dicts.adopt_dense(weight, new, values, load)
                else:
                    weight.hold(new)
                    if state_dicts.loaded_earlier(weight, load) is None:
                        missing_keys.append(key)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{key}: {error}")
                return
        missing: list[str] = []
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys += [k for k in missing if k.removeprefix(prefix) not in self.weight_prefixes]

    def _with_dense(self, contents: Contents, values: Tensor) -> Contents:
        if values.shape != contents.shape or not values.is_floating_point():
            raise ValueError(
                f"expected floats of shape {list(contents.shape)}, "
                f"got {values.dtype} of {list(values.shape)}"
            )
        if contents.data.is_meta:
            raise ValueError("a packed layer on the meta device loads only blocks")
        return contents.rewritten(values.detach().to(contents.data.device))


def _set_gradients(stock: Callable[..., Any], model: nn.Module, requires_grad: bool = True) -> Any:
    """Unfreezing a model leaves its packed weights frozen. Only a weight itself refuses."""
    parameters = list(model.parameters())
    if not any(isinstance(parameter, PackedTensor) for parameter in parameters):
        return stock(model, requires_grad)
    for parameter in parameters:
        parameter.requires_grad_(requires_grad and not isinstance(parameter, PackedTensor))
    return model


wrap(nn.Module, "requires_grad_", _set_gradients)


def _is_replicated(value: Any) -> bool:
    """Whether it is a DTensor that every rank has whole."""
    return hasattr(value, "placements") and all(each.is_replicate() for each in value.placements)


def is_placeholder(value: Any) -> bool:
    """A saved folder has one under a dense weight's name, to stop a stock model."""
    return isinstance(value, Tensor) and value.dtype is torch.uint8 and value.shape == (0,)


class WeightedModule(PackedModule):
    """A packed layer that stands for a dense one with a `weight`."""

    weight: Any
    weight_prefixes = {"weight": ""}  # noqa: RUF012
    _takes_input_by_name = True

    def _hold_matrix(
        self, matrix: PackedMatrix, rotation: Rotation | None, dtype: torch.dtype | None
    ) -> None:
        self._hold(Contents.of(matrix, rotation), dtype)

    def _hold(self, contents: Contents, dtype: torch.dtype | None) -> None:
        self._parameters["weight"] = PackedTensor.parameter(contents, dtype)  # type: ignore[assignment]

    @property
    def matrix(self) -> PackedMatrix:
        """The matrix itself, not a copy."""
        return self.packed_weight().matrix

    @property
    def packed_data(self) -> Tensor:
        return self.packed_weight().packed_data

    @property
    def format(self) -> str:
        return self.packed_weight().contents.format

    @property
    def blocks(self) -> Tensor:
        """A copy of the matrix, as GGUF's blocks."""
        return self._stored_blocks("weight")

    @blocks.setter
    def blocks(self, _: Tensor) -> None:
        # Or torch.func.functional_call with a state dict would silently keep the old matrix.
        raise ValueError("blocks cannot be assigned: use load_state_dict, or swap weight")

    @property
    def signs(self) -> Tensor | None:
        return self.packed_weight().signs

    @property
    def block_size(self) -> int:
        return self.packed_weight().contents.block_size

    @property
    def rotation(self) -> Rotation | None:
        return None if self.signs is None else Rotation(self.block_size, self.signs)

    @rotation.setter
    def rotation(self, rotation: Rotation | None) -> None:
        self._hold(self.packed_weight().contents.rotated(rotation), self.weight.dtype)

    def _look_up(self, indices: Tensor) -> Tensor:
        weight = self.packed_weight()
        rotation = weight.signs, weight.contents.block_size
        return functions.embedding(indices, weight.matrix, weight, *rotation)

    def _packing_repr(self) -> str:
        weight = self._parameters.get("weight")
        is_named = isinstance(weight, PackedTensor) and self.format != TERNARY
        return f", format={self.format!r}" if is_named else ""

    def reset_parameters(self) -> None:
        """Does nothing: the matrix is a trained one, and the bias belongs with it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "packed_data" in self._buffers:
            weight = weight_from_buffers(self)
            self._parameters = {"weight": weight, **self._parameters}  # type: ignore[dict-item]


def weight_from_buffers(layer: Any) -> PackedTensor:
    """Takes the weight out of an unpickled layer that kept its parts as buffers."""
    own, buffers = vars(layer), layer._buffers
    matrix = PackedMatrix(buffers["packed_data"].data, own.pop("format", "PQ2_0"), own.pop("_rows"))
    heads = (
        (own["key_heads"], own["value_heads"] // own["key_heads"]) if "key_heads" in own else None
    )
    contents = Contents(*matrix, buffers["signs"], own.pop("block_size"), heads)
    like = buffers.get("dtype_carrier", layer._parameters.get("bias"))
    for name in buffers.keys() & {"packed_data", "signs", "dtype_carrier"}:
        delattr(layer, name)
    return PackedTensor.parameter(contents, torch.float32 if like is None else like.dtype)
