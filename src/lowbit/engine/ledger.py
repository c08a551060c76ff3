"""Who holds which block of a cache of fixed size, and which prefixes the blocks contain."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile


class Ledger:
    """Blocks are numbers. A full block may be published under a key that stands for all the tokens up to its end."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # the last one freed goes first, so that few pages are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # published but not held, the longest unused first
        self._keys: dict[int, bytes] = {}
        self._blocks: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the leading keys that are published."""
        return [self._blocks[key] for key in takewhile(self._blocks.__contains__, keys)]

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def share(self, block: int) -> int:
        self._idle.pop(block, None)
        self._holders[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        if self._blocks.setdefault(key, block) == block:
            self._keys[block] = key

    def release(self, blocks: list[int]) -> None:
        """A sequence's blocks, in order. Its end is forgotten first, being of no use without its start."""
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
