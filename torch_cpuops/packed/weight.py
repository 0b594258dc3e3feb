"""The `weight` of a packed layer, for code that expects an `nn.Linear` or an `nn.Embedding`.

It is no parameter, so state dicts, optimizers and `.to()` never meet it.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from . import functions
from .module import PackedModule


def _refuse_change() -> NoReturn:
    raise RuntimeError(
        "a packed layer's weight is frozen. To merge an adapter into it, or to change it, "
        "first make the layers dense with torch_cpuops.transformers.dequantize(model)"
    )


class FrozenWeight(Tensor):
    """Holds no values: each op that reads it calls `decode`. An op that would write it raises."""

    decode: Callable[[], Tensor]
    _is_hf_initialized = True  # or transformers would fill it with random values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, decode: Callable[[], Tensor], like: Tensor, device: torch.device
    ) -> "FrozenWeight":
        layout = like.shape, like.stride(), like.storage_offset()
        weight: Any = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
        weight.decode = decode
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        formals = op._schema.arguments
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        written = [given.get(formal.name) for formal in formals if formal.is_write]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            _refuse_change()
        if op is torch.ops.aten.detach.default:
            return args[0]._view(args[0].decode, args[0])
        dense_args, dense_kwargs = tree_map_only(cls, lambda w: w.decode(), (args, kwargs))
        result = op(*dense_args, **dense_kwargs)
        if not (op.is_view and isinstance(args[0], cls)):
            return result

        # A write to a view of the expanded copy would be lost without a word.
        def frozen(view: Tensor) -> Tensor:
            is_view = torch._C._is_alias_of(view, dense_args[0])  # type: ignore[attr-defined]
            return args[0]._view(lambda: view, view) if is_view else view

        return tree_map_only(Tensor, frozen, result)

    def _view(self, decode: Callable[[], Tensor], like: Tensor) -> "FrozenWeight":
        with torch.inference_mode(self.is_inference()):  # a view must be of its base's kind
            return FrozenWeight(decode, like, self.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            _refuse_change()
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> "FrozenWeight":
        self.requires_grad = requires_grad
        return self

    # torch does none of these for a tensor without memory.
    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight(shape={list(self.shape)}, dtype={self.dtype})"


class WeightedModule(PackedModule):
    """A packed layer that stands for a dense one with a `weight`."""

    _is_hf_initialized = True  # or transformers would zero its bias

    @property
    def weight(self) -> Tensor:
        """The dense layer's weight, read-only. Each op on it expands the matrix anew."""
        if torch.compiler.is_compiling():  # which drops the expansion if no op reads it
            return self._dense_weight()
        shape = self._rows, self.matrix.in_features
        like = torch.empty(shape, dtype=self._weight_dtype(), device="meta")
        return FrozenWeight(self._dense_weight, like, self.packed_data.device)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        # peft gives a layer its own weight back when it takes an adapter off.
        if not (isinstance(value, FrozenWeight) and value.decode == self._dense_weight):
            _refuse_change()

    def _weight_dtype(self) -> torch.dtype:
        return torch.float32

    def _dense_weight(self) -> Tensor:
        rows = torch.arange(self._rows, device=self.packed_data.device)
        like = rows.new_empty(0, dtype=self._weight_dtype())
        return functions.embedding(rows, self.matrix, like, self.signs, self.block_size)

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.Module would try to register a parameter, and never reach the setter.
        (object if name == "weight" else nn.Module).__setattr__(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedModule:
        if _is_copied_for_training():
            raise ValueError(
                "peft's modules_to_save, which includes a task's head, names a packed layer, and "
                "that cannot learn. Keep it dense, as quantize(model, skip=[name]) does, or make "
                "it a LoRA target"
            )
        return super().__deepcopy__(memo)

    def reset_parameters(self) -> None:
        """Does nothing: the matrix is frozen, and the bias belongs with it."""


def _is_copied_for_training() -> bool:
    """peft would find no parameter in its copy and say nothing. Only the call stack tells."""
    return any(
        frame.f_globals.get("__name__", "").startswith("peft.")
        and type(frame.f_locals.get("self")).__name__ == "ModulesToSaveWrapper"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
