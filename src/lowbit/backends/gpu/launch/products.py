"""Linear layers and experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lowbit import formats
from lowbit.backends.gpu import tiles
from lowbit.backends.gpu.coding import Ending, Raw, coding_of, packed
from lowbit.backends.gpu.kernels import decode, matmul
from lowbit.backends.gpu.kernels import experts as expert_kernels
from lowbit.backends.gpu.launch.rows import normalise
from lowbit.backends.gpu.target import Target
from lowbit.backends.operations import Linear, Mixture, Norm
from lowbit.formats import STEP, Matrix

MANY_TOKENS = 256  # from here on, a matmul's time goes on multiplying rather than on reading weights
WIDENED_BYTES = 256 << 20
OWN_INPUT_WIDTH, OWN_INPUTS = 4096, 12 << 20  # bound the input that a matmul may prepare itself


class Choices(NamedTuple):
    """Which experts a step's tokens go to."""

    tokens: int
    chosen: Tensor  # [tokens * experts per token]
    lists: Tensor | None  # int32 [experts, 1 + tokens]: a count, and then that many indices into `chosen`


def new_arrivals(device: torch.device) -> Tensor:
    """Counters for the programs that share a tile. A matmul leaves them at zero, and one stream may use them."""
    with torch.inference_mode(False):
        return torch.zeros(1 << 12, dtype=torch.int32, device=device)


