"""Which of a packed matrix's rows and blocks one rank holds."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from ..packed import R8, R8_RUN, blocks_shape, describe


@dataclass(frozen=True)
class Share:
    """`own` is where DTensor would cut the dense matrix. A cut may fall inside a block, or inside
    a rotation's run, and the saved blocks may be cut elsewhere. What is `held` covers all that.
    """

    mesh: DeviceMesh
    axis: int
    shape: tuple[int, int]  # of the whole matrix
    format: str
    rotation_block_size: int

    @property
    def own(self) -> range:
        return self._chunk(self.shape[self.axis])

    @property
    def held(self) -> range:
        size, own, saved = self.shape[self.axis], self.own, self._saved
        if self.axis == 0:
            return range(min(own.start, saved.start, size), min(max(own.stop, saved.stop), size))
        block = R8_RUN if self.format == R8 else describe(self.format).block_weights
        step, lead = max(block, self.rotation_block_size), self._bytes(0)
        step_bytes, steps = self._bytes(step) - lead, max(size // step, 1)  # the last has any rest
        first = min(own.start // step, max(saved.start - lead, 0) // step_bytes, steps - 1)
        last = max(-(-own.stop // step), -((lead - saved.stop) // step_bytes))
        return range(first * step, last * step if last < steps else size)

    @property
    def margins(self) -> tuple[int, int]:
        """What it holds of its neighbours', before and after its own."""
        own, held = self.own, self.held
        return own.start - held.start, held.stop - own.stop

    def places(self, device: torch.device) -> Tensor:
        """Of the held blocks, along the axis of the whole matrix's."""
        held = self.held
        if self.axis == 0:  # R8's last row is for all
            runs = (held.start, held.stop), (self.shape[0], self._blocks_shape[0])
        else:  # and so are its scales
            runs = (0, self._bytes(0)), (self._bytes(held.start), self._bytes(held.stop))
        return torch.cat([torch.arange(*run, device=device) for run in runs])

    def join(self, held: Tensor) -> DTensor:
        """The whole matrix's blocks, from the held ones, without communication."""
        first, saved = self.held.start, self._saved
        skipped = first if self.axis == 0 else self._bytes(first) - self._bytes(0)
        local = held.narrow(self.axis, saved.start - skipped, len(saved))
        return self.as_shard(local.contiguous(), self.axis, self._blocks_shape[self.axis])

    def as_shard(self, local: Tensor, axis: int, whole_size: int) -> DTensor:
        """Unlike `from_local` by itself, this allows shards of different sizes."""
        shape = list(local.shape)
        shape[axis] = whole_size
        whole = local.new_empty(shape, device="meta")
        placements = [Shard(axis % local.dim())]
        return DTensor.from_local(
            local, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )

    def _chunk(self, size: int) -> range:
        length = -(-size // self.mesh.size())
        start = min(length * self.mesh.get_local_rank(), size)
        return range(start, min(start + length, size))

    @property
    def _blocks_shape(self) -> tuple[int, int]:
        return blocks_shape(self.format, *self.shape)

    @property
    def _saved(self) -> range:
        return self._chunk(self._blocks_shape[self.axis])

    def _bytes(self, columns: int) -> int:
        return blocks_shape(self.format, 0, columns)[1]
