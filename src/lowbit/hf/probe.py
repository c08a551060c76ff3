"""Check a description against the modules that it was read from."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.backends import Backend
from lowbit.engine import Decoder, Engine, Sequence, Span
from lowbit.hf.families import Unsupported

TOKENS = 12
TOLERANCE = 0.1  # of a layer's change to its input; rounding to int8 at other points gives up to 0.03


class _Seen(Exception):
    pass


def check(decoder: Decoder, backend: Backend, stack: Any, layers: nn.ModuleList, stock_forward: Callable) -> None:
    """Run the first layer of each kind both ways."""
    kinds: dict[object, int] = {}
    for index, layer in enumerate(decoder.layers):
        kind = (type(layers[index]), layer.attention.window, layer.attention.rotary, layer.mixture is None)
        kinds.setdefault(kind, index)
    seen: list[tuple[Tensor, Tensor]] = []

    def remember(_: nn.Module, inputs: tuple, output: Tensor | tuple) -> None:
        seen.append((inputs[0][0].float(), (output[0] if isinstance(output, tuple) else output)[0].float()))
        if len(seen) == len(kinds):
            raise _Seen

    tokens = min(TOKENS, stack.config.max_position_embeddings)
    ids = torch.arange(tokens, device=backend.device)[None] * 37 % stack.get_input_embeddings().num_embeddings
    hooks = [layers[index].register_forward_hook(remember) for index in kinds.values()]
    try:
        with suppress(_Seen):
            stock_forward(input_ids=ids, use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()

    for index, (x, expected) in zip(kinds.values(), seen):
        engine = Engine(Decoder(decoder.width, (decoder.layers[index],)), backend)
        result = engine.hidden_states([Span(Sequence(engine.pool), list(range(tokens)))], x)
        allowed = TOLERANCE * (expected - x).norm(dim=1) + 2 * torch.finfo(stack.dtype).eps * expected.norm(dim=1)
        # Rounding can send a token or two to another expert.
        if ((result - expected).norm(dim=1) <= allowed).sum() < tokens * 2 // 3:
            raise Unsupported(f"layer {index} does not compute what its description says")
