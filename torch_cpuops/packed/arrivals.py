"""The walk of `conversion`, for a model on the meta device whose weights arrive one by one.

A layer is packed as soon as its weights are there. It then waits with hollow weights,
since whoever loads the model expects its own layers until the end. Whatever is refused or unusual
stays dense, for the walk over the whole model to judge.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .conversion import Job, Planner, examine, find_jobs, pack_weights, return_freed_memory, swap
from .kinds import Kind
from .ties import tie_shared_matrices


@dataclass(eq=False)
class _Group:
    """Layers with the same weights."""

    jobs: list[Job]
    aliases: list[list[str]]  # for each weight, all its names in the model
    expected: set[str] = field(default_factory=set)
    arrived: dict[str, Tensor] = field(default_factory=dict)


class Arrivals:
    def __init__(
        self,
        model: nn.Module,
        kinds: Sequence[Kind],
        plan: Planner,
        skip: Sequence[str],
        activations: str,
    ) -> None:
        """Weights that will be tied must be so already."""
        self._model, self._options = model, (plan, skip, activations)
        groups = _groups(model, find_jobs(model, kinds))
        self._awaited = {name: g for g in groups for names in g.aliases for name in names}
        self._packed: list[Job] = []

    def __contains__(self, name: str) -> bool:
        return name in self._awaited

    def expect(self, name: str) -> None:
        """A checkpoint may hold a tied weight under several names, and with different values."""
        self._awaited[name].expected.add(name)

    def receive(self, name: str, value: Tensor) -> dict[str, Tensor]:
        """Returns the parameters that now stand for this weight and for earlier ones, if any."""
        group = self._awaited.pop(name, None)
        if group is None or value.shape != self._model.get_parameter(name).shape:
            return {}
        arrived = group.arrived
        arrived[name] = value
        copies = [[arrived[each] for each in names if each in arrived] for names in group.aliases]
        if not all(copies) or group.expected - arrived.keys():
            return {}
        group.arrived = {}
        if not all(torch.equal(first, other) for first, *others in copies for other in others):
            return {}
        _hold(group, weights := [first for first, *_ in copies])
        if self._pack(group.jobs):
            rank = max(each.dim() for each in weights)  # Experts' biases have less, and stay.
            _hold(group, [_hollow(each) if each.dim() == rank else each for each in weights])
            return_freed_memory()
        return {each: self._model.get_parameter(each) for each in arrived}

    def swap(self) -> None:
        """Puts the packed layers in the model."""
        swap(self._model, self._packed)
        tie_shared_matrices(self._model)
        self._awaited, self._packed = {}, []

    def _pack(self, jobs: list[Job]) -> bool:
        try:
            packers = examine(self._model, jobs, *self._options)
        except ValueError:
            return False
        if any(job.refusal is not None for job in jobs):
            return False
        pack_weights(jobs, packers)
        self._packed += jobs
        return True


def _groups(model: nn.Module, jobs: list[Job]) -> list[_Group]:
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[id(parameter)].append(name)
    # Whether these are packed depends on their parents.
    read = {getattr(job.layer, name, None) for job in jobs for name in job.kind.read_children}
    sharers: dict[tuple[int, ...], list[Job]] = defaultdict(list)
    for job in (job for job in jobs if job.layer not in read):
        weights = (getattr(job.layer, name, None) for name in job.kind.weight_names(job.layer))
        sharers[tuple(map(id, weights))].append(job)
    groups = [_Group(jobs, [aliases[each] for each in key]) for key, jobs in sharers.items()]
    return [group for group in groups if _has_its_weights_alone(group)]


def _has_its_weights_alone(group: _Group) -> bool:
    count = sum(len(job.names) for job in group.jobs)
    return all(len(names) == count for names in group.aliases)


def _hollow(weight: Tensor) -> Tensor:
    """One number. On the meta device, it would make the model seem to be there."""
    return weight.new_zeros(()).expand(weight.shape)


def _hold(group: _Group, values: list[Tensor]) -> None:
    weights = [nn.Parameter(value, value.is_floating_point()) for value in values]
    for job in group.jobs:
        for name, weight in zip(job.kind.weight_names(job.layer), weights, strict=True):
            setattr(job.layer, name, weight)
