"""The paged cache, behind transformers' own `DynamicCache`.

The fast path swaps a cache's layers for ones that share a `Store`, so a caller's cache object is filled in place.
Cropping, reordering and copying stay paged. Reading or updating a layer's tensors turns the whole store into ordinary
tensors, and the next fast call pages them again.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lowbit.engine import BlockPool, Sequence
from lowbit.hf.families import Unsupported


class Store:
    """One sequence per row of the batch. The rows' padding is not stored."""

    def __init__(self, pool: BlockPool, sequences: list[Sequence], mask: Tensor, dtype: torch.dtype) -> None:
        self.pool, self.sequences, self.dtype = pool, sequences, dtype
        self.mask = mask  # bool [rows, columns] on the CPU: which of transformers' columns hold a stored token
        self.next_positions: list[int] = []  # per row, as the last forward call left them
        self.dense: list[list[Any]] | None = None  # per layer, keys and values, once they have been asked for

    def spill(self) -> list[list[Any]]:
        if self.dense is None:
            self.dense = [self._read(layer) for layer in range(self.pool.shape.layers)]
            self.sequences = []
        return self.dense

    def _read(self, layer: int) -> list[Tensor]:
        shape, device = self.pool.shape, self.pool.backend.device
        size = (len(self.mask), shape.kv_heads, self.mask.shape[1], shape.head_dim)
        dense = [torch.zeros(size, dtype=self.dtype, device=device) for _ in range(2)]
        for row, sequence in enumerate(self.sequences):
            for target, stored in zip(dense, sequence.read(layer) if sequence.length else ()):
                target[row][:, self.mask[row]] = stored.to(self.dtype)
        return dense

    def select(self, rows: list[int]) -> None:
        mask, old, taken = self.mask[rows], self.sequences, set()
        self.sequences = []
        for sequence in (old[row] for row in rows):
            self.sequences.append(sequence.fork() if sequence in taken else sequence)
            taken.add(sequence)
        self.mask = mask
        self.next_positions = self.next_positions and [self.next_positions[row] for row in rows]

    def crop(self, columns: int) -> None:
        self.mask = self.mask[:, :columns]
        for sequence, length in zip(self.sequences, self.mask.sum(1).tolist()):
            sequence.crop(length)

    def __deepcopy__(self, memo: dict) -> "Store":
        twin = Store(self.pool, [sequence.fork() for sequence in self.sequences], self.mask, self.dtype)
        twin.dense = self.dense and [[x if x is None else x.clone() for x in layer] for layer in self.dense]
        return twin


def _entry(place: int) -> property:
    def write(layer: "PagedLayer", value: Tensor | None) -> None:
        layer.store.spill()[layer.index][place] = value

    return property(lambda layer: layer.store.spill()[layer.index][place], write)


class PagedLayer(DynamicLayer):
    """A cache hands each change to all its layers in turn, so the first acts on the store and the rest do nothing."""

    keys, values = _entry(0), _entry(1)

    def __init__(self, store: Store, index: int) -> None:
        self.store, self.index = store, index
        self.is_initialized, self.dtype, self.device = True, store.dtype, store.pool.backend.device

    def get_seq_length(self) -> int:
        return self.store.mask.shape[1] if self.store.dense is None else super().get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        if self.store.dense is not None or tokens_to_remove > 0:  # what a positive count means depends on the version
            super().crop(tokens_to_remove)
        elif self.index == 0:
            self.store.crop(max(0, self.get_seq_length() + int(tokens_to_remove)))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.store.dense is not None:
            super().batch_select_indices(indices.to(self.device) if isinstance(indices, Tensor) else indices)
        elif self.index == 0:
            self.store.select(torch.arange(len(self.store.mask))[torch.as_tensor(indices).cpu()].tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.store.dense is not None:
            super().batch_repeat_interleave(repeats)
        elif self.index == 0:
            self.store.select([row for row in range(len(self.store.mask)) for _ in range(repeats)])

    def __deepcopy__(self, memo: dict) -> "PagedLayer":
        return PagedLayer(copy.deepcopy(self.store, memo), self.index)

    def __reduce__(self) -> tuple:
        return DynamicLayer, (), {**_state(self), "keys": self.keys, "values": self.values}


def _state(layer: PagedLayer) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in ("store", "index")}


def check_kind(cache: Any) -> None:
    kinds = (PagedLayer, DynamicLayer, DynamicSlidingWindowLayer)
    if type(cache) is not DynamicCache or cache.offloading or any(type(layer) not in kinds for layer in cache.layers):
        raise Unsupported(f"the call brought a {type(cache).__name__} that is not a plain DynamicCache")


def paged_store(cache: Any) -> Store | None:
    store = getattr(cache.layers[0], "store", None) if cache.layers else None
    is_whole = store is not None and all(getattr(layer, "store", None) is store for layer in cache.layers)
    return store if store is not None and is_whole and store.dense is None else None


def attach(cache: Any, pool: BlockPool, mask: Tensor, dtype: torch.dtype) -> Store:
    """The store behind `cache`, holding the past tokens that `mask` marks."""
    store = paged_store(cache)
    if store and (store.pool.backend, store.pool.shape) == (pool.backend, pool.shape) and torch.equal(store.mask, mask):
        store.dtype = dtype
        return store
    if mask.shape[1]:
        layers = _dense_layers(cache, pool, *mask.shape)
        sequences = [
            Sequence.holding(pool, [(keys[row][:, columns], values[row][:, columns]) for keys, values in layers])
            for row, columns in enumerate(mask)
        ]
    else:
        sequences = [Sequence(pool) for _ in mask]
    store = Store(pool, sequences, mask, dtype)
    cache.layers[:] = [PagedLayer(store, index) for index in range(pool.shape.layers)]
    return store


def _dense_layers(cache: Any, pool: BlockPool, rows: int, columns: int) -> list[tuple[Tensor, Tensor]]:
    shape = pool.shape
    if len(cache.layers) != shape.layers:
        raise ValueError(f"The cache has {len(cache.layers)} layers, but the model has {shape.layers}.")

    def whole(x: Tensor | None) -> Tensor:
        if x is None or x.ndim != 4 or (*x.shape[:2], x.shape[3]) != (rows, shape.kv_heads, shape.head_dim):
            raise ValueError(
                f"The cache holds {None if x is None else tuple(x.shape)}, but this call needs {rows} rows of "
                f"{shape.kv_heads} heads of {shape.head_dim}. Use a cache from the same model and batch, or a new one."
            )
        # A sliding layer has dropped its oldest tokens, which nothing attends to any more.
        return torch.nn.functional.pad(x.detach().to(pool.backend.device), (0, 0, columns - x.shape[2], 0))

    return [(whole(layer.keys), whole(layer.values)) for layer in cache.layers]
