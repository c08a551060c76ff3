"""AVX-VNNI: Intel's client cores from Alder Lake."""

from lowbit.backends.cpu.isa.avx2 import Avx2, by_halves
from lowbit.backends.cpu.isa.generic import Tile
from lowbit.backends.cpu.jit.language import Value, i32, vector


class AvxVnni(Avx2):
    name = "avx_vnni"
    features = (*Avx2.features, "avxvnni")
    tile = Tile(6, 1)
    weight_bias = 128
    multiplies_nibbles = False

    # LLVM has changed these intrinsics' operand types, and upgrades the int32 form on reading.

    def dot_pairs(self, sums: Value, a: Value, b: Value) -> Value:
        return by_halves("llvm.x86.avx512.vpdpwssd.256", vector(i32, 8), sums, a.view(i32), b.view(i32))

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return by_halves("llvm.x86.avx512.vpdpbusd.256", vector(i32, 8), sums, weights, inputs)

    dot_heights = dot_bytes
