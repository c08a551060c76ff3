"""AVX2: Intel from Haswell, AMD from Zen."""

from collections.abc import Sequence
from functools import partial

from lowbit.backends.cpu.isa.generic import Isa, Tile
from lowbit.backends.cpu.jit.language import (
    Value,
    by_parts,
    call,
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

by_halves = partial(by_parts, 2)


class Avx2(Isa):
    name = "avx2"
    features: tuple[str, ...] = ("avx2", "fma", "f16c")
    tile = Tile(4, 1)
    multiplies_nibbles = multiplies_pairs = True

    def dot_pairs(self, sums: Value, a: Value, b: Value) -> Value:
        return sums + by_halves("llvm.x86.avx2.pmadd.wd", vector(i32, 8), a.view(i16), b.view(i16))

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        # Moving the weight's sign to the input keeps a pair within 2 * 127 * 127, where vpmaddubsw cannot saturate.
        weights = weights.view(i8)
        sizes, inputs = (
            by_halves("llvm.x86.avx2.psign.b", vector(i8, 32), x.view(i8), weights) for x in (weights, inputs)
        )
        return self.dot_heights(sums, sizes, inputs)

    def dot_heights(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return self.dot_pairs(sums, self._pair_sums(weights, inputs), constant(1, i16).splat(32))

    def dot_nibbles(self, sums: Value, codes: Value, inputs: Value) -> Value:
        return (sums.view(i16) + self._pair_sums(codes, inputs)).view(i32)

    def _pair_sums(self, unsigned: Value, signed: Value) -> Value:
        return by_halves("llvm.x86.avx2.pmadd.ub.sw", vector(i16, 16), unsigned.view(i8), signed.view(i8))

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        if len(table) > 16:
            return super().look_up(table, indices)
        return self._shuffle_bytes(constant([*table] * (64 // len(table)), i8), indices)

    def _shuffle_bytes(self, table: Value, indices: Value) -> Value:
        return by_halves("llvm.x86.avx2.pshuf.b", vector(i8, 32), table, indices)

    def from_float16(self, bits: Value) -> Value:
        return bits.view(f16).to(f32)

    def pin(self, sums: Sequence[Value]) -> None:
        fence("x", [half for vector in sums for half in vector.split(8)])

    def pause(self) -> None:
        call("llvm.x86.sse2.pause", void)
