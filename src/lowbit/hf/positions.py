"""From transformers' `position_ids` to the engine's positions."""

from typing import Any

from torch import Tensor

from lowbit.backends.operations import AXIS_BITS, LONG, LONG_BIT
from lowbit.engine import Decoder
from lowbit.hf.families import Unsupported
from lowbit.hf.limits import check_positions


def read_positions(
    config: Any, decoder: Decoder, given: Tensor, shape: tuple[int, int], is_prompt: bool, may_be_packed: bool
) -> tuple[Tensor, list[int]]:
    """Positions of that shape on the CPU, and the one that comes next in each row."""
    has_axes = given.ndim == 3 and decoder.rotary is not None and decoder.rotary.axes is not None
    planes = given.cpu() if has_axes else given.cpu()[None]  # a fourth comes first, and counts the tokens
    if planes.shape[1:] not in (shape, (1, shape[1])) or len(planes) not in (1, 3, 4) or given.is_floating_point():
        raise Unsupported("position_ids is not whole numbers of shape [batch, length]")
    planes, highest = planes.long().expand(-1, *shape), int(planes.max())
    check_positions(config, decoder, int(planes.min()), highest, is_prompt)
    if may_be_packed and len(planes) != 3 and (planes[0].diff() != 1).any():
        raise Unsupported("the positions describe several sequences packed into one row")
    positions, *others = planes[-3:]
    if decoder.switch is not None and highest >= decoder.switch:  # in transformers, the longest row decides for all
        positions = positions + LONG
    following = (planes[-3:].amax((0, 2)) if others else positions[:, -1]) + 1
    for axis, distances in enumerate([other - positions for other in others]):
        if distances.abs().max() >= 1 << AXIS_BITS - 1:
            raise Unsupported("a token's three positions lie too far apart")
        positions = positions | distances % (1 << AXIS_BITS) << LONG_BIT + 1 + axis * AXIS_BITS
    return positions, following.tolist()
