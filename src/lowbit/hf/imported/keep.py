"""Pack a model's imported weights, with their own codes wherever our kernels can hold those."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from lowbit.backends.base import CHUNK
from lowbit.formats import STEP, Codes, hold, pad_columns
from lowbit.hf.calibrate import check_finite
from lowbit.hf.imported.pieces import Quantized
from lowbit.hf.packed import PackedWeight, Storage, install
from lowbit.hf.stored import Stored
from lowbit.hf.targets import Target


def matrices_of(weight: Tensor) -> list[list[Quantized]]:
    """Each matrix's pieces, or nothing if another tool did not quantize all of this weight along its rows."""
    if not isinstance(weight, Stored) or weight.contents.flipped:
        return []
    found = [[piece for piece in pieces if isinstance(piece, Quantized)] for pieces in weight.contents.matrices]
    return found if list(map(len, found)) == list(map(len, weight.contents.matrices)) else []


def fewest_bits(model: nn.Module) -> int | None:
    """Of the model's imported weights, if it has any."""
    stored = [x.contents for x in model.parameters() if isinstance(x, Stored)]
    pieces = [piece for contents in stored for piece in contents.matrices[0]]
    return min((piece.bits for piece in pieces if isinstance(piece, Quantized)), default=None)


def keep(targets: Sequence[Target], device: torch.device, dtype: torch.dtype | None, note: str) -> None:
    """Install weights that read the same input, in one matrix if their codes allow. `note` is for the report."""
    decoded = [_decode(target) for target in targets]
    if len(targets) == 2:  # a gate and its projection, which the fast path needs in one matrix
        bits = max(codes[0].bits for codes, _ in decoded)
        decoded = [([_widen(part, bits) for part in codes], loss) for codes, loss in decoded]
    do_stack = all(codes[0].stacks_with(decoded[0][0][0]) for codes, _ in decoded)
    for members in [range(len(targets))] if do_stack else [range(i, i + 1) for i in range(len(targets))]:
        storage = Storage.of(hold([codes for i in members for codes in decoded[i][0]]), device)
        for part, (target, (_, loss)) in enumerate((targets[i], decoded[i]) for i in members):
            weight = PackedWeight(storage, None if target.weight.ndim == 3 else part, dtype or target.parameter.dtype)
            weight.note = loss or note
            for place in target.places:
                install(place.owner, place.name, weight, place.flipped)


def _decode(target: Target) -> tuple[list[Codes], str]:
    """The codes of each matrix, and a note if they had to be rounded again."""
    matrices = matrices_of(target.weight)
    pieces, note = [piece for matrix in matrices for piece in matrix], ""
    samples = [piece.decode(slice(1)) for piece in pieces]
    if all(isinstance(x, Codes) and isinstance(samples[0], Codes) and _joins(x, samples[0]) for x in samples):
        chunks = [[piece.decode(rows) for piece, rows in _chunks(matrix)] for matrix in matrices]
    else:
        bits = 6 if max(piece.bits for piece in pieces) <= 4 else 8
        chunks = [[_round(piece[rows], bits) for piece, rows in _chunks(matrix)] for matrix in matrices]
        kinds = " with ".join(sorted({piece.kind for piece in pieces}))
        note = f"rounded again to {bits} bits, as the kernels cannot hold their {kinds} codes"
    joined = [_join(matrix) for matrix in chunks]  # type: ignore[arg-type]
    for terms in (x for codes in joined for x in (codes.scales, codes.offsets) if x is not None):
        check_finite(target.places[0].tensor_name, terms)
    return joined, note


def _widen(codes: Codes, bits: int) -> Codes:
    shift = 2 ** (bits - 1) - 2 ** (codes.bits - 1)
    return replace(codes, codes=codes.codes + shift, bits=bits) if shift else codes


def _chunks(pieces: list[Quantized]) -> Iterator[tuple[Quantized, slice]]:
    for piece in pieces:
        step = max(1, CHUNK // piece.shape[1])
        yield from ((piece, slice(start, start + step)) for start in range(0, piece.shape[0], step))


def _joins(codes: Codes, other: Codes) -> bool:
    same_terms = codes.group_size == other.group_size and (codes.offsets is None) == (other.offsets is None)
    return same_terms and codes.stacks_with(other)


def _join(chunks: list[Codes]) -> Codes:
    names = [name for name in ("codes", "scales", "offsets") if getattr(chunks[0], name) is not None]
    return replace(chunks[0], **{name: torch.cat([getattr(chunk, name) for chunk in chunks]) for name in names})  # type: ignore[arg-type]


def _round(values: Tensor, bits: int) -> Codes:
    """With a float16 scale for each 32 weights, which puts the largest on the lowest code."""
    columns, middle = values.shape[1], 1 << (bits - 1)
    groups = pad_columns(values).unflatten(1, (-1, STEP))[:, : -(-columns // STEP)]
    lowest, highest = groups.aminmax(dim=-1)
    scales = (torch.where(-lowest > highest, lowest, highest) / -middle).half().float()
    codes = (groups / scales[..., None]).nan_to_num_(0).round_().clamp_(-middle, middle - 1).add_(middle)
    return Codes(codes.to(torch.uint8).flatten(1)[:, :columns], bits, STEP, scales)
