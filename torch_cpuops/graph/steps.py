"""The steps of a program. Step `i` writes buffer `i`: a row of float32 for each token.

The matcher writes these and `Program` runs them. A tensor in a step is read in place at each run,
in its own dtype, so a later write to it takes effect.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Span:
    """Some adjacent columns of an earlier step's buffer."""

    buffer: int
    first: int
    width: int


@dataclass(frozen=True)
class Matrix:
    """`[outputs, inputs]`, as the packed ops take it, or dense if it has no `format`."""

    data: Tensor
    format: str | None
    outputs: int
    activations: str = "float"
    signs: Tensor | None = None
    block_size: int = 0


class Step:
    pass


@dataclass(frozen=True)
class Input(Step):
    """The next of the matrices that the caller gives."""

    width: int


@dataclass(frozen=True)
class Embed(Step):
    """The tokens' rows of a table."""

    table: Matrix


@dataclass(frozen=True)
class Join(Step):
    """Spans side by side, each times its factor."""

    parts: tuple[Span, ...]
    factors: tuple[float, ...]


@dataclass(frozen=True)
class Add(Step):
    """`other` is as wide as `x`, or has one element."""

    x: Span
    other: Span | Tensor


@dataclass(frozen=True)
class Multiply(Step):
    """`other` is as wide as `x`, or has one element."""

    x: Span
    other: Span | Tensor


@dataclass(frozen=True)
class Activate(Step):
    """`curve(x)`, times `up` if there is one.

    The curves are those of `packed_mlp`, and `"relu"`, `"relu2"`, `"sigmoid"` and `"tanh"`, which
    is `beta * tanh(x / beta)`.
    """

    x: Span
    up: Span | None
    curve: str
    beta: float = 1.0
    linear_beta: float | None = None


@dataclass(frozen=True)
class Clamp(Step):
    x: Span
    low: float
    high: float


@dataclass(frozen=True)
class Norm(Step):
    """RMSNorm of each run of `size` columns. `weight` and `bias` are as long as a run or `x`."""

    x: Span
    size: int
    eps: float
    subtracts_mean: bool  # which makes it LayerNorm
    weight: Tensor | None
    zero_centered: bool  # the scale is `1 + weight`
    bias: Tensor | None


@dataclass(frozen=True)
class Project(Step):
    x: Span
    matrix: Matrix
    bias: Tensor | None = None


@dataclass(frozen=True)
class Rotate(Step):
    """`x * cos + partner * sin` on `cos.width` columns of each head, from its column `first`.

    A column's partner is its neighbour if `is_interleaved`, and otherwise half of those columns
    away. `sin` carries the signs. The head's other columns pass through.
    """

    x: Span
    size: int  # of a head
    first: int
    cos: Span
    sin: Span
    is_interleaved: bool


@dataclass(frozen=True)
class Store(Step):
    """Appends to a layer of the cache. It has no buffer."""

    keys: Span
    values: Span
    heads: int
    layer: int


@dataclass(frozen=True)
class Attend(Step):
    """Attention to all that a layer of the cache holds, once a `Store` has appended to it."""

    queries: Span
    heads: int
    layer: int
    scale: float
    window: int | None = None  # a token sees this many keys, with its own
    softcap: float | None = None  # scores become `softcap * tanh(score / softcap)`
    sinks: Tensor | None = None  # each head's score for one more key, whose value is zero
    is_causal: bool = True  # If not, a window reaches as far ahead as it does back.


@dataclass(frozen=True)
class SelfAttend(Step):
    """Attention of each sequence to its own rows, with no cache. Seeing no key gives zeros."""

    queries: Span
    keys: Span
    values: Span
    heads: int
    key_heads: int
    scale: float
    is_causal: bool
    is_masked: bool  # it sees only the keys that the call's mask shows


@dataclass(frozen=True)
class DeltaNet(Step):
    """What `delta_net_step` does between the projections, on the states in a layer of the cache."""

    qkv: Span
    z: Span
    a: Span
    b: Span
    conv_weight: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float
    state_shape: tuple[int, int, int]  # value heads, key size and value size
    layer: int


@dataclass(frozen=True)
class Route(Step):
    """Chooses each token's experts and their weights. Only `Experts` reads its buffer."""

    scores: Span
    top_k: int
    curve: str  # "softmax" over all the experts, or "sigmoid"
    renormalizes: bool  # the chosen weights, to a sum of 1
    scale: float = 1.0  # of the weights, after that
    expert_scales: Tensor | None = None  # likewise
    bias: Tensor | None = None  # added after the curve, for the choice alone
    groups: int = 1  # of adjacent experts, ranked by the sum of their best two
    kept_groups: int = 1


@dataclass(frozen=True)
class Experts(Step):
    x: Span
    route: int  # the step
    # Of `cpuops::packed_experts`, by name, apart from its input, indices and weights.
    arguments: tuple[tuple[str, Any], ...]
