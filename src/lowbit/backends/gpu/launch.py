"""Launch the kernels on tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lowbit.backends.gpu import tiles
from lowbit.backends.gpu.coding import Ending, Heads, coding_of, packed
from lowbit.backends.gpu.kernels import attention as attention_kernels
from lowbit.backends.gpu.kernels import experts as expert_kernels
from lowbit.backends.gpu.kernels import inputs, matmul
from lowbit.backends.gpu.target import Target
from lowbit.backends.operations import BLOCK_SIZE, Attention, Linear, Mixture, Norm, Rotary
from lowbit.formats import STEP, Matrix, padded

SPLIT_TOKENS = 64  # up to this many tokens, attention splits each one's context
SPLITS = 16
RUN_ROWS = 64


def normalise(
    target: Target,
    x: Tensor,
    norm: Norm | None,
    out: Tensor,
    scales: Tensor | None = None,
    matrix: Matrix | None = None,
    add: bool = False,
) -> None:
    size = next_power_of_2(x.shape[1])
    target.launcher(inputs.prepare, len(x))(
        x,
        norm and norm.weight,
        norm and norm.bias,
        matrix and matrix.channel_scales,
        matrix and matrix.order,
        out,
        scales,
        norm.eps if norm else 0.0,
        WIDTH=norm.width if norm else x.shape[1],
        COLUMNS=x.shape[1],
        SIZE=size,
        HALVED=matrix is not None and matrix.format.bits < 8,
        STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        ADDS=add,
        num_warps=min(32 if target.ptx else 16, max(1, size // 256)),
    )


class Choices(NamedTuple):
    """Which experts a step's tokens go to."""

    tokens: int
    chosen: Tensor  # int32 [tokens * experts per token]
    lists: Tensor | None  # int32 [experts, 1 + tokens]: a count, and then that many indices into `chosen`


