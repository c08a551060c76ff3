"""AVX-512 with VNNI: Intel from Cascade Lake, AMD from Zen 4."""

from collections.abc import Sequence

from lowbit.backends.cpu.isa.avx2 import Avx2
from lowbit.backends.cpu.isa.generic import Tile
from lowbit.backends.cpu.jit.arithmetic import polynomial
from lowbit.backends.cpu.jit.language import Value, call, constant, fence, i16, i32, overloaded

USUAL_ROUNDING = 4


class Avx512Vnni(Avx2):
    name = "avx512_vnni"
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "prfchw")
    tile = Tile(6, 4)
    weight_bias = 128
    multiplies_nibbles = False

    @property
    def target_features(self) -> str:
        return super().target_features + ",+fast-dpwssd"  # or LLVM splits vpdpwssd into a multiply and an add

    def pin(self, sums: Sequence[Value]) -> None:
        fence("v", sums)

    def dot_pairs(self, sums: Value, a: Value, b: Value) -> Value:
        return call("llvm.x86.avx512.vpdpwssd.512", sums.type, sums, a.view(i32), b.view(i32))

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call("llvm.x86.avx512.vpdpbusd.512", sums.type, sums, weights, inputs)

    dot_heights = dot_bytes

    def exp2(self, x: Value, coefficients: Sequence[float]) -> Value:
        whole = overloaded("llvm.roundeven", x)
        power, unmasked = polynomial(x - whole, coefficients), (x, constant(-1, i16), constant(USUAL_ROUNDING, i32))
        return call("llvm.x86.avx512.mask.scalef.ps.512", x.type, power, whole, *unmasked)

    def _shuffle_bytes(self, table: Value, indices: Value) -> Value:
        return call("llvm.x86.avx512.pshuf.b.512", table.type, table, indices)
