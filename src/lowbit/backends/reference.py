"""Every operation in plain torch: the oracle for the kernels, and the backend of devices that have none."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from lowbit import formats
from lowbit.backends.base import Backend, Program, Step
from lowbit.backends.operations import (
    AXIS_BITS,
    BLOCK_SIZE,
    LONG,
    LONG_BIT,
    Activation,
    Attention,
    Batch,
    CacheShape,
    Linear,
    Mixture,
    Norm,
    Rotary,
)
from lowbit.formats import Matrix, pad_columns
from lowbit.formats.transform import hadamard

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": functional.relu,
}


class ReferenceBackend(Backend):
    def __init__(self, device: torch.device, cause: str = "it was asked for") -> None:
        super().__init__(device)
        self.name = f"reference (plain torch and slow, as {cause})"

    def linear(self, x: Tensor, linear: Linear, width: int | None = None) -> Tensor:
        matrix = linear.matrix
        x = pad_columns(x.float())
        with torch.autocast(self.device.type, enabled=False):
            if matrix.row_scales is not None and matrix.channel_scales is not None:
                codes, scales = formats.round_input(hadamard(x * matrix.channel_scales))
                y = codes @ formats.levels(matrix).T * scales[:, None] * matrix.row_scales
            elif matrix.format.is_imported:
                groups = (x if matrix.order is None else x[:, matrix.order]).unflatten(-1, (-1, formats.STEP))
                codes, scales = formats.round_input(groups)
                y = (codes * scales[..., None]).flatten(1) @ formats.levels(matrix).T
            else:
                y = x @ formats.levels(matrix).T
        if linear.bias is not None:
            y += linear.bias
        y = _capped(y * linear.scale, linear.cap)
        if linear.activation is None:
            return y[:, :width]
        activated = ACTIVATIONS[linear.activation](y[:, : linear.width])
        return (activated * y[:, linear.width :] if linear.gated else activated)[:, :width]

    def record(self, step: Step, width: int, cache: CacheShape, max_tokens: int = 512) -> Program:
        return ReferenceProgram(self, step, width, max_tokens)


class ReferenceProgram(Program):
    def __init__(self, backend: Backend, step: Step, width: int, max_tokens: int) -> None:
        self._backend, self._step, self._width, self.max_tokens = backend, step, width, max_tokens

    def __call__(self, batch: Batch, inputs: Tensor) -> Tensor:
        return self._step(ReferenceOperations(self._backend, batch, inputs.to(self._backend.device)))[:, : self._width]


class ReferenceOperations:
    def __init__(self, backend: Backend, batch: Batch, inputs: Tensor) -> None:
        self.backend, self.batch, self.inputs = backend, batch, inputs
        self.positions = torch.tensor(batch.positions, device=backend.device)

    def embeddings(self, width: int) -> Tensor:
        return pad_columns(self.inputs.float())

    def lookup(self, table: Matrix) -> Tensor:
        return pad_columns(self.backend.lookup(table, self.inputs))

    def add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        return x + table[self.positions]

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        y = self.backend.linear(x if norm is None else self.norm(x, norm), linear)
        return y if residual is None else residual + y

    def joined(self, x: Tensor, linears: Sequence[Linear], norm: Norm | None) -> Tensor:
        return torch.cat([self.linear(x, linear, norm) for linear in linears], dim=1)

    def mixture(self, x: Tensor, mixture: Mixture, norm: Norm | None, shared: Tensor | None) -> Tensor:
        logits = self.linear(x, mixture.router, norm)
        weights, chosen = logits[:, : mixture.experts].softmax(-1).topk(mixture.top_k)
        weights, total = weights / (weights.sum(-1, keepdim=True) if mixture.renormalises else 1), x.clone()
        for expert in chosen.unique().tolist():
            tokens, places = (chosen == expert).nonzero().unbind(1)
            up, down = (replace(linear, matrix=linear.matrix.part(expert)) for linear in (mixture.up, mixture.down))
            total[tokens] += self.linear(self.linear(x[tokens], up, norm), down) * weights[tokens, places, None]
        if shared is None:
            return total
        return total + shared * (logits[:, mixture.experts, None].sigmoid() if mixture.gates_shared else 1)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        x = x[..., : norm.width]
        if norm.centred:
            x = x - x.mean(-1, keepdim=True)
        x = pad_columns(x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()) * norm.weight
        return sum((term for term in (norm.bias, residual) if term is not None), x)

    def norm_columns(self, x: Tensor, start: int, norm: Norm) -> Tensor:
        x[:, start : start + len(norm.weight)] = self.norm(x[:, start:], norm)
        return x

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def keep(self, x: Tensor) -> Tensor:
        return x[self.batch.kept]

    def attention(self, qkv: Tensor, attention: Attention, layer: int) -> Tensor:
        def heads(column: int, count: int, norm: Norm | None = None, rotary: Rotary | None = None) -> Tensor:
            x = qkv[:, column:].unfold(1, attention.head_dim, attention.head_stride)[:, :count]
            x = x if norm is None else self.norm(x, norm)[..., : attention.head_dim]
            return x if rotary is None else self._rotate(x, rotary)

        queries = heads(0, attention.heads, attention.query_norm, attention.rotary)
        keys = heads(attention.key_column, attention.kv_heads, attention.key_norm, attention.rotary)
        entries = torch.stack([keys, heads(attention.value_column, attention.kv_heads)])
        batch, results = self.batch, []
        cache = CacheShape(1, attention.kv_heads, attention.head_dim, attention.cache_bits)
        for table, start, stop in zip(batch.tables, batch.starts, batch.starts[1:]):
            tokens = [token for token in range(start, stop) if batch.slots[token] >= 0]
            for index, run in groupby(tokens, lambda token: batch.slots[token] // BLOCK_SIZE):
                own, block = list(run), table.blocks[index][layer]
                held = torch.cat(self.backend.read_blocks(block[None], cache)).float()
                held[:, :, [batch.slots[token] % BLOCK_SIZE for token in own]] = entries[:, own].transpose(1, 2)
                block.copy_(self.backend.encode_blocks(held[:1], held[1:], cache)[0])
            stored = torch.stack(self.backend.read_blocks(torch.stack([block[layer] for block in table.blocks]), cache))
            stored = stored.transpose(1, 2).flatten(2, 3)[:, :, : batch.visible[stop - 1]]
            results.append(_attend(queries[start:stop], stored.float(), batch.visible[start:stop], attention))
        return pad_columns(torch.cat(results).flatten(1))

    def _rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        angles, half = _angles(self.positions[:, None, None], rotary), len(rotary.frequencies)
        cos, sin, axis = angles.cos() * rotary.scale, angles.sin() * rotary.scale, -1 if rotary.adjacent else -2
        first, second = x[..., : 2 * half].unflatten(-1, (half, 2) if rotary.adjacent else (2, half)).unbind(axis)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
        return torch.cat([turned.flatten(-2), x[..., 2 * half :]], dim=-1)


def _angles(positions: Tensor, rotary: Rotary) -> Tensor:
    number = positions % LONG
    if rotary.switch is not None and rotary.long_frequencies is not None:
        return number * torch.where(positions >= rotary.switch, rotary.long_frequencies, rotary.frequencies)
    if rotary.axes is not None:
        distances = positions << 63 - LONG_BIT - AXIS_BITS * rotary.axes.long() >> 64 - AXIS_BITS
        return (number + distances * (rotary.axes > 0)) * rotary.frequencies
    return positions * rotary.frequencies


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh() * cap


def _attend(queries: Tensor, stored: Tensor, visible: list[int], attention: Attention) -> Tensor:
    keys, values = stored.repeat_interleave(attention.heads // attention.kv_heads, dim=1)
    behind = torch.tensor(visible, device=keys.device)[:, None] - torch.arange(keys.shape[1], device=keys.device)
    mask = (behind > 0) & (behind <= (attention.window or keys.shape[1]))
    scores = _capped(queries.transpose(0, 1) @ keys.mT * attention.scale, attention.cap)
    return (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ values).transpose(0, 1)
