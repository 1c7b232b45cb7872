"""Numbers, vectors and pointers of a kernel. An operation on them computes nothing: it emits an instruction.

As in NumPy, a scalar or a Python number stretches to fit a vector. Unlike there, types never change by themselves.
"""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from mlx_run.quant.jit.assembly import assign, current, emit, target


@dataclass(frozen=True)
class Type:
    """The kinds "half" and "brain" are only stored; `numbers` converts them."""

    kind: Literal["signed", "unsigned", "float", "half", "brain", "pointer"]
    bits: int
    lanes: int = 1

    def __mul__(self, lanes: int) -> "Type":
        return replace(self, lanes=lanes)

    def __str__(self) -> str:
        name = {"float": "float" if self.bits == 32 else "double", "pointer": "ptr"}.get(self.kind, f"i{self.bits}")
        return name if self.lanes == 1 else f"<{self.lanes} x {name}>"

    @property
    def nbytes(self) -> int:
        return self.bits * self.lanes // 8

    def __call__(self, number: "Operand") -> "Value":
        """A constant of this type, or a value stretched to its lanes."""
        if isinstance(number, Value):
            return number.stretch(self.lanes)
        return Value(self, self._spell(number) if self.lanes == 1 else f"splat ({(self * 1)(number)})")

    def of(self, numbers: Iterable[float]) -> "Value":
        """A constant vector."""
        elements = [str((self * 1)(number)) for number in numbers]
        return Value(self * len(elements), f"<{', '.join(elements)}>" if elements[1:] else elements[0].split()[1])

    def _spell(self, number: float) -> str:
        if self.kind == "float":  # LLVM wants the exact value, as a double
            return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
        half = 1 << (self.bits - 1)
        return str((int(number) + half) % (2 * half) - half)


BOOL, U8, U16, U32, U64 = (Type("unsigned", bits) for bits in (1, 8, 16, 32, 64))
I8, I16, I32, I64 = (Type("signed", bits) for bits in (8, 16, 32, 64))
F16, BF16, F32, F64 = Type("half", 16), Type("brain", 16), Type("float", 32), Type("float", 64)
ADDRESS = Type("pointer", 64)

Operator = Callable[["Value", "Operand"], "Value"]


def _operator(signed: str, unsigned: str = "", floating: str = "", *, swapped: bool = False) -> Operator:
    def apply(left: "Value", right: "Operand") -> "Value":
        a, b = alike(right, left) if swapped else alike(left, right)
        instruction = {"float": floating, "unsigned": unsigned or signed}.get(a.type.kind, signed)
        return Value(BOOL * a.lanes if "cmp" in instruction else a.type, assign(f"{instruction} {a}, {b.name}"))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    type: Type
    name: str

    __add__ = __radd__ = _operator("add", floating="fadd")
    __sub__ = _operator("sub", floating="fsub")
    __rsub__ = _operator("sub", floating="fsub", swapped=True)
    __mul__ = __rmul__ = _operator("mul", floating="fmul")
    __truediv__ = _operator("", floating="fdiv")
    __rtruediv__ = _operator("", floating="fdiv", swapped=True)
    __floordiv__ = _operator("udiv")  # nothing negative is ever divided
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr", "lshr")
    __lt__ = _operator("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _operator("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _operator("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "icmp uge", "fcmp oge")
    equals = _operator("icmp eq", floating="fcmp oeq")

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return call("llvm.fabs", self.type, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known until it runs; use `when` or `where`")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def to(self, element: Type) -> "Value":
        """The same numbers in another type."""
        old, new = self.type, element * self.lanes
        if str(old) == str(new):
            return Value(new, self.name)
        if old.kind == "float":
            instruction = "fptrunc" if new.kind == "float" else "fptosi"
        elif new.kind == "float":
            instruction = "sitofp" if old.kind == "signed" else "uitofp"
        else:
            instruction = "trunc" if new.bits < old.bits else "sext" if old.kind == "signed" else "zext"
        return Value(new, assign(f"{instruction} {self} to {new}"))

    def view(self, element: Type) -> "Value":
        """The same bits as another type."""
        new = element * (self.type.bits * self.lanes // element.bits)
        return Value(new, assign(f"bitcast {self} to {new}"))

    def pick(self, lanes: Iterable[int], more: "Value | None" = None) -> "Value":
        """The given lanes of this vector, which `more` continues."""
        lanes = list(lanes)
        vector = f"<{self.lanes} x {self.type * 1}>"
        a, b = (f"{vector} " + assign(f"bitcast {v} to {vector}") for v in (self, self if more is None else more))
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        picked, new = assign(f"shufflevector {a}, {b}, {mask}"), self.type * len(lanes)
        return Value(new, assign(f"bitcast <{len(lanes)} x {self.type * 1}> {picked} to {new}"))

    def stretch(self, lanes: int) -> "Value":
        return self if self.lanes == lanes else self.pick([0] * lanes)


Operand = Value | float
Index = Value | int


def alike(*operands: Operand) -> list[Value]:
    widest = max((operand.type for operand in operands if isinstance(operand, Value)), key=lambda t: t.lanes)
    return [widest(operand) for operand in operands]


def call(function: str, result: Type | None, *arguments: "Value | Pointer") -> Value:
    """Call an intrinsic, a function of the process or of this module, or a function's address."""
    if not function.startswith(("llvm.", "%")):  # LLVM declares its intrinsics itself
        types = ", ".join(str(argument.type) for argument in arguments)
        current().declarations.setdefault(function, f"declare {result or 'void'} @{function}({types})")
    callee = function if function.startswith("%") else f"@{function}"
    line = f"call {result or 'void'} {callee}({', '.join(map(str, arguments))})"
    if result is None:
        emit(line)
        return I64(0)
    return Value(result, assign(line))


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    a, b = (value.stretch(max(value.lanes, condition.lanes)) for value in alike(then, otherwise))
    return Value(a.type, assign(f"select {condition}, {a}, {b}"))


def minimum(a: Value, b: Operand) -> Value:
    """Like `maximum`, it keeps a NaN in `a`."""
    return where(a > b, b, a)


def maximum(a: Value, b: Operand) -> Value:
    return where(a < b, b, a)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, in one instruction where there is one."""
    operands = alike(a, b, c)
    return call("llvm.fmuladd", operands[0].type, *operands)


@dataclass(frozen=True, eq=False)
class Pointer:
    """Counts in elements. An element may be a vector, and a vector may be stored over scalar elements."""

    element: Type
    name: str
    type = ADDRESS

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> "Pointer":
        return Pointer(self.element, assign(f"getelementptr {self.element}, {self}, {I64(offset)}"))

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load(self.element.lanes)

    def __setitem__(self, index: Index, value: Operand) -> None:
        emit(f"store {value if isinstance(value, Value) else self.element(value)}, {self + index}, align 1")

    def load(self, lanes: int) -> Value:
        return Value(self.element * lanes, assign(f"load {self.element * lanes}, {self}, align 1"))

    def view(self, element: Type) -> "Pointer":
        return Pointer(element, self.name)

    def exists(self) -> Value:
        return Value(BOOL, assign(f"icmp ne {self}, null"))

    def prefetch(self, once: bool = False) -> None:
        """Start fetching this cache line, at any address. One that is read `once` need not displace others."""
        spares_cache = once and target().cpu.startswith("znver")  # only on these is it known to cost no bandwidth
        call("llvm.prefetch", None, self, I32(0), I32(0 if spares_cache else 2), I32(1))
