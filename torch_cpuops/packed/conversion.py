"""The one walk that swaps a model's dense layers for packed ones.

It first examines every layer, and whatever can go wrong does so there, with nothing changed. Then
it packs and swaps one layer at a time, so that each dense weight is freed before the next is read.
"""

import ctypes
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._core.fusing import runs_own_code
from .contents import Contents
from .finite import is_finite
from .kinds import Blocks, Kind, kind_of_dense
from .matrix import PackedMatrix, pack
from .module import PackedModule
from .subclasses import rebind_hooks
from .ties import tie_shared_matrices
from .weight import PackedTensor

Packer = Callable[[Any], PackedMatrix]
# From a matrix's name, the matrix, and whether its rows are looked up, to what will pack it without
# fail. It raises a ValueError that says why, if the layer is to be left.
Planner = Callable[[str, Tensor, bool], Packer]


@dataclass(eq=False)
class Job:
    """One layer, which may have several names."""

    layer: Any
    kind: Kind
    names: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Hashable] = field(default_factory=dict)  # equal for matrices that are tied
    refusal: str | None = None
    weights: dict[str, PackedTensor] = field(default_factory=dict)  # once they are packed


def replace_layers(
    model: nn.Module, kinds: Sequence[Kind], plan: Planner, skip: Sequence[str], activations: str
) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the layers that were packed, and why each other one was left."""
    jobs = find_jobs(model, kinds)
    packers = examine(model, jobs, plan, skip, activations)
    replaced = [name for job in jobs if job.refusal is None for name in job.names]
    left = {name: job.refusal for job in jobs if job.refusal is not None for name in job.names}
    groups = _tied_groups([job for job in jobs if job.refusal is None])
    del jobs  # which would keep every dense weight alive
    try:
        while groups:
            pack_weights(groups[0], packers)
            swap(model, groups.popleft())
            return_freed_memory()
    finally:  # What an interrupt leaves is a whole model, which another call finishes.
        tie_shared_matrices(model)
    return replaced, left


def skip_patterns(skip: Iterable[str]) -> tuple[str, ...]:
    is_many = isinstance(skip, Iterable) and not isinstance(skip, str)
    patterns = tuple(skip) if is_many else (skip,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold patterns of names, such as '*.wo', got {pattern!r}")
    return cast(tuple[str, ...], patterns)


def check_is_container(model: nn.Module) -> None:
    is_recurrent = isinstance(model, nn.RNNBase | nn.RNNCellBase)  # these are models by themselves
    if next(model.children(), None) is None and not is_recurrent:
        raise ValueError(
            "model is one layer, which cannot replace itself: put it in an nn.Sequential"
        )


def put_layer(model: nn.Module, name: str, layer: nn.Module) -> None:
    """The one way in which this package swaps a module of somebody's model."""
    if name:
        model.set_submodule(name, layer)
    else:  # The caller holds this one, so it changes in place.
        model.__class__, model.__dict__ = type(layer), vars(layer)
        rebind_hooks(model)


def examine(
    model: nn.Module, jobs: list[Job], plan: Planner, skip: Sequence[str], activations: str
) -> dict[Hashable, Packer]:
    """Gives each job its settings or its refusal, and returns what packs each place's matrix."""
    patterns = skip_patterns(skip)
    for job in jobs:
        with _noting_refusal(job):
            _check_replaceable(job, patterns)
            for name in job.names:
                job.kind.check_owner(_owner(model, name))
            job.settings = job.kind.examine(job.layer)
            job.places = {n: _place(job, m) for n, m in job.kind.matrices(job.layer).items()}
        if "activations" in job.kind.packed.settings:
            job.settings.setdefault("activations", activations)

    tables = {place for job in jobs if job.kind.is_table for place in job.places.values()}
    packers: dict[Hashable, Packer] = {}
    for job in jobs:
        matrices = job.kind.matrices(job.layer) if job.places else {}
        if not all(map(_is_finite, matrices.values())):
            raise ValueError(
                f"{job.names[0] or 'the model'} has a weight that is NaN or infinite, which cannot "
                "be packed. Mend it, or name the layer in skip"
            )
        with _noting_refusal(job):
            for name, matrix in matrices.items():
                if (place := job.places[name]) not in packers:
                    path, is_table = f"{job.names[0]}.{name}", place in tables
                    packers[place] = (
                        _repack if isinstance(matrix, Blocks) else plan(path, matrix, is_table)
                    )

    _leave_read_children(jobs)
    return packers


