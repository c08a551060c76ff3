"""The paged KV cache. It grows a block at a time, and a sequence's blocks are freed when it is collected."""

from contextlib import nullcontext

import torch
from torch import Tensor

from lowbit.backends import Backend
from lowbit.backends.operations import BLOCK_SIZE, BlockTable, CacheShape


class BlockPool:
    def __init__(self, backend: Backend, shape: CacheShape) -> None:
        self.backend, self.shape = backend, shape
        self._spare: list[Tensor] = []

    def take(self) -> Tensor:
        try:
            return self._spare.pop()
        except IndexError:
            pass
        try:
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
                return self.backend.new_block(self.shape)
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                f"{self.backend.device} has no room for more of the KV cache. Use a smaller batch or fewer tokens, or "
                "free some memory. The model is unharmed."
            ) from error

    def slab(self, count: int) -> tuple[Tensor, ...]:
        """Blocks in one allocation, for a holder that keeps them all. Host memory costs nothing until it is used."""
        block = self.take()
        return self.backend.zeros((count, *block.shape), block.dtype).unbind()

    def give_back(self, block: Tensor) -> None:
        if (len(self._spare) + 1) * block.nbytes <= self.backend.spare_cache_bytes:
            self._spare.append(block)


class Sequence:
    """The keys and values of one sequence's `length` tokens."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool, self.length, self.table = pool, 0, BlockTable()
        self._shared = 0  # this many leading blocks may belong to other sequences too, and are read-only

    def __del__(self) -> None:
        for block in self.table.blocks[self._shared :]:
            self.pool.give_back(block)

    def reserve(self, count: int) -> None:
        """Make the next `count` slots writable."""
        blocks, first = self.table.blocks, self.length // BLOCK_SIZE
        if first < self._shared:  # only after `crop`
            blocks = (*blocks[:first], self.pool.take().copy_(blocks[first]))
            self.table, self._shared = self.pool.backend.block_table(blocks), first
        missing = -(-(self.length + count) // BLOCK_SIZE) - len(blocks)
        if missing > 0:
            self.table = self.pool.backend.block_table((*blocks, *(self.pool.take() for _ in range(missing))))

    def crop(self, length: int) -> None:
        self.length = min(self.length, length)

    def fork(self) -> "Sequence":
        """A copy that shares the full blocks."""
        twin, full = Sequence(self.pool), self.length // BLOCK_SIZE
        tail = [self.pool.take().copy_(self.table.blocks[full])] if self.length % BLOCK_SIZE else []
        twin.table, twin.length, twin._shared = (
            self.pool.backend.block_table((*self.table.blocks[:full], *tail)),
            self.length,
            full,
        )
        self._shared = max(self._shared, full)
        return twin

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        """One layer's keys and values, each [kv_heads, length, head_dim]. The sequence is not empty."""
        blocks = torch.stack([block[layer] for block in self.table.blocks])
        keys, values = (x.transpose(0, 1).flatten(1, 2) for x in self.pool.backend.read_blocks(blocks, self.pool.shape))
        return keys[:, : self.length], values[:, : self.length]

    @staticmethod
    def holding(pool: BlockPool, layers: list[tuple[Tensor, Tensor]]) -> "Sequence":
        """The inverse of `read`, for all layers."""
        sequence, length = Sequence(pool), layers[0][0].shape[1]
        sequence.reserve(length)
        for layer, entries in enumerate(layers if length else ()):
            keys, values = (
                torch.nn.functional.pad(x, (0, 0, 0, -length % BLOCK_SIZE))
                .unflatten(1, (-1, BLOCK_SIZE))
                .transpose(0, 1)
                for x in entries
            )
            for block, encoded in zip(sequence.table.blocks, pool.backend.encode_blocks(keys, values, pool.shape)):
                block[layer] = encoded
        sequence.length = length
        return sequence


class Lease(Sequence):
    """A sequence in blocks that a scheduler deals out."""

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self._numbers: list[int] = []

    def __del__(self) -> None:
        pass

    def hold(self, slab: tuple[Tensor, ...], numbers: list[int], length: int) -> None:
        if numbers != self._numbers:
            self.table, self._numbers = self.pool.backend.block_table(tuple(slab[n] for n in numbers)), list(numbers)
        self.length = length

    def reserve(self, count: int) -> None:
        assert self.length + count <= len(self._numbers) * BLOCK_SIZE
