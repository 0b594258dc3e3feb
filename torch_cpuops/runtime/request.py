"""What a caller asks of the engine, and what it gets."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch

from .sampling import Logprob, Sampling


class Constraint(Protocol):
    """Such as a grammar. It is told only of the answer's own tokens, and never of a draft."""

    def allowed(self) -> bytes:
        """Bit `t % 8` of byte `t // 8` is set if token `t` may come next."""

    def advance(self, token: int) -> None:
        """Takes each token but an end token."""

    def is_finished(self) -> bool: ...

    def forced(self) -> list[int]:
        """Tokens that are sure to come next. They serve only as a draft."""


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    end_tokens: Collection[int] = ()
    generator: torch.Generator | None = None
    key: Hashable = None  # prefixes are shared only under one
    constraint: Constraint | None = None
    top_logprobs: int | None = None  # the likeliest tokens to give beside each token's own
    scores_prompt: bool = False
    listener: Callable[["Request"], object] | None = None  # hears each token; true ends the answer

    # The engine writes these.
    tokens: list[int] = field(default_factory=list, init=False)  # with any end token
    logprobs: list[Logprob] = field(default_factory=list, init=False)
    prompt_logprobs: list[Logprob] = field(default_factory=list, init=False)  # of `prompt[1:]`
    reused: int = field(default=0, init=False)  # tokens of the prompt
    finish: Literal["stop", "length", "error", "cancelled"] | None = field(default=None, init=False)
    error: Exception | None = field(default=None, init=False)
