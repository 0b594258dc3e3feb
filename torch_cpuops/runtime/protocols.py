"""What the runtime needs of a model and of its cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Cache(Protocol):
    # Attention layers are `Rooms`. Any other is known only by the tensors in its attributes.
    layers: list[Any]

    def get_seq_length(self) -> int: ...

    def reset(self) -> None: ...


class Chunk(NamedTuple):
    tokens: list[int]
    cache: Any
    kept: int = 1  # last tokens whose logits are wanted


class Plan(Protocol):
    @property
    def repeatable_length(self) -> int:
        """Up to which a token's states depend only on the weights and the tokens before it."""

    @property
    def signature(self) -> object:
        """Another object once the model computes something else."""

    @property
    def constants(self) -> Sequence[Tensor]:
        """The tensors that it reads."""

    @property
    def embeddings(self) -> Sequence[Tensor]:
        """The dense tables that it looks tokens up in."""

    @property
    def position_tables(self) -> Sequence[Tensor]:
        """Likewise, for positions."""

    def step(self, chunks: Sequence[Chunk]) -> Tensor:
        """Appends each chunk of tokens to its cache, and gives the kept logits, row after row."""
