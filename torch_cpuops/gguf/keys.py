"""The rows of a table that turns a file's keys into a transformers config, and back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._core.text import quoted
from .metadata import Metadata

Settings = dict[str, Any]  # the arguments of a config
Shapes = Mapping[str, tuple[int, ...]]  # by the tensor's name


@dataclass(frozen=True)
class Source:
    """A file's header. Keys are given without the architecture's name."""

    name: str
    metadata: Metadata
    tensors: Shapes
    claimed: Collection[str] = ()  # the keys that its table has rows for

    def key(self, suffix: str) -> str:
        return f"{self.name}.{suffix}"

    def get(self, suffix: str, default: object = None) -> Any:
        return self.metadata.get(self.key(suffix), default)

    def integer(self, suffix: str, low: int, high: int, default: int | None = None) -> int:
        return self.metadata.integer(self.key(suffix), low, high, default)

    def number(self, suffix: str, above: float, default: float | None = None) -> float:
        return self.metadata.number(self.key(suffix), above, default)

    def flag(self, suffix: str, default: bool = False) -> bool:
        return self.metadata.flag(self.key(suffix), default)

    def per_layer(self, suffix: str, layers: int) -> list[int]:
        return self.metadata.per_layer(self.key(suffix), layers)

    def each_layer(self, suffix: str, layers: int, high: int) -> list[int]:
        """Positive integers, from a key that has one for each layer, or one for all."""
        if not isinstance(self.get(suffix), list):
            return layers * [self.integer(suffix, 1, high)]
        key, values = self.key(suffix), self.per_layer(suffix, layers)
        return [Metadata({key: value}).integer(key, 1, high) for value in values]

    def check_divides(self, divisor_suffix: str, divisor: int, suffix: str, value: int) -> None:
        if value % divisor:
            raise ValueError(
                f"key '{self.key(suffix)}' is {value}, "
                f"not a multiple of '{self.key(divisor_suffix)}' ({divisor})"
            )


class Row(NamedTuple):
    """`write` need refuse nothing: what it gives is read back, and compared with the config."""

    names: tuple[str, ...]  # its keys, which `neutral` then leaves alone
    read: Callable[[Source, Settings], Settings]  # given the settings of the rows before it
    write: Callable[[Any], dict[str, Any]] = lambda config: {}


class SettingTensor(NamedTuple):
    """A tensor that is part of the config. `write` gives None where the file needs none."""

    read: Callable[[Settings, str, Tensor], Settings]  # given its name; returns all settings
    write: Callable[[Any], Tensor | None]


def integer(key: str, field: str, high: int, default: int | None = None, low: int = 1) -> Row:
    return _one_key(key, field, int, lambda file: file.integer(key, low, high, default))


def number(key: str, field: str, default: float | None = None) -> Row:
    """A positive one."""
    return _one_key(key, field, float, lambda file: file.number(key, 0, default))


def flag(key: str, field: str, default: bool = False) -> Row:
    return _one_key(key, field, bool, lambda file: file.flag(key, default))


def fixed(**fields: Any) -> Row:
    """What llama.cpp takes for granted in this architecture."""
    return Row((), lambda file, settings: fields)


def neutral(allowed: Mapping[str, tuple[object, ...]]) -> Row:
    """Refuses keys that no other row reads, unless their values ask for no arithmetic."""

    def read(file: Source, settings: Settings) -> Settings:
        for key, values in allowed.items():
            if key not in file.claimed and (value := file.get(key, values[0])) not in values:
                raise ValueError(
                    f"key '{file.key(key)}' is {quoted(value)}, which is not supported"
                )
        return {}

    return Row((), read)


def _one_key(key: str, field: str, kind: type, read: Callable[[Source], Any]) -> Row:
    return Row(
        (key,),
        lambda file, settings: {field: read(file)},
        lambda config: {key: kind(getattr(config, field) or 0)},
    )
