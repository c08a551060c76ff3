"""Every operation in plain torch: the oracle for the kernels, and the backend of devices that have none."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lowbit import formats
from lowbit.backends.base import Backend, Program, Step
from lowbit.backends.operations import BLOCK_SIZE, Activation, Attention, Batch, CacheShape, Linear, Norm, Rotary
from lowbit.formats import Matrix, pad_columns
from lowbit.formats.transform import hadamard

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class ReferenceBackend(Backend):
    def __init__(self, device: torch.device, cause: str = "it was asked for") -> None:
        super().__init__(device)
        self.name = f"reference (plain torch and slow, as {cause})"

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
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
        if linear.activation is None:
            return y
        activated = ACTIVATIONS[linear.activation](y[:, : linear.width])
        return activated * y[:, linear.width :] if linear.gated else activated

    def record(self, step: Step, width: int, cache: CacheShape) -> Program:
        return ReferenceProgram(self, step, width)


class ReferenceProgram(Program):
    def __init__(self, backend: Backend, step: Step, width: int) -> None:
        self._backend, self._step, self._width = backend, step, width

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

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        x = x[..., : norm.width]
        if norm.centred:
            x = x - x.mean(-1, keepdim=True)
        x = pad_columns(x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()) * norm.weight
        return x if norm.bias is None else x + norm.bias

    def keep(self, x: Tensor) -> Tensor:
        return x[self.batch.kept]

    def attention(self, qkv: Tensor, attention: Attention, layer: int) -> Tensor:
        def heads(column: int, count: int, norm: Norm | None = None, rotary: Rotary | None = None) -> Tensor:
            x = qkv[:, column : column + count * attention.head_dim].unflatten(-1, (count, -1))
            x = x if norm is None else self.norm(x, norm)[..., : attention.head_dim]
            return x if rotary is None else self._rotate(x, rotary)

        queries = heads(0, attention.heads, attention.query_norm, attention.rotary)
        keys = heads(attention.key_column, attention.kv_heads, attention.key_norm, attention.rotary)
        entries = torch.stack([keys, heads(attention.value_column, attention.kv_heads)], dim=1)
        batch, results = self.batch, []
        for table, start, stop in zip(batch.tables, batch.starts, batch.starts[1:]):
            for slot, entry in zip(batch.slots[start:stop], entries[start:stop]):
                if slot >= 0:
                    table.blocks[slot // BLOCK_SIZE][layer, :, :, slot % BLOCK_SIZE] = entry
            stored = torch.cat([block[layer] for block in table.blocks], dim=2)[:, :, : batch.visible[stop - 1]]
            results.append(_attend(queries[start:stop], stored.float(), batch.visible[start:stop], attention))
        return pad_columns(torch.cat(results).flatten(1))

    def _rotate(self, x: Tensor, rotary: Rotary) -> Tensor:
        angles = (self.positions[:, None] * rotary.frequencies)[:, None]
        cos, sin, half = angles.cos() * rotary.scale, angles.sin() * rotary.scale, len(rotary.frequencies)
        first, second, rest = x.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _attend(queries: Tensor, stored: Tensor, visible: list[int], attention: Attention) -> Tensor:
    keys, values = stored
    behind = torch.tensor(visible, device=keys.device)[:, None] - torch.arange(keys.shape[1], device=keys.device)
    mask = (behind > 0) & (behind <= (attention.window or keys.shape[1]))
    return functional.scaled_dot_product_attention(
        queries.transpose(0, 1), keys, values, attn_mask=mask, scale=attention.scale, enable_gqa=True
    ).transpose(0, 1)
