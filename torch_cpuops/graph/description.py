"""Steps as the text that `cpuops::program` takes, and that exported programs store.

It is JSON: `[version, result, step, ...]`. A step is its name and then its fields, a `Span` or a
`Matrix` only its fields, and a weight `{"w": index}`, with a `"form"` if it has one. An infinite
number is `"inf"` or `"-inf"`. So a step's fields keep their order, and a new one needs a default.
Its quotes are single, since Inductor's C++ wrapper pastes it between double ones.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import cache, lru_cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from torch import Tensor

from . import steps as s
from .builder import rebuilt
from .constants import Constant

_VERSION = 1
_KINDS = s.Input, s.Join, s.Add, s.Multiply, s.Activate, s.Clamp, s.Norm, s.Project, s.Rotate
_STEPS = {kind.__name__: kind for kind in (*_KINDS, s.SelfAttend)}
_FORMS = "", "flat", "transposed"

_fields_of = cache(lambda kind: [*get_type_hints(kind).values()])


def describe(steps: Sequence[s.Step], result: s.Span) -> str:
    """In the steps, `Constant(index, form)` stands for the op's weight at that index."""
    named = [[type(step).__name__, *_encoded(step)] for step in steps]
    text = json.dumps([_VERSION, _encoded(result), *named], separators=(",", ":"), allow_nan=False)
    parse(text := text.replace('"', "'"))
    return text


def _encoded(value: Any) -> Any:
    if isinstance(value, Constant):
        return {"w": value.index} | ({"form": value.form} if value.form else {})
    if is_dataclass(value):
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        return [*map(_encoded, value)]
    return str(value) if isinstance(value, float) and math.isinf(value) else value


@lru_cache(256)
def parse(text: str) -> tuple[tuple[s.Step, ...], s.Span]:
    """The steps and their result. The native program checks that they fit together."""
    try:
        version, result, *named = json.loads(text.replace("'", '"'))
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"steps must be the text of a program, got {text[:60]!r}") from None
    if version != _VERSION:
        raise ValueError(
            f"steps must have version {_VERSION}, got {str(version)[:60]}; "
            "a later release of torch-cpuops may read them"
        )
    steps = tuple(_step(index, each) for index, each in enumerate(named))
    span = _decoded(result, s.Span)
    if span is _MISFIT or not 0 <= span.buffer < len(steps) or span.width < 1:
        raise ValueError(f"steps must give some columns of a step, got {str(result)[:60]}")
    return steps, span


def _step(index: int, named: Any) -> s.Step:
    match named:
        case [str(name), *fields] if name in _STEPS:
            if (step := _decoded(fields, _STEPS[name])) is not _MISFIT:
                return step
    raise ValueError(
        f"step {index} must be one of {', '.join(_STEPS)} with its fields, got {str(named)[:200]}"
    )


_MISFIT: Any = object()


def _decoded(value: Any, kind: Any) -> Any:
    """As a field of that type, or `_MISFIT`."""
    if isinstance(kind, UnionType):
        choices = (_decoded(value, each) for each in get_args(kind))
        return next((each for each in choices if each is not _MISFIT), _MISFIT)
    if kind is Tensor:
        match value:
            case {"w": int(index)} if index >= 0 and value.get("form", "") in _FORMS:
                return Constant(index, value.get("form", ""))
        return _MISFIT
    if type(value) is int and abs(value) >= 2**63:
        return _MISFIT
    if kind is float and (type(value) is int or value in ("inf", "-inf")):
        return float(value)
    if type(value) is not list:
        return value if type(value) is kind else _MISFIT
    if get_origin(kind) is tuple:
        return _built(lambda *items: items, value, get_args(kind)[:1] * len(value))
    is_record = isinstance(kind, type) and issubclass(kind, s.Step | s.Span | s.Matrix)
    return _built(kind, value, _fields_of(kind)) if is_record else _MISFIT


def _built(make: Callable[..., Any], values: list[Any], kinds: Sequence[Any]) -> Any:
    fields = [_decoded(value, kind) for value, kind in zip(values, kinds, strict=False)]
    try:
        return _MISFIT if _MISFIT in fields or len(values) > len(kinds) else make(*fields)
    except TypeError:  # too few
        return _MISFIT


def bound(steps: tuple[s.Step, ...], weights: Sequence[Tensor]) -> tuple[s.Step, ...]:
    """Parsed steps, with tensors in place of their constants."""

    def tensor(part: s.Span | Constant) -> s.Span | Tensor:
        if isinstance(part, s.Span):
            return part
        if part.index >= len(weights):
            raise ValueError(f"weights must have over {part.index} tensors, got {len(weights)}")
        return part.formed(weights[part.index])

    return rebuilt(steps, tensor)
