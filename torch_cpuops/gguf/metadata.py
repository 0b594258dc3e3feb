"""A file's key-value pairs, read with their types and ranges checked."""

from typing import Any, TypeVar

from .._core.text import quoted

T = TypeVar("T")

MAX_INT32 = (1 << 31) - 1
_FLOAT32_MAX = 3.4e38


class Metadata(dict[str, Any]):
    """Each accessor raises a ValueError that names the key. Without a default, it is required."""

    def integer(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self._typed(key, (int,), "an integer", default)
        if not low <= value <= high:
            raise ValueError(f"key {quoted(key)} is {value}; expected {low} to {high}")
        return value

    def number(self, key: str, above: float, default: float | None = None) -> float:
        value = self._typed(key, (int, float), "a number", default)
        if not above < value < _FLOAT32_MAX:
            raise ValueError(f"key {quoted(key)} is {value}; expected a finite number over {above}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._typed(key, (bool,), "true or false", default)

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, (str,), "a string", default)

    def choice(self, key: str, supported: tuple[str, ...], default: str | None = None) -> str:
        value = self.text(key, default)
        if value not in supported:
            raise ValueError(
                f"key {quoted(key)} is {quoted(value)}, which is not supported; "
                f"expected {' or '.join(supported)}"
            )
        return value

    def array(self, key: str, of: type[T], default: list[T] | None = None) -> list[T]:
        values = self._typed(key, (list,), f"an array of {of.__name__}", default)
        if values and type(values[0]) is not of:  # GGUF arrays hold one type.
            found = type(values[0]).__name__
            raise ValueError(f"key {quoted(key)} is an array of {found}; expected {of.__name__}")
        return values

    def per_layer(self, key: str, layers: int) -> list[int]:
        """Integers or flags. Any further ones are for layers that are not loaded."""
        values = self._typed(key, (list,), "an array", None)
        if len(values) < layers or not isinstance(values[0], int):
            raise ValueError(f"key {quoted(key)} must hold integers or flags for {layers} layers")
        return values[:layers]

    def refuse_unknown(self, prefix: str, known: set[str]) -> None:
        """For keys that change the arithmetic, where ignoring one would give wrong numbers."""
        for key in self:
            if key.startswith(prefix) and key not in known:
                raise ValueError(
                    f"key {quoted(key)} is unknown, and may change what the model computes"
                )

    def _typed(self, key: str, types: tuple[type, ...], expected: str, default: object) -> Any:
        value = self.get(key, default)
        if value is None:
            raise ValueError(f"key {quoted(key)} is missing")
        if type(value) not in types:
            raise ValueError(f"key {quoted(key)} is {quoted(value)}; expected {expected}")
        return value
