"""Runs an op on DTensors: brings them to a split that `axes` allows, and calls it on the shards.

torch's `register_sharding` would not do. It refuses the plain zeros that autograd passes for an
unused final state, and would redistribute a state that the op is to write, losing the write.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .._core.library import ops
from .axes import AXES, HEADS, WHOLE, Arguments, Axes

_RESULTS = ("out", "final_state", "final_cell")
_GRADIENTS = ("grad", "grad_final_state", "grad_final_cell")


def register() -> None:
    for name in AXES:
        torch.library.register_torch_dispatch(getattr(ops, name).default, DTensor, _run)
    # In inference mode these reach DTensor before they have called their packed ops.
    for name in ("pq2_gemm", "pq2_project", "pq2_mlp", "pq2_embedding", "pq2_unpack"):
        torch.library.register_torch_dispatch(getattr(ops, name).default, DTensor, _decompose)


def _decompose(_kind: type, op: Any, _types: Any, args: tuple[Any, ...], _kwargs: Any) -> Any:
    return op.decompose(*args)


def _run(_kind: type, op: Any, _types: Any, args: tuple[Any, ...], _kwargs: Any) -> Any:
    schema = op._schema
    arguments = {
        argument.name: args[position] if position < len(args) else argument.default_value
        for position, argument in enumerate(schema.arguments)
    }
    mesh = _mesh_of(arguments)
    with _disable_current_modes():  # On the whole shapes, so that all ranks raise or none does.
        wholes = op(*tree_map_only(Tensor, _on_meta, args))
    written = [argument.name for argument in schema.arguments if argument.is_write]
    split = _Split(mesh, AXES[op.overloadpacket.__name__](arguments), arguments, written)
    shards = op(*(split.shard(name, value) for name, value in arguments.items()))

    names = [result.name or _RESULTS[i] for i, result in enumerate(schema.returns)]
    if len(names) > 1:
        return tuple(map(split.join, names, shards, wholes))
    return tree_map(partial(split.join, names[0]), shards, wholes) if names else None


def _mesh_of(arguments: Arguments) -> DeviceMesh:
    """Integers, such as packed bytes and `cu_seqlens`, may be plain: they count as replicated."""
    mesh = next(x.device_mesh for x in tree_leaves(arguments) if isinstance(x, DTensor))
    for name, value in arguments.items():
        for x in tree_leaves(value):
            if isinstance(x, DTensor):
                if x.device_mesh != mesh:
                    raise ValueError(f"{name} must be on {mesh}, got {x.device_mesh}")
            elif isinstance(x, Tensor) and x.is_floating_point() and name not in _GRADIENTS:
                raise TypeError(f"{name} must be a DTensor, as other arguments are")
    return mesh


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


class _Split:
    """For each axis of the mesh, the axis of the op that it splits, or None."""

    def __init__(
        self, mesh: DeviceMesh, axes: Axes, arguments: Arguments, written: list[str]
    ) -> None:
        self.mesh, self.axes, self.arguments = mesh, axes, arguments
        # A written tensor cannot move. Otherwise the first sharded argument leads, gradients last.
        leaders = written or sorted(arguments, key=_GRADIENTS.__contains__)
        self.letters: list[str | None] = []
        for mesh_axis in range(mesh.ndim):
            self.letters.append(next(self._offers(leaders, mesh_axis), None))
        for name in written:
            if (placements := arguments[name].placements) != self._placements(name):
                raise ValueError(
                    f"{name} is written in place, so it must be split as the op can be, "
                    f"such as {self._placements(name)}, got {placements}"
                )

    def _offers(self, names: list[str], mesh_axis: int) -> Iterator[str]:
        for name in names:
            x = self.arguments[name]
            if isinstance(x, DTensor) and type(placement := x.placements[mesh_axis]) is Shard:
                letter = self._axes_of(name).ljust(x.dim(), WHOLE)[placement.dim]
                if letter != WHOLE and (letter != HEADS or self._heads_divide(mesh_axis)):
                    yield letter

    def _heads_divide(self, mesh_axis: int) -> bool:
        parts = self.mesh.size(mesh_axis)
        for earlier, letter in enumerate(self.letters):
            parts *= self.mesh.size(earlier) if letter == HEADS else 1
        return all(
            x.size(self._axes_of(name).index(HEADS)) % parts == 0
            for name, x in self.arguments.items()
            if x is not None and HEADS in self._axes_of(name)
        )

    def _axes_of(self, name: str) -> str:
        return self.axes.get("out" if name == "grad" else name.removeprefix("grad_"), "")

    def _placements(self, name: str, otherwise: type = Replicate) -> tuple[Placement, ...]:
        axes = self._axes_of(name)
        return tuple(
            Replicate()
            if letter is None
            else (Shard(axes.index(letter)) if letter in axes else otherwise())
            for letter in self.letters
        )

    def shard(self, name: str, value: Any) -> Any:
        placements = self._placements(name)

        def local(x: Tensor) -> Tensor:
            if not isinstance(x, DTensor):
                x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
            # Not `to_local`, which is for code above autograd.
            moved = x if x.placements == placements else x.redistribute(placements=placements)
            return moved._local_tensor

        return tree_map_only(Tensor, local, value)

    def join(self, name: str, shard: Tensor, whole: Tensor) -> DTensor:
        """The gradient of an argument that each rank had whole is the sum of the ranks'."""
        is_absent = self.arguments.get(name.removeprefix("grad_"), whole) is None
        placements = self._placements("") if is_absent else self._placements(name, Partial)
        # The convolution keeps its input's order in memory, which a redistribution may change.
        shard = shard.contiguous() if whole.is_contiguous() else shard.mT.contiguous().mT
        return DTensor.from_local(
            shard, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )
