"""AVX-512 with bfloat16 dot products: AMD from Zen 4."""

from lowbit.backends.cpu.isa.avx512_vnni import Avx512Vnni
from lowbit.backends.cpu.jit.language import Value, bf16, call


class Avx512Bf16(Avx512Vnni):
    name = "avx512_bf16"
    features: tuple[str, ...] = (*Avx512Vnni.features, "avx512bf16")
    multiplies_bfloat16 = True

    def dot_bfloat16(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, weights.view(bf16), inputs.view(bf16))
