"""Send tokens to their experts, and add up what comes back. Choice `token * TOP_K + i` is a token's i-th best."""

import triton
import triton.language as tl

from lowbit.backends.gpu.kernels.primitives import let_next_start, wait_for_earlier


@triton.jit
def choose(
    logits_ptr, chosen_ptr, weights_ptr,
    STRIDE: tl.constexpr, EXPERTS: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, RENORMALISES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each choice's expert and weight. The experts differ and are in range, whatever the logits hold."""
    let_next_start(OVERLAP)
    token, expert = tl.program_id(0), tl.arange(0, SIZE)
    wait_for_earlier(OVERLAP)
    logits = tl.load(logits_ptr + token * STRIDE + expert, expert < EXPERTS, -1e30)
    powers = tl.exp(logits - tl.max(logits))
    keys = tl.where(expert < EXPERTS, powers.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    is_ahead = keys[None, :] > keys[:, None] - (expert[None, :] < expert[:, None])
    rank = tl.sum(is_ahead.to(tl.int32), 1)
    whole = tl.sum(tl.where(rank < TOP_K, powers, 0.0) if RENORMALISES else powers)
    tl.store(chosen_ptr + token * TOP_K + rank, expert, rank < TOP_K)
    tl.store(weights_ptr + token * TOP_K + rank, powers / whole, rank < TOP_K)


@triton.jit(do_not_specialize=["tokens"])
def list_choices(
    chosen_ptr, visible_ptr, lists_ptr, tokens, TOP_K: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr
):
    """One expert's list, as the matmul takes it. Padding, which sees nothing, is left out."""
    let_next_start(OVERLAP)
    list_at, count = lists_ptr + tl.program_id(0) * (tokens + 1), 0
    wait_for_earlier(OVERLAP)
    for start in range(0, tokens * TOP_K, RUN):
        choice = start + tl.arange(0, RUN)
        is_own = tl.load(chosen_ptr + choice, choice < tokens * TOP_K, -1) == tl.program_id(0)
        if visible_ptr is not None:
            is_own &= tl.load(visible_ptr + choice // TOP_K, is_own, 0) > 0
        tl.store(list_at + count + tl.cumsum(is_own.to(tl.int32)), choice, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(list_at, count)


@triton.jit
def combine(
    results_ptr, weights_ptr, shared_ptr, gates_ptr, out_ptr,
    WIDTH: tl.constexpr, GATE_STRIDE: tl.constexpr, TOP_K: tl.constexpr, SIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Add `SIZE` columns of a token's weighted results to `out`, best expert first."""
    let_next_start(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    inside = column < WIDTH
    wait_for_earlier(OVERLAP)
    total = tl.load(out_ptr + token * WIDTH + column, inside)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        total += tl.load(results_ptr + choice * WIDTH + column, inside) * tl.load(weights_ptr + choice)
    if shared_ptr is not None:
        gate = 1.0 if gates_ptr is None else tl.sigmoid(tl.load(gates_ptr + token * GATE_STRIDE))
        total += tl.load(shared_ptr + token * WIDTH + column, inside) * gate
    tl.store(out_ptr + token * WIDTH + column, total, inside)
