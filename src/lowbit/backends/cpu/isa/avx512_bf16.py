"""AVX-512 with bfloat16 dot products and byte permutes: AMD from Zen 4."""

from collections.abc import Sequence
from functools import cached_property

import llvmlite.binding as llvm

from lowbit.backends.cpu.isa.avx512_vnni import Avx512Vnni
from lowbit.backends.cpu.jit.language import Value, bf16, call, constant, i8


class Avx512Bf16(Avx512Vnni):
    name = "avx512_bf16"
    features: tuple[str, ...] = (*Avx512Vnni.features, "avx512bf16", "avx512vbmi")
    prefers_one_stream = True  # by about 8% on Zen 5
    multiplies_bfloat16 = wraps_indices = True

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        whole = constant([*table] * (64 // len(table)), i8)
        return call("llvm.x86.avx512.permvar.qi.512", whole.type, whole, indices)

    @cached_property
    def has_spare_adders(self) -> bool:  # type: ignore[override]
        return bool(
            llvm.get_host_cpu_features().get("sse4a")
        )  # AMD's have, and the few of Intel's that come here have not

    def dot_bfloat16(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, weights.view(bf16), inputs.view(bf16))
