"""Checks that a modeling file's delta rule and convolutions compute what ours do."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...fla import BY_STOCK_NAME, RULES
from ...graph import NotEquivalent, close, failure_means, noise
from ..releases import without_warnings

_WITHOUT_EFFECT = {"self", "kwargs", "chunk_size"}


@functools.cache
def verify(name: str, stock: Callable[..., Any]) -> None:
    """Raises `NotEquivalent` unless the function that we have under `name` equals `stock`."""
    native = BY_STOCK_NAME[name]
    # With the `kernels` package installed, these functions are wrapped in modules.
    arguments = inspect.signature(getattr(stock, "forward", stock)).parameters
    unknown = set(arguments) - set(inspect.signature(native).parameters) - _WITHOUT_EFFECT
    if unknown:
        raise NotEquivalent(f"its {name} has unknown arguments: {', '.join(sorted(unknown))}")

    trial: Callable[[Callable[..., Any]], Iterator[Tensor]]
    if name in RULES:
        trial = functools.partial(_try_rule, per_channel="kimi" in name)
    else:
        trial = _try_cached_conv if name == "causal_conv1d_forward" else _try_dilated_conv
    with failure_means(f"its {name} does not run as in the tested releases"), without_warnings():
        results = []
        for function in (stock, native):
            torch.default_generator.manual_seed(0)
            results.append(list(trial(function)))
        if not all(close(theirs, mine, slack=1e-4) for theirs, mine in zip(*results, strict=True)):
            raise NotEquivalent(f"its {name} gives other values than the kernel")


def _try_rule(rule: Callable[..., Any], per_channel: bool) -> Iterator[Tensor]:
    batch, tokens, heads, key_size, value_size = 2, 5, 4, 8, 6
    key_heads = heads if per_channel else heads // 2
    for normalise, state in ((True, None), (False, noise(batch, heads, key_size, value_size))):
        query, key = 0.3 * noise(2, batch, tokens, key_heads, key_size)
        key[:, 0] *= 1e-3  # small enough to show the epsilon of the L2 norm
        value = noise(batch, tokens, heads, value_size)
        g = -noise(batch, tokens, heads, *([key_size] if per_channel else [])).abs()
        g[0, 3] = -7.0  # below the lower bound that some models put on the decay
        beta = 2 * noise(batch, tokens, heads).sigmoid()
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalise}
        yield from rule(query, key, value, g=g, beta=beta, initial_state=state, **options)


def _try_cached_conv(conv: Callable[..., Tensor]) -> Iterator[Tensor]:
    from transformers.cache_utils import Cache, LinearAttentionLayer

    conv1d = nn.Conv1d(6, 6, 4, groups=6, padding=3, dtype=torch.float32)
    yield conv(conv1d, 30 * noise(2, 6, 5), None, 0, activation=None)
    for recording in (False, True):
        cache: Any = Cache(layers=[LinearAttentionLayer()])
        if recording:
            cache.activate_past_recording()
        for tokens in (2, 1, 5, 1):
            yield conv(conv1d, noise(2, 6, tokens), cache, 0, activation="silu")
            yield cache.get_conv_state(0).clone()
            yield torch.as_tensor(cache.layers[0].get_seq_length(), dtype=torch.float32)


def _try_dilated_conv(conv: Callable[..., Tensor]) -> Iterator[Tensor]:
    yield conv(30 * noise(2, 6, 12), noise(6, 4), noise(6), activation="silu", dilation=3)
