"""Attention."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from lowbit.backends.base import record_size
from lowbit.backends.gpu import tiles
from lowbit.backends.gpu.coding import Heads
from lowbit.backends.gpu.kernels import attention as attention_kernels
from lowbit.backends.gpu.kernels import inputs
from lowbit.backends.gpu.target import Target
from lowbit.backends.operations import Attention, Rotary
from lowbit.formats import padded

SPLIT_TOKENS = 64  # up to this many tokens, attention splits each one's context
SPLITS = 16


class BatchTensors(NamedTuple):
    """A batch's lists, on the device and padded."""

    positions: Tensor
    slots: Tensor
    visible: Tensor
    tables: Tensor
    kept: Tensor
    runs: Tensor


def run_tokens(attention: Attention, target: Target) -> int:
    return max(1, tiles.for_attention(attention.head_dim, target).rows // (attention.heads // attention.kv_heads))


def attention(
    target: Target, qkv: Tensor, attention: Attention, layer: int, turns: Tensor | None, batch: BatchTensors
) -> Tensor:
    tokens, heads, head_dim = len(qkv), attention.heads, attention.head_dim
    group, width, window = heads // attention.kv_heads, max(16, next_power_of_2(head_dim)), attention.window or 1 << 30
    out = (qkv.new_zeros if heads * head_dim % 64 else qkv.new_empty)((tokens, padded(heads * head_dim)))
    key_norm, query_norm = attention.key_norm, attention.query_norm
    keys: tuple = (
        qkv,
        qkv if turns is None else turns,
        key_norm and key_norm.weight,
        key_norm.eps if key_norm else 0.0,
    )
    keys += (batch.slots, batch.tables, layer)
    shape = Heads(
        stride=qkv.shape[1],
        head_stride=attention.head_stride,
        key_column=attention.key_column,
        value_column=attention.value_column,
        kv_heads=attention.kv_heads,
        head_dim=head_dim,
        width=width,
        pairs=0 if turns is None else turns.shape[1] // 2,
        adjacent=bool(attention.rotary and attention.rotary.adjacent),
        cap=attention.cap and attention.cap * math.log2(math.e),
        cache_bits=attention.cache_bits,
        record_size=record_size(head_dim, attention.cache_bits),
    )
    # With many rows a program, attention has no registers to spare for turning its queries.
    ready = qkv.new_empty((tokens, heads, width), dtype=torch.float16) if tokens > SPLIT_TOKENS else None
    keys, layout = (*keys, query_norm and query_norm.weight, ready), {"HEADS": shape, "GROUP": group}
    unfused = {"enable_fp_fusion": False}  # so that a key is the same whichever kernel stores it
    if tokens > 1:
        count = 1 if ready is None or group > 1 else math.gcd(attention.kv_heads, 1024 // width)
        target.launcher(attention_kernels.store, tokens, attention.kv_heads // count)(
            *keys, COUNT=count, ROWS=next_power_of_2(count * group), num_warps=max(1, count * width // 256),
            **layout, **unfused,
        )  # fmt: skip
    queries = (batch.visible, batch.runs, window, attention.scale * math.log2(math.e))
    layout |= {"OUT_STRIDE": out.shape[1], "STORES": tokens == 1}
    if tokens > SPLIT_TOKENS:
        tile = tiles.for_attention(head_dim, target)
        target.launcher(attention_kernels.attend, len(batch.runs) - 1, attention.kv_heads)(
            *keys, *queries, out, None, ROWS=next_power_of_2(run_tokens(attention, target) * group), SPLITS=1,
            num_warps=tile.warps, num_stages=tile.stages, **layout,
        )  # fmt: skip
        return out
    sums, totals = qkv.new_empty((tokens, heads, SPLITS, width)), qkv.new_empty((tokens, heads, SPLITS, 2))
    target.launcher(attention_kernels.attend, tokens, attention.kv_heads, SPLITS)(
        *keys,
        *queries,
        sums,
        totals,
        ROWS=max(16, next_power_of_2(group)),
        SPLITS=SPLITS,
        num_warps=4,
        num_stages=1,
        **layout,
        **unfused,
    )
    target.launcher(attention_kernels.merge, tokens, heads)(
        sums, totals, batch.visible, window, out,
        HEAD_DIM=head_dim, WIDTH=width, OUT_STRIDE=out.shape[1], SPLITS=SPLITS, num_warps=1,
    )  # fmt: skip
    return out


def angles(target: Target, positions: Tensor, rotary: Rotary) -> Tensor:
    pairs = len(rotary.frequencies)
    out = rotary.frequencies.new_empty((len(positions), 2 * pairs))
    target.launcher(inputs.angles, len(positions))(
        positions, rotary.frequencies, rotary.scale, rotary.axes, rotary.switch, rotary.long_frequencies, out,
        PAIRS=pairs, SIZE=next_power_of_2(pairs), num_warps=2,
    )  # fmt: skip
    return out
