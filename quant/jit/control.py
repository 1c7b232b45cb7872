"""Functions, loops, branches and variables of a kernel. A Python `for` unrolls; `with loop(...)` is a real loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mlx_run.quant.jit.assembly import current, emit
from mlx_run.quant.jit.values import I64, Index, Operand, Pointer, Type, Value


@contextmanager
def function(name: str, result: Type | None, *parameters: Type) -> Iterator[list[Value]]:
    """Define a function. One with a result must end in `give`."""
    assembly = current()
    arguments = [Value(parameter, "%" + assembly.name()) for parameter in parameters]
    assembly.declarations[name] = ""
    # Without the attribute, LLVM splits 512-bit vectors in two on some processors that have them.
    emit(f'define {result or "void"} @{name}({", ".join(map(str, arguments))}) nounwind "prefer-vector-width"="512" {{')
    assembly.entry = len(assembly.lines)
    yield arguments
    emit("unreachable }" if result else "ret void }")


def give(result: Value) -> None:
    """Return from the function."""
    emit(f"ret {result}")
    emit(f"{current().name()}:")


def stack(element: Type, count: int = 1) -> Pointer:
    """Uninitialised memory that lasts as long as the call."""
    assembly = current()
    name = "%" + assembly.name()
    assembly.lines.insert(assembly.entry, f"{name} = alloca [{count} x {element}], align 64")
    return Pointer(element, name)


def zeroed_stack(element: Type, count: int) -> Pointer:
    array = stack(element, count)
    with loop(count) as i:
        array[i] = 0
    return array


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = stack(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, value: Operand) -> None:
        self._slot[0] = value


@contextmanager
def when(condition: Value) -> Iterator[None]:
    body, end = current().name(), current().name()
    emit(f"br {condition}, label %{body}, label %{end}\n{body}:")
    yield
    emit(f"br label %{end}\n{end}:")


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    test = current().name()
    emit(f"br label %{test}\n{test}:")
    with when(condition()):
        yield
        emit(f"br label %{test}\n{current().name()}:")


@contextmanager
def loop(stop: Index, *, start: Index = 0, step: Index = 1) -> Iterator[Value]:
    counter = Variable(I64(start))
    with while_(lambda: counter.value < stop):
        yield counter.value
        counter.value += step
