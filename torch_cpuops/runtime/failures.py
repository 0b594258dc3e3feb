"""Keeps a cache that a step has left half way from being used again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .protocols import Cache
from .rooms import Rooms


@contextmanager
def voiding(caches: Sequence[Cache]) -> Iterator[None]:
    """Around a step. Only wrong arguments are known to be refused before a state is written."""
    lengths = [int(cache.get_seq_length()) for cache in caches]
    try:
        yield
    except BaseException as error:
        for cache, length in zip(caches, lengths, strict=True):
            if not (isinstance(error, TypeError | ValueError) and _is_at(cache, length)):
                void(cache)
        raise


def void(cache: Cache) -> None:
    """The cache refuses steps until it is reset. If it has no layer that could, it is emptied."""
    rooms = [layer for layer in cache.layers if isinstance(layer, Rooms)]
    for layer in rooms:
        layer.is_void = True
    if not rooms:
        cache.reset()


def _is_at(cache: Cache, length: int) -> bool:
    counting = [layer for layer in cache.layers if hasattr(layer, "get_seq_length")]
    return all(layer.get_seq_length() == length for layer in counting)