def linear(
    target: Target,
    x: Tensor,
    linear: Linear,
    norm: Norm | None,
    out: Tensor,
    add: bool = False,
    arrivals: Tensor | None = None,
    choices: Choices | None = None,
    bias: Tensor | None = None,
    counters: Tensor | None = None,
) -> None:
    """With `choices`, the matrix's parts are experts, and `out` has a row for each choice.

    `x` and `out` may lack their padding. A `bias` of any float type, as long as a row of `out`, replaces the layer's.
    Given `counters` of its own, a small matmul prepares its input itself: that is slower, but saves Python a launch.
    """
    matrix, tokens = linear.matrix, choices.tokens if choices else len(x)
    is_large = tokens >= MANY_TOKENS and not choices
    if is_large and _is_slow_to_decode(matrix.format) and matrix.rows * matrix.width <= WIDENED_BYTES:
        matrix = _widened(target, matrix)
    format = matrix.format
    is_one = tokens == 1 and tiles.holds_rows(matrix)
    kind = format.dtype or (torch.float16 if format.is_imported and not is_one else torch.int8)
    prepared, scales, raw = x, None, None
    if is_one or norm or kind != torch.bfloat16 or x.dtype != kind or x.shape[1] != matrix.width:
        scale_count = len(x) * (matrix.width // STEP if format.is_imported and is_one else 1)
        prepared, scales = (
            x.new_empty((len(x), matrix.width), dtype=kind),
            x.new_empty(scale_count, dtype=torch.float32),
        )
        if counters is not None and not norm and matrix.width <= OWN_INPUT_WIDTH and prepared.numel() <= OWN_INPUTS:
            raw = Raw(x, matrix.channel_scales, matrix.order, counters)
        else:
            normalise(target, x, norm, prepared, scales, matrix)
    is_plain = is_large and target.ptx and kind == torch.bfloat16 and not raw and bias is None
    if is_plain and _by_library(target, prepared, linear, out, add):
        return

    experts = len(matrix.parts) if choices else 1
    rows, parallel = matrix.rows // experts, len(out) // tokens
    terms = (prepared, scales, raw, packed(matrix, by_words=is_one), linear.bias if bias is None else bias, out, rows)
    ragged = out.shape[1] if out.shape[1] < linear.width // experts else None
    common = {
        "COLUMNS": matrix.width,
        "CODING": coding_of(format),
        "ENDING": Ending(linear.scale, linear.cap, linear.activation, linear.gated, add, ragged),
        "RAW": raw and (x.shape[1], next_power_of_2(matrix.width)),
        "OUT_STRIDE": out.stride(0),
        "FAN": len(out) // len(x),
        "PTX": target.ptx,
        "enable_fp_fusion": not format.is_transformed,  # so that both kernels round alike
    }
    if is_one:
        shape = tiles.for_one_token(matrix, rows * parallel, target)
        target.launcher(matmul.one_token, rows // shape.rows, parallel)(
            *terms, choices and choices.chosen,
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
        arrivals = new_arrivals(x.device) if arrivals is None else arrivals
        assert count <= len(arrivals)
    precision = "tf32x3" if target.ptx and format.bits == 32 else "ieee"
    widens = target.is_interpreted and format.dtype == torch.bfloat16
    target.launcher(matmul.many_tokens, count, tile.splits, experts)(
        *terms, choices and choices.lists, partials, arrivals if tile.splits > 1 else None, tokens,
        ROWS=tile.rows, TOKENS=tile.tokens, DEPTH=tile.depth, SPLITS=tile.splits,
        WEIGHTS_LEFT=tile.weights_left, PRECISION="widened" if widens else precision,
        num_warps=tile.warps, num_stages=tile.stages, **common,
    )  # fmt: skip


def _is_slow_to_decode(format: formats.Format) -> bool:
    return format.has_group_bytes and (format.bits != 4 or bool(format.table) or format.group_size != STEP)


def _widened(target: Target, matrix: Matrix) -> Matrix:
    """The same levels in 8 bits."""
    codes, steps = matrix.codes.new_empty((matrix.rows, matrix.width)), matrix.rows * matrix.width // STEP
    target.launcher(decode.widen, cdiv(steps, 512))(
        packed(matrix, by_words=True), codes.view(torch.int32), steps,
        CODING=coding_of(matrix.format), SIZE=512, PTX=target.ptx,
    )  # fmt: skip
    return replace(matrix, format=formats.resolve("sym_int8"), codes=codes, high_codes=None, group_scales=None)


def _by_library(target: Target, x: Tensor, linear: Linear, out: Tensor, add: bool) -> bool:
    """cuBLAS is about a tenth faster on large bfloat16 matmuls. False if it lacks the ending."""
    weights, bias = linear.matrix.codes.view(x.dtype).T, linear.bias
    is_fused = linear.activation in ("gelu_tanh", "relu") and bias is not None and not add
    if linear.gated or linear.cap or linear.scale != 1 or (linear.activation and not is_fused):
        return False
    if out.dtype != (torch.float32 if add else x.dtype) or out.shape[1] != linear.width or not out.is_contiguous():
        return False
    if add and bias is not None:
        normalise(target, bias.expand_as(out), None, out, add=True)
    if target.only_compiles:
        return True
    if add:
        torch.addmm(out, x, weights, out_dtype=out.dtype, out=out)
    elif bias is None:
        torch.mm(x, weights, out=out)
    elif is_fused:
        torch._addmm_activation(bias.to(x.dtype), x, weights, use_gelu=linear.activation != "relu", out=out)
    else:
        torch.addmm(bias.to(x.dtype), x, weights, out=out)
    return True


def list_choices(
    target: Target, chosen: Tensor, tokens: int, stacks: Sequence[Matrix], visible: Tensor | None = None
) -> Choices:
    if tokens == 1 and all(map(tiles.holds_rows, stacks)):
        return Choices(tokens, chosen, None)
    lists = chosen.new_empty((len(stacks[0].parts), tokens + 1), dtype=torch.int32)
    target.launcher(expert_kernels.list_choices, len(lists))(
        chosen, visible, lists, tokens, TOP_K=len(chosen) // tokens, RUN=512
    )
    return Choices(tokens, chosen, lists)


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
    tokens, top_k, size = len(x), mixture.top_k, next_power_of_2(mixture.experts)
    chosen, weights = x.new_empty(tokens * top_k, dtype=torch.int32), x.new_empty(tokens * top_k)
    target.launcher(expert_kernels.choose, tokens)(
        logits, chosen, weights,
        STRIDE=logits.shape[1], EXPERTS=mixture.experts, SIZE=size, TOP_K=top_k, RENORMALISES=mixture.renormalises,
        num_warps=4,
    )  # fmt: skip
    choices = list_choices(target, chosen, tokens, (mixture.up.matrix, mixture.down.matrix), visible)
    hidden, results = (x.new_empty((len(chosen), width)) for width in (mixture.down.matrix.width, x.shape[1]))
    linear(target, x, mixture.up, norm, hidden, choices=choices)
    linear(target, hidden, mixture.down, None, results, choices=choices)
    target.launcher(expert_kernels.combine, tokens, cdiv(x.shape[1], 512))(
        results, weights, shared, logits[:, mixture.experts] if mixture.gates_shared else None, x,
        WIDTH=x.shape[1], GATE_STRIDE=logits.shape[1], TOP_K=top_k, SIZE=512,
    )  # fmt: skip