def find_jobs(model: nn.Module, kinds: Sequence[Kind]) -> list[Job]:
    jobs: dict[nn.Module, Job] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if (kind := kind_of_dense(module, kinds)) is not None:
            jobs.setdefault(module, Job(module, kind)).names.append(name)
    if model in jobs:
        check_is_container(model)
    return list(jobs.values())


def _owner(model: nn.Module, name: str) -> nn.Module:
    """The nearest module around a layer that is more than a container."""
    owner = model.get_submodule(name := name.rpartition(".")[0])
    is_container = type(owner) in (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    return _owner(model, name) if is_container and name else owner


def _leave_read_children(jobs: list[Job]) -> None:
    left = (job for job in jobs if job.refusal is not None)
    read = {getattr(job.layer, name, None) for job in left for name in job.kind.read_children}
    for job in jobs:
        if job.refusal is None and job.layer in read:
            job.refusal = "its parent is left, and reads its weight directly"


@contextmanager
def _noting_refusal(job: Job) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as refusal:
        job.refusal = str(refusal)


def _check_replaceable(job: Job, skipped: Sequence[str]) -> None:
    if any(fnmatchcase(name, pattern) for name in job.names for pattern in skipped):
        raise ValueError("it was skipped")
    if not runs_own_code(job.layer, for_good=True):
        raise ValueError("it has hooks or a replaced forward, which would be lost")
    if any(each.is_meta and each.dim() > 1 for each in job.layer.parameters(recurse=False)):
        raise ValueError("its weights are on the meta device")


def _place(job: Job, matrix: Tensor | Blocks) -> Hashable:
    view = matrix.blocks if isinstance(matrix, Blocks) else matrix
    owned = {each.untyped_storage().data_ptr() for each in job.layer.parameters(recurse=False)}
    if view.untyped_storage().data_ptr() not in owned:  # a temporary, whose address will be reused
        return object()
    return view.device, view.data_ptr(), view.shape, view.stride(), view.dtype


def _is_finite(matrix: Tensor | Blocks) -> bool:
    if isinstance(matrix, Blocks):
        return is_finite(matrix.blocks, matrix.format)
    if matrix.numel() == 0 or not matrix.is_floating_point() or matrix.element_size() < 2:
        return True  # No format takes the last two.
    values = matrix.detach()
    return bool(torch.stack([values.amin(), values.amax()]).isfinite().all())  # with no copy


def _repack(matrix: Blocks) -> PackedMatrix:
    return pack(matrix.blocks, matrix.format)


def _tied_groups(jobs: list[Job]) -> deque[list[Job]]:
    """Layers that share a matrix are swapped together. Each group is in the model's order."""
    leaders = list(range(len(jobs)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            index = leaders[index]
        return index

    owners: dict[Hashable, int] = {}
    for index, job in enumerate(jobs):
        for place in job.places.values():
            leaders[leader(index)] = leader(owners.setdefault(place, index))
    groups: dict[int, list[Job]] = {}
    for index, job in enumerate(jobs):
        groups.setdefault(leader(index), []).append(job)
    return deque(groups.values())


def pack_weights(group: list[Job], packers: dict[Hashable, Packer]) -> None:
    packed: dict[Hashable, PackedMatrix] = {}
    for job in group:
        for name, matrix in job.kind.matrices(job.layer).items():
            if (place := job.places[name]) not in packed:
                packed[place] = packers.pop(place)(matrix)
            job.weights[name] = PackedTensor.parameter(Contents(*packed[place]), matrix.dtype)


def swap(model: nn.Module, group: list[Job]) -> None:
    layers = []
    for job in group:
        layer = job.kind.build(job.layer, job.weights, **job.settings)
        for part in set(layer.modules()) - set(job.layer.modules()):
            part.training = job.layer.training
            if isinstance(part, PackedModule):
                part.replaces_dense = True
        layers += [(name, layer) for name in job.names]
    for name, layer in layers:
        put_layer(model, name, layer)


def return_freed_memory() -> None:
    """glibc keeps freed blocks of under 32 MB, so the process would not shrink."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
