"""The language that kernels are written in.

Running a kernel's Python emits LLVM instructions. `with loop(...)` and `with when(...)` are the machine's control
flow; Python's own `for` and `if` run at generation time, and so unroll and specialise. Scalars broadcast to vectors.
Vectors may have any length: LLVM splits them to fit the target's registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any

from llvmlite import ir

LANES = 16
CACHE_LINE = 64

i1, i8, i16, i32, i64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
f16, f32 = ir.HalfType(), ir.FloatType()
ptr, void = ir.PointerType(), ir.VoidType()

current: ContextVar[ir.IRBuilder] = ContextVar("builder")


def vector(element: ir.Type, lanes: int | None = LANES) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


class _BrainFloat(ir.HalfType):
    """Only for an intrinsic's signature. llvmlite has no such type."""

    def __str__(self) -> str:
        return "bfloat"


bf16 = object.__new__(_BrainFloat)


def _bits(element: ir.Type) -> int:
    return element.width if isinstance(element, ir.IntType) else 16 if isinstance(element, ir.HalfType) else 32


class Value:
    """A scalar or a vector. Integers are signed unless a method says otherwise."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm
        self.type = llvm.type
        self.lanes: int | None = getattr(self.type, "count", None)
        self.element = self.type.element if self.lanes else self.type
        self.is_float = self.element in (f16, f32)

    def match(self, other: Operand) -> tuple[ir.Value, ir.Value]:
        if not isinstance(other, Value):
            other = constant(other, self.element)
        lanes = self.lanes or other.lanes
        return self.splat(lanes).llvm, other.splat(lanes).llvm

    def _binary(self, other: Operand, integer: str, floating: str = "") -> Value:
        return Value(getattr(current.get(), floating if self.is_float else integer)(*self.match(other)))

    def _compare(self, other: Operand, relation: str) -> Value:
        builder = current.get()
        return Value((builder.fcmp_ordered if self.is_float else builder.icmp_signed)(relation, *self.match(other)))

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "add", "fadd")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "sub", "fsub")

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "mul", "fmul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "", "fdiv")

    def __floordiv__(self, other: Operand) -> Value:
        """Of integers that are not negative, as is `%`."""
        return self._binary(other, "udiv")

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "urem")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "and_")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "or_")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "ashr")

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return constant(other, self.element) - self

    def __rtruediv__(self, other: float) -> Value:
        return constant(other, self.element) / self

    def __neg__(self) -> Value:
        return Value(current.get().fneg(self.llvm)) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return overloaded("llvm.fabs", self)

    def __lt__(self, other: Operand) -> Value:
        return self._compare(other, "<")

    def __le__(self, other: Operand) -> Value:
        return self._compare(other, "<=")

    def __gt__(self, other: Operand) -> Value:
        return self._compare(other, ">")

    def __ge__(self, other: Operand) -> Value:
        return self._compare(other, ">=")

    def equals(self, other: Operand) -> Value:
        return self._compare(other, "==")

    def differs(self, other: Operand) -> Value:
        return self._compare(other, "!=")

    def within(self, size: Operand) -> Value:
        """`0 <= self < size`, in one comparison."""
        return Value(current.get().icmp_unsigned("<", *self.match(size)))

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is only known at run time: branch on it with `when`")

    def __getitem__(self, lane: Value | int) -> Value:
        return Value(current.get().extract_element(self.llvm, lane.llvm if isinstance(lane, Value) else i32(lane)))

    def to(self, element: ir.Type, signed: bool = True) -> Value:
        """Convert each lane's value. Floats become integers through `round_to_int`, which cannot be undefined."""
        if element == self.element:
            return self
        if element == f32:
            operation = "fpext" if self.is_float else "sitofp"
        else:
            assert not self.is_float
            operation = "trunc" if element.width < self.element.width else "sext" if signed else "zext"
        return Value(getattr(current.get(), operation)(self.llvm, vector(element, self.lanes)))

    def view(self, element: ir.Type) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.lanes and self.lanes * _bits(self.element) // _bits(element)
        return Value(current.get().bitcast(self.llvm, vector(element, lanes)))

    def splat(self, lanes: int | None = LANES) -> Value:
        if self.lanes == lanes:
            return self
        assert lanes and not self.lanes, f"cannot broadcast {self.type} to {lanes} lanes"
        if isinstance(self.llvm, ir.Constant):
            return Value(vector(self.type, lanes)(self.llvm))
        single = current.get().insert_element(vector(self.type, 1)(None), self.llvm, i32(0))
        return Value(single).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes. Those past this vector's last come from `other`, or are zero."""
        second = self.type(None) if other is None else other.llvm
        return Value(current.get().shuffle_vector(self.llvm, second, constant(lanes, i32).llvm))

    def resize(self, lanes: int) -> Value:
        """Cut off, or pad with zeros."""
        assert self.lanes
        return self if lanes == self.lanes else self.shuffle([min(lane, self.lanes) for lane in range(lanes)])

    def split(self, lanes: int = LANES) -> list[Value]:
        assert self.lanes
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]


Operand = Value | int | float


