"""What a library of models adds to a recording: where its attention and its cache become leaves."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor

from .recorder import Recorder


class Seams(Protocol):
    def adjust(self, module: Any) -> None:
        """Prepares a module of the twin."""

    def is_idle(self, hook: Any) -> bool:
        """Whether the hook does nothing in the calls that a program serves."""

    def registered(self, classes: Iterable[type]) -> list[Any]:
        """The functions that modules of these classes may find in a registry."""

    def functions(self) -> Iterable[tuple[Any, str]]:
        """Others that they reach beyond their own files, by holder and name."""

    def logits(
        self, model: Any, recorder: Recorder, past: int, tokens: Tensor, positions: Tensor
    ) -> Tensor:
        """Calls the twin, as if its cache had `past` tokens."""
