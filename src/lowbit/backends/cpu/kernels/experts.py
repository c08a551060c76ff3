"""Send tokens to their experts, and add up what comes back.

A choice is one of a token's `top_k` experts; choice `token * top_k + i` is its i-th best. Between `group_choices` and
`combine`, each choice has a row of its own, and an expert's rows lie together.
"""

from lowbit.backends.cpu.jit.arithmetic import LOG2_E, across, ceil_div, exp2, fma, maximum, minimum, sigmoid, total
from lowbit.backends.cpu.jit.kernel import Kernel, Team
from lowbit.backends.cpu.jit.language import (
    LANES,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Variable,
    constant,
    f32,
    i32,
    i64,
    loop,
    select,
    stack,
    when,
)
from lowbit.backends.cpu.kernels.matmul import RUN_WORDS
from lowbit.backends.cpu.kernels.strip import ROWS_PER_TASK
from lowbit.formats import padded

TOKENS_PER_TASK = 16


def most_runs(experts: int, choices: int) -> int:
    return experts + choices // ROWS_PER_TASK


@Kernel
def choose(
    team: Team,
    experts: int,
    renormalises: bool,
    *,
    count: Ints,
    logits: Floats,
    stride: Int,
    top_k: Int,
    chosen: Ints,
    weights: Floats,
) -> None:
    """Each choice's expert and weight. The experts differ and are in range, whatever the logits hold."""
    lanes = constant(range(padded(experts, LANES)), i32)
    with team.tasks(ceil_div(count[0], TOKENS_PER_TASK)) as task:
        with loop(task * TOKENS_PER_TASK, minimum((task + 1) * TOKENS_PER_TASK, count[0])) as token:
            x = select(lanes < experts, (logits + token * stride).load(lanes.lanes), -1e30)
            powers = exp2((x - across(maximum, x)[0]) * LOG2_E)
            left, taken = (
                Variable(select(lanes < experts, powers.view(i32) & 0x7FFFFFFF, -1)),
                Variable(constant(0, f32)),
            )
            with loop(token * top_k, (token + 1) * top_k) as choice:
                best = across(maximum, left.value)[0]
                expert = across(minimum, select(left.value.equals(best), lanes, experts))[0]
                chosen[choice], weights[choice] = expert.to(i64), best.view(f32)
                left.value, taken.value = select(lanes.differs(expert), left.value, -1), taken.value + best.view(f32)
            whole = taken.value if renormalises else total(powers)
            with loop(token * top_k, (token + 1) * top_k) as choice:
                weights[choice] = weights[choice] / whole


@Kernel
def group_choices(
    team: Team,
    experts: int,
    *,
    count: Ints,
    top_k: Int,
    chosen: Ints,
    row_count: Ints,
    row_of: Ints,
    token_of: Ints,
    runs: Ints,
) -> None:
    """A counting sort. It gives each choice's row, each row's token, and the matmul's list of runs."""
    with team.tasks(constant(1)):
        choices, places = count[0] * top_k, stack(i64, experts)
        with loop(0, experts) as expert:
            places[expert] = constant(0)
        with loop(0, choices) as choice:
            places[chosen[choice]] += 1
        row_count[0], runs[0] = constant(0), constant(0)
        with loop(0, experts) as expert:
            first = row_count[0]
            stop = first + places[expert]
            with loop(first, stop, ROWS_PER_TASK) as start:
                for field, value in enumerate((start, minimum(start + ROWS_PER_TASK, stop), expert)):
                    runs[runs[0] * RUN_WORDS + field + 1] = value
                runs[0] += 1
            places[expert], row_count[0] = first, stop
        with loop(0, choices) as choice:
            row = places[chosen[choice]]
            row_of[choice], token_of[row], places[chosen[choice]] = row, choice // top_k, row + 1


@Kernel
def combine(
    team: Team,
    *,
    count: Ints,
    top_k: Int,
    row_of: Ints,
    weights: Floats,
    results: Floats,
    shared: Floats,
    gates: Floats,
    gate_stride: Int,
    out: Floats,
    stride: Int,
    width: Int,
) -> None:
    """Add each token's weighted results to `out`, best expert first. All rows of `width` floats have one `stride`."""
    with team.tasks(count[0]) as token:

        def add(row: Pointer, weight: Value) -> None:
            with loop(0, width, LANES) as column:
                target = out + token * stride + column
                target.store(fma((row + column).load(), weight, target.load()))

        with loop(token * top_k, (token + 1) * top_k) as choice:
            add(results + row_of[choice] * stride, weights[choice])
        with when(shared.is_set()):
            gate = Variable(constant(1, f32))
            with when(gates.is_set()):
                gate.value = sigmoid(gates[token * gate_stride])
            add(shared + token * stride, gate.value)
