"""Limits on each element, however they are spelled."""

import math

import torch
from torch import Tensor

from ..builder import Builder
from ..islands import Island
from ..probes import HUGE, magnitudes
from ..steps import Clamp
from ..tape import Value
from .curves import pointwise_sources


def match_clamp(builder: Builder, value: Value) -> Tensor | None:
    probe = magnitudes()
    for x in reversed(pointwise_sources(value)):
        found = Island([value], [x]).run({x: probe})
        if found is None:
            continue
        low, high = (
            end if abs(end) < HUGE else end * math.inf for end in map(float, found[0].aminmax())
        )
        if low < high and torch.equal(found[0], probe.clamp(low, high)):
            places = builder.places(x)
            return builder.result(Clamp(builder.span(places), low, high), places)
    return None