class Pointer:
    """An address that steps by whole elements. Nothing checks its bounds."""

    def __init__(self, llvm: ir.Value, element: ir.Type) -> None:
        self.llvm, self.element = llvm, element

    def __add__(self, count: Value | int) -> Pointer:
        index = count.to(i64).llvm if isinstance(count, Value) else i64(count)
        return Pointer(current.get().gep(self.llvm, [index], source_etype=self.element), self.element)

    def view(self, element: ir.Type) -> Pointer:
        return Pointer(self.llvm, element)

    def load(self, lanes: int | None = LANES) -> Value:
        return Value(current.get().load(self.llvm, typ=vector(self.element, lanes), align=1))

    def store(self, value: Value, mask: Value | None = None) -> None:
        """With a mask, the other lanes' memory is not touched."""
        if mask is None:
            current.get().store(value.llvm, self.llvm, align=1)
        else:
            name = f"llvm.masked.store.v{value.lanes}{value.element.intrinsic_name}.p0"
            call(name, void, value, self, constant(1, i32), mask)

    def __getitem__(self, index: Value | int) -> Value:
        """One element, or one for each lane of a vector of indices."""
        if isinstance(index, Value) and index.lanes:
            return assemble([self[index[lane]] for lane in range(index.lanes)])
        return (self + index).load(None)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        (self + index).store(value)

    def follow(self, element: ir.Type) -> Pointer:
        """The pointer that is stored here."""
        return Pointer(self.view(ptr).load(None).llvm, element)

    def is_set(self) -> Value:
        return Value(current.get().icmp_unsigned("!=", self.llvm, ptr(None)))

    def prefetch(self, level: int = 1, writes: bool = False) -> None:
        """Start fetching into that cache level. Any address is safe."""
        call("llvm.prefetch.p0", void, self, *(constant(flag, i32) for flag in (int(writes), 4 - level, 1)))

    def fetch_add(self, amount: Value) -> Value:
        return Value(current.get().atomic_rmw("add", self.llvm, amount.llvm, "acq_rel"))

    def load_shared(self) -> Value:
        """Read what another thread published with `fetch_add`."""
        return Value(current.get().load_atomic(self.llvm, "acquire", 8, typ=self.element))


# Annotations of a kernel's run-time arguments
Int = Annotated[Value, i64]
Float = Annotated[Value, f32]
Bytes = Annotated[Pointer, i8]
Words = Annotated[Pointer, i32]
Ints = Annotated[Pointer, i64]
Floats = Annotated[Pointer, f32]


class Variable:
    """A value that changes in loops and branches. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._lanes = initial.lanes
        self._slot = stack(initial.element, initial.lanes or 1)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value)


def stack(element: ir.Type, count: int) -> Pointer:
    builder = current.get()
    with builder.goto_entry_block():
        slot = builder.alloca(ir.ArrayType(element, count))
        slot.align, slot.type = CACHE_LINE, ptr
    return Pointer(slot, element)


def constant(value: float | Sequence[float], element: ir.Type = i64) -> Value:
    if isinstance(value, Sequence):
        return Value(vector(element, len(value))([constant(lane, element).llvm for lane in value]))
    return Value(element(float(value) if element == f32 else value))


def zeros(element: ir.Type, lanes: int = LANES) -> Value:
    return constant(0, element).splat(lanes)


def select(condition: Value, yes: Value, no: Operand) -> Value:
    return Value(current.get().select(condition.llvm, *yes.splat(yes.lanes or condition.lanes).match(no)))


def concatenate(parts: Sequence[Value]) -> Value:
    """Join a power-of-two number of equal vectors."""
    while len(parts) > 1:
        parts = [low.shuffle(range(2 * (low.lanes or 0)), high) for low, high in zip(parts[::2], parts[1::2])]
    return parts[0]


def assemble(scalars: Sequence[Value]) -> Value:
    result = vector(scalars[0].type, len(scalars))(None)
    for lane, scalar in enumerate(scalars):
        result = current.get().insert_element(result, scalar.llvm, i32(lane))
    return Value(result)


def call(name: str, result: ir.Type, *arguments: Value | Pointer) -> Value:
    builder, values = current.get(), [argument.llvm for argument in arguments]
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [value.type for value in values]), name
    )
    return Value(builder.call(function, values))


def by_parts(parts: int, name: str, result: ir.Type, *arguments: Value) -> Value:
    """Apply an intrinsic for narrower registers to each of that many parts of the arguments."""
    pieces = (argument.split((argument.lanes or 0) // parts) for argument in arguments)
    return concatenate([call(name, result, *piece) for piece in zip(*pieces)])


def call_address(address: Pointer, *arguments: Value | Pointer) -> None:
    builder, values = current.get(), [argument.llvm for argument in arguments]
    signature = ir.FunctionType(void, [value.type for value in values])
    address.llvm.type = signature.as_pointer()  # llvmlite reads the signature from the callee's type
    builder.call(address.llvm, values)


def overloaded(name: str, first: Value, *rest: Operand) -> Value:
    """An intrinsic whose arguments and result all have `first`'s type."""
    suffix = (f"v{first.lanes}" if first.lanes else "") + first.element.intrinsic_name
    return call(f"{name}.{suffix}", first.type, first, *(Value(first.match(other)[1]) for other in rest))


def fence(constraint: str, values: Sequence[Value]) -> None:
    """An empty instruction that needs these values in registers of that class, and that no load may cross."""
    signature, constraints = ir.FunctionType(void, [x.type for x in values]), [constraint] * len(values)
    current.get().asm(signature, "", ",".join([*constraints, "~{memory}"]), [x.llvm for x in values], True)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with current.get().if_then(condition.llvm):
        yield


@contextmanager
def repeat() -> Iterator[Any]:
    """Loop until the function that this yields is called with a false condition."""
    builder = current.get()
    top, end = builder.append_basic_block(), builder.append_basic_block()

    def proceed_if(condition: Value) -> None:
        body = builder.append_basic_block()
        builder.cbranch(condition.llvm, body, end)
        builder.position_at_end(body)

    builder.branch(top)
    builder.position_at_end(top)
    yield proceed_if
    builder.branch(top)
    builder.position_at_end(end)


@contextmanager
def loop(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
    counter = Variable(start if isinstance(start, Value) else constant(start))
    with repeat() as proceed_if:
        index = counter.value
        proceed_if(index < stop)
        yield index
        counter.value = index + step
