"""Sizes that notice when Python tests them, since it may then do otherwise on a longer call."""

from typing import Any

import torch

from .tape import Region


class Length(int):
    region: Region

    __hash__ = int.__hash__


def watched(sizes: Any, of_the_call: set[int], region: Region) -> Any:
    """A size or a shape, with a `Length` for each number that is `of_the_call`."""
    if isinstance(sizes, torch.Size):
        return torch.Size([watched(size, of_the_call, region) for size in sizes])
    return _length(sizes, region) if sizes in of_the_call else sizes


def _length(size: int, region: Region) -> Length:
    length = Length(size)
    length.region = region
    return length


def _telling(name: str) -> Any:
    def tell(self: Length, other: Any) -> Any:
        if type(other) in (int, float):
            self.region.liberty = "what it computes may depend on the shape of the call"
        return getattr(int, name)(self, other)

    return tell


def _arithmetic(name: str) -> Any:
    def compute(self: Length, other: Any) -> Any:
        result = getattr(int, name)(self, other)
        return _length(result, self.region) if type(result) is int else result

    return compute


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "truediv", "rtruediv", "pow"):
    setattr(Length, f"__{_name}__", _telling(f"__{_name}__"))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "mod"):
    setattr(Length, f"__{_name}__", _arithmetic(f"__{_name}__"))
