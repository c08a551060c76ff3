"""From a layer's queries, keys and values to attention's operands: norm, rotary, rounding, and storing in the cache."""

from typing import NamedTuple

from lowbit.backends.cpu.blocks import KEY_LENGTH, LEAST_EXPONENT, VALUE_BITS, Record
from lowbit.backends.cpu.jit.arithmetic import (
    across,
    ceil_div,
    fma,
    magnitude_bits,
    maximum,
    minimum,
    power_of_two,
    round_to_int,
    sqrt,
    total,
)
from lowbit.backends.cpu.jit.kernel import Kernel, Team
from lowbit.backends.cpu.jit.language import (
    LANES,
    Float,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Words,
    call,
    constant,
    f32,
    i1,
    i16,
    i32,
    loop,
    overloaded,
    void,
    when,
)
from lowbit.backends.operations import BLOCK_SIZE

TOKENS_PER_TASK = 32


class Heads(NamedTuple):
    """The shape that the attention kernels are generated for."""

    head_dim: int
    group: int  # query heads per key head

    @property
    def record(self) -> Record:
        return Record(self.head_dim)

    @property
    def query_words(self) -> int:
        """A rounded query is pairs of int16, and then its scale."""
        return self.record.width // 2 + 1

    def query(self, queries: Pointer, tokens: Value, kv_head: Value, token: Value) -> Pointer:
        """Rounded queries lie as [key head, token, member of the group]."""
        return queries + (kv_head * tokens + token) * (self.group * self.query_words)

    def locate(self, table: Pointer, block: Value, record: Value) -> Pointer:
        """A record of one of a sequence's blocks, given where the address of its block table is kept."""
        return (table.follow(table.element) + block).follow(i32) + record * self.record.size


@Kernel
def angles(
    team: Team, *, count: Ints, positions: Ints, frequencies: Floats, pairs: Int, scale: Float, out: Floats
) -> None:
    """For each token, the cosines and then the sines of its rotary angles."""
    with team.tasks(count[0]) as token, loop(0, pairs) as pair:
        angle = positions[token].to(f32) * frequencies[pair]
        for half, function in enumerate(("llvm.cos", "llvm.sin")):
            out[(2 * token + half) * pairs + pair] = overloaded(function, angle) * scale


@Kernel
def store_heads(
    team: Team,
    heads: Heads,
    pairs: int,
    normalises: bool,
    *,
    count: Ints,
    slots: Ints,
    tables: Ints,
    qkv: Floats,
    qkv_stride: Int,
    key_column: Int,
    value_column: Int,
    kv_heads: Int,
    layer: Int,
    turns: Floats,
    query_norm: Floats,
    key_norm: Floats,
    eps: Float,
    query_scale: Float,
    queries: Words,
) -> None:
    """Queries go to `queries`; keys and values go to their slots. `pairs` pairs of channels turn."""
    size, record = heads.head_dim, heads.record
    tokens = count[0]
    runs = ceil_div(tokens, TOKENS_PER_TASK)
    with team.tasks(runs * kv_heads) as task:
        head, first = task // runs, task % runs * TOKENS_PER_TASK
        with loop(first, minimum(first + TOKENS_PER_TASK, tokens)) as token:
            row = qkv + token * qkv_stride

            def rounded(source: Pointer, norm: Pointer) -> tuple[Value, Value]:
                x = source.load(size).resize(record.width)
                if normalises:
                    x = x / sqrt(total(x * x) / size + eps) * norm.load(record.width)
                if pairs:
                    x = _rotate(x, turns + token * (2 * pairs), pairs)
                scale = maximum(sqrt(total(x * x)) * (1 / KEY_LENGTH), 1e-30)
                return round_to_int(x * (1 / scale)).to(i16).view(i32), scale

            with loop(0, heads.group) as member:
                words, scale = rounded(row + (head * heads.group + member) * size, query_norm)
                target = heads.query(queries, tokens, head, token) + member * heads.query_words
                target.store(words)
                target.view(f32)[heads.query_words - 1] = scale * query_scale

            slot = slots[token]
            with when(slot >= 0):
                target, place = (
                    heads.locate(tables + token, slot // BLOCK_SIZE, layer * kv_heads + head),
                    slot % BLOCK_SIZE,
                )
                words, scale = rounded(row + key_column + head * size, key_norm)
                for word in range(record.width // 2):
                    (target + place)[word * BLOCK_SIZE] = words[word]
                target.view(f32)[place + record.key_scales] = scale
                _store_value((row + value_column + head * size).load(size).resize(record.width), target, place, record)


def _rotate(x: Value, turns: Pointer, pairs: int) -> Value:
    width = x.lanes or 0
    cos, sin = turns.load(pairs), (turns + pairs).load(pairs)
    turning = x.resize(2 * pairs)
    partners = turning.shuffle([(lane + pairs) % (2 * pairs) for lane in range(2 * pairs)])
    turned = fma(turning, cos.shuffle(range(2 * pairs), cos), partners * (-sin).shuffle(range(2 * pairs), sin))
    return turned.resize(width).shuffle([lane if lane < 2 * pairs else width + lane for lane in range(width)], x)


def _store_value(x: Value, target: Pointer, place: Value, record: Record) -> None:
    peak_exponent = (across(maximum, magnitude_bits(x))[0] >> 23) - 127
    exponent = maximum(peak_exponent + (1 - VALUE_BITS), LEAST_EXPONENT).to(f32)
    target.view(f32)[place + record.exponents] = exponent
    # Write only this token's half of each word: another thread may be writing the other half.
    halves = (target + record.values + place // 2 * record.width).view(i16) + place % 2
    for index, part in enumerate(round_to_int(x * power_of_two(-exponent)).split()):
        mask, where = constant([1, 0] * LANES, i1), halves + 2 * LANES * index
        call("llvm.masked.store.v32i16.p0", void, part.view(i16), where, constant(2, i32), mask)
