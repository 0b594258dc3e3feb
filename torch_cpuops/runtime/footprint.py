"""The most memory that a model's cache takes at a length."""

from .advancing import TOKENS_PER_STEP
from .conversation import tensors_in
from .protocols import Cache, Chunk, Plan
from .rooms import Rooms, most_capacity

_COPIES = 4  # of the states and windows: a turn's own, one from before a draft, and two snapshots


class Footprint:
    def __init__(self, plan: Plan, scratch: Cache) -> None:
        sizes = []
        for _ in range(2):
            plan.step([Chunk([0], scratch)])
            others = [layer for layer in scratch.layers if not isinstance(layer, Rooms)]
            sizes.append(sum(x.nbytes for x in tensors_in(others)))
        self._token = sizes[1] - sizes[0]
        self._states = sizes[0] - self._token
        self._windows: dict[int, int] = {}  # a token's bytes, by the window
        for layer in scratch.layers:
            if isinstance(layer, Rooms) and layer.length:
                token = sum(room[:, :, 0].nbytes for room in layer.rooms)
                if layer.window:
                    self._windows[layer.window] = self._windows.get(layer.window, 0) + token
                else:
                    self._token += token

    def __call__(self, length: int, copies: int = _COPIES) -> int:
        copied = self._states
        for window, token in self._windows.items():
            copied += token * most_capacity(min(length, window + TOKENS_PER_STEP))
        return self._token * most_capacity(length) + copies * copied
