"""Which of a packed matrix's rows and blocks one rank holds."""

from dataclasses import dataclass

from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from ..packed import describe


@dataclass(frozen=True)
class Share:
    """`own` is where DTensor would cut the dense matrix. A cut may fall inside a block, or inside
    a rotation's run, so the columns that are `held` reach to the ends of those.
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
    def held_columns(self) -> range:
        if self.axis == 0:
            return range(self.shape[1])
        step = max(describe(self.format).block_weights, self.rotation_block_size)
        step_bytes = self._bytes(step)
        own, saved = self.own, self._chunk(self._bytes(self.shape[1]))
        first = min(own.start // step, saved.start // step_bytes)
        last = max(-(-own.stop // step), -(-saved.stop // step_bytes))
        return range(first * step, last * step)

    def cut(self, blocks: Tensor) -> Tensor:
        """The held blocks, from the whole matrix's."""
        if self.axis == 0:
            return blocks[self.own.start : self.own.stop]
        held = self.held_columns
        return blocks[:, self._bytes(held.start) : self._bytes(held.stop)]

    def join(self, held: Tensor) -> DTensor:
        """The whole matrix's blocks, from the held ones, without communication."""
        shape = self.shape[0], self._bytes(self.shape[1])
        if self.axis == 1:
            saved = self._chunk(shape[1])
            held = held.narrow(1, saved.start - self._bytes(self.held_columns.start), len(saved))
        return self.as_shard(held.contiguous(), self.axis, shape[self.axis])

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

    def _bytes(self, columns: int) -> int:
        block = describe(self.format)
        return columns // block.block_weights * block.block_bytes
