"""How a dense module keeps its experts, and so how packed ones load its state dict."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .quantizers import quantize
from .rounding import FINE
from .state_dicts import matrix_entries


@dataclass(frozen=True)
class DenseExperts:
    has_gate: bool
    is_transposed: bool
    is_interleaved: bool
    is_swapped: bool = False  # up comes before the gate

    @property
    def names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    def parts(self, first: Tensor, down: Tensor) -> dict[str, Tensor]:
        """Of the two matrices or their biases, with the outputs on axis 1."""
        if self.is_transposed and first.dim() == 3:
            first, down = first.mT, down.mT
        if not self.has_gate:
            return {"up": first, "down": down}
        halves = (first[:, ::2], first[:, 1::2]) if self.is_interleaved else first.chunk(2, 1)
        gate, up = reversed(halves) if self.is_swapped else halves
        return {"gate": gate, "up": up, "down": down}

    def pack_entries(self, state_dict: dict[str, Any], prefix: str) -> None:
        for end in ("", "_bias"):
            keys = [prefix + name + end for name in self.names]
            if not all(
                isinstance(state_dict.get(key), Tensor) and state_dict[key].dim() > 1
                for key in keys
            ):
                continue
            for part, dense in self.parts(*map(state_dict.pop, keys)).items():
                if end:
                    state_dict[f"{prefix}{part}_bias"] = dense.contiguous()
                    continue
                blocks = quantize(dense.flatten(0, 1), FINE).unflatten(0, dense.shape[:2])
                entries = matrix_entries(blocks, FINE).items()
                state_dict.update({f"{prefix}{part}_proj.{key}": x for key, x in entries})
