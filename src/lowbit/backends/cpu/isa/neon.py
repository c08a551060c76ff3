"""Arm's NEON with `sdot`: Apple silicon, and Graviton from the second."""

from collections.abc import Mapping, Sequence

import torch

from lowbit.backends.cpu.isa.generic import Isa, Tile
from lowbit.backends.cpu.jit.language import (
    Value,
    by_parts,
    call,
    concatenate,
    constant,
    f16,
    f32,
    fence,
    i8,
    i16,
    i32,
    vector,
    void,
)


class Neon(Isa):
    name = "neon"
    features: tuple[str, ...] = ("neon", "dotprod")
    capability = "dot"  # as torch names it
    tile = Tile(6, 1)

    def is_usable(self, host: Mapping[str, bool]) -> bool:
        return bool(torch.cpu.get_capabilities().get(self.capability))  # LLVM does not look for these features

    def dot_pairs(self, sums: Value, a: Value, b: Value) -> Value:
        products = (a.view(i16).to(i32) * b.view(i16).to(i32)).split(4)
        pairs = zip(products[::2], products[1::2])
        return sums + concatenate([call("llvm.aarch64.neon.addp.v4i32", vector(i32, 4), *pair) for pair in pairs])

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return by_parts(
            4, "llvm.aarch64.neon.sdot.v4i32.v16i8", vector(i32, 4), sums, weights.view(i8), inputs.view(i8)
        )

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        registers = [constant([*table, *[0] * 8][at : at + 16] * 4, i8) for at in range(0, len(table), 16)]
        return by_parts(4, f"llvm.aarch64.neon.tbl{len(registers)}.v16i8", vector(i8, 16), *registers, indices)

    def from_float16(self, bits: Value) -> Value:
        return bits.view(f16).to(f32)

    def pin(self, sums: Sequence[Value]) -> None:
        fence("w", [quarter for vector in sums for quarter in vector.split(4)])

    def pause(self) -> None:
        call("llvm.aarch64.hint", void, constant(1, i32))  # yield
