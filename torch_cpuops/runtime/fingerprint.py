"""Tells whether a model still computes what it did."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .protocols import Cache, Chunk, Plan


class Fingerprint:
    """A write through `.data` leaves no version, so it also looks at values.

    Those are two tokens' logits, and the embedding of each token that it is told of, since a write
    to one row moves no other token's logits.
    """

    def __init__(self, plan: Plan, scratch: Cache) -> None:
        self.logits = _bytes(plan.step([Chunk([1, 0], scratch)])).tobytes()
        self._signature, self._marks = plan.signature, _marks(plan)
        self._rows: dict[tuple[int, int], int] = {}  # by table and token

    def fits(self, plan: Plan, tokens: Iterable[int]) -> bool:
        if not (plan.repeatable_length and plan.signature is self._signature):
            return False
        distinct = list(set(tokens))
        for index, table in enumerate(plan.embeddings if distinct else ()):
            for token, row in zip(distinct, _bytes(table.detach()[distinct]), strict=True):
                if self._rows.setdefault((index, token), digest := zlib.crc32(row)) != digest:
                    return False
        return _marks(plan) == self._marks


def _marks(plan: Plan) -> list[object]:
    digests: list[object] = [zlib.crc32(_bytes(x.detach())) for x in plan.position_tables]
    # A new tensor may get a freed one's address, but not its storage.
    return digests + [
        (StorageWeakRef(x.untyped_storage()), x.data_ptr(), x.is_inference() or x._version)
        for x in plan.constants
    ]


def _bytes(x: Tensor) -> Any:
    return x.contiguous().view(torch.uint8).numpy()