def linear(
    target: Target,
    x: Tensor,
    linear: Linear,
    norm: Norm | None,
    out: Tensor,
    add: bool = False,
    arrivals: Tensor | None = None,
    choices: Choices | None = None,
) -> None:
    """`arrivals` are zeroed counters that no other stream is using, if there are any to hand.

    With `choices`, the matrix's parts are experts, and `out` has a row for each choice.
    """
    matrix, format, tokens = linear.matrix, linear.matrix.format, choices.tokens if choices else len(x)
    is_one = tokens == 1 and tiles.holds_rows(matrix)
    kind = format.dtype or (torch.float16 if format.is_imported and not is_one else torch.int8)
    scale_count = len(x) * (matrix.width // STEP if format.is_imported and is_one else 1)
    prepared, scales = torch.empty_like(x, dtype=kind), x.new_empty(scale_count, dtype=torch.float32)
    normalise(target, x, norm, prepared, scales, matrix)

    experts = len(matrix.parts) if choices else 1
    rows, parallel = matrix.rows // experts, len(out) // tokens
    terms = (scales, packed(matrix, by_words=is_one), linear.bias, out, rows)
    common = {
        "COLUMNS": matrix.width,
        "CODING": coding_of(format),
        "ENDING": Ending(linear.scale, linear.cap, linear.activation, linear.gated, add),
        "OUT_STRIDE": out.stride(0),
        "FAN": len(out) // len(x),
        "PTX": target.ptx,
        "enable_fp_fusion": not format.is_transformed,  # so that both kernels round alike
    }
    if is_one:
        shape = tiles.for_one_token(matrix, rows * parallel, target)
        target.launcher(matmul.one_token, rows // shape.rows, parallel)(
            prepared.view(format.dtype or torch.int32), *terms, choices and choices.chosen,
            ROWS=shape.rows, UNITS=shape.units, num_warps=shape.warps, **common,
        )  # fmt: skip
        return
    if choices:
        tile = tiles.for_experts(matrix, len(out) // experts, target)
    else:
        tile = tiles.for_many_tokens(matrix, tokens, target)
    count, partials = rows // tile.rows * cdiv(tokens, tile.tokens), None
    if tile.splits > 1:
        size = count * tile.splits * tile.tokens * tile.rows
        partials = x.new_empty(size, dtype=torch.int32 if kind == torch.int8 else torch.float32)
        if arrivals is None or len(arrivals) < count:
            arrivals = x.new_zeros(count, dtype=torch.int32)
    precision = "tf32x3" if target.ptx and format.bits == 32 else "ieee"
    widens = target.is_interpreted and format.dtype == torch.bfloat16
    target.launcher(matmul.many_tokens, count, tile.splits, experts)(
        prepared, *terms, choices and choices.lists, partials, arrivals if tile.splits > 1 else None, tokens,
        ROWS=tile.rows, TOKENS=tile.tokens, DEPTH=tile.depth, SPLITS=tile.splits,
        WEIGHTS_LEFT=tile.weights_left, PRECISION="widened" if widens else precision,
        num_warps=tile.warps, num_stages=tile.stages, **common,
    )  # fmt: skip


def mixture(
    target: Target,
    x: Tensor,
    mixture: Mixture,
    norm: Norm | None,
    logits: Tensor,
    shared: Tensor | None,
    visible: Tensor | None,
) -> None:
    """Add to `x`. Tokens whose `visible` is zero are padding."""
    tokens, top_k, size, lists = len(x), mixture.top_k, next_power_of_2(mixture.experts), None
    chosen, weights = x.new_empty(tokens * top_k, dtype=torch.int32), x.new_empty(tokens * top_k)
    target.launcher(expert_kernels.choose, tokens)(
        logits, chosen, weights,
        STRIDE=logits.shape[1], EXPERTS=mixture.experts, SIZE=size, TOP_K=top_k, RENORMALISES=mixture.renormalises,
        num_warps=4,
    )  # fmt: skip
    if tokens > 1 or not all(tiles.holds_rows(part.matrix) for part in (mixture.up, mixture.down)):
        lists = chosen.new_empty((mixture.experts, tokens + 1))
        target.launcher(expert_kernels.list_choices, len(lists))(chosen, visible, lists, tokens, TOP_K=top_k, RUN=512)
    choices = Choices(tokens, chosen, lists)
    hidden, results = (x.new_empty((len(chosen), width)) for width in (mixture.down.matrix.width, x.shape[1]))
    linear(target, x, mixture.up, norm, hidden, choices=choices)
    linear(target, hidden, mixture.down, None, results, choices=choices)
    target.launcher(expert_kernels.combine, tokens, cdiv(x.shape[1], 512))(
        results, weights, shared, logits[:, mixture.experts] if mixture.gates_shared else None, x,
        WIDTH=x.shape[1], GATE_STRIDE=logits.shape[1], TOP_K=top_k, SIZE=512,
    )  # fmt: skip


class BatchTensors(NamedTuple):
    """A batch's lists, on the device and padded."""

    positions: Tensor
    slots: Tensor
    visible: Tensor
    tables: Tensor
    kept: Tensor
    runs: Tensor


def run_tokens(attention: Attention) -> int:
    return max(1, RUN_ROWS // (attention.heads // attention.kv_heads))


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
        record_size=BLOCK_SIZE * (head_dim + 4 * (attention.cache_bits == 8)),
    )
    layout = {
        "HEADS": shape,
        "enable_fp_fusion": False,  # so that a key is the same whichever kernel stores it
    }
    if tokens > 1:
        target.launcher(attention_kernels.store, tokens, attention.kv_heads)(*keys, num_warps=1, **layout)
    queries = (query_norm and query_norm.weight, batch.visible, batch.runs, window, attention.scale * math.log2(math.e))
    layout |= {"GROUP": group, "OUT_STRIDE": out.shape[1], "STORES": tokens == 1}
    if tokens > SPLIT_TOKENS:
        target.launcher(attention_kernels.attend, len(batch.runs) - 1, attention.kv_heads)(
            *keys, *queries, out, None, ROWS=next_power_of_2(run_tokens(attention) * group), SPLITS=1,
            num_warps=4, num_stages=2 if target.is_hopper or width <= 64 else 1, **layout,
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


def lookup(target: Target, table: Matrix, ids: Tensor) -> Tensor:
    out, size = ids.new_empty((len(ids), table.width), dtype=torch.float32), 512
    target.launcher(inputs.lookup, len(ids), cdiv(table.width, size))(
        ids, packed(table, by_words=False), table.channel_scales, out, table.parts[0] - 1,
        COLUMNS=table.width, CODING=coding_of(table.format), SIZE=size,
    )  # fmt: skip
    return out
