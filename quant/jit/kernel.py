"""The decorator that makes a kernel of a Python function."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from itertools import count
from typing import Annotated, Any

from mlx_run.quant.jit import compiler
from mlx_run.quant.jit.control import function
from mlx_run.quant.jit.launcher import ANY_ARRAY, INTEGER, REAL, Launch, builtin
from mlx_run.quant.jit.target import Target
from mlx_run.quant.jit.values import ADDRESS, F32, F64, I64, U8, U32, Pointer, Value

Int = Annotated[Value, INTEGER, I64]
Float = Annotated[Value, REAL, F32]
Bytes = Annotated[Pointer, ANY_ARRAY, U8]
Words = Annotated[Pointer, U32.nbytes, U32]
Ints = Annotated[Pointer, I64.nbytes, I64]
Floats = Annotated[Pointer, F32.nbytes, F32]


def kernel(body: Callable[..., None]) -> Callable[..., Launch]:
    """`body` writes the code of one task. It takes the task's number, then arguments annotated with the types above.

    A named tuple of such types stands for its fields. Keyword-only parameters are settings, fixed when the kernel is
    compiled; their `repr` must identify them:

        @kernel
        def scale(row: Int, x: Floats, size: Int, *, factor: float) -> None: ...

        scale(target, factor=2.0)(len(x), x, x.shape[1])
    """
    _, *annotations = (
        parameter.annotation
        for parameter in inspect.signature(body).parameters.values()
        if parameter.kind != parameter.KEYWORD_ONLY
    )

    def write(settings: dict[str, Any]) -> None:
        with function("task", None, ADDRESS, I64) as (address, task):
            words = (Pointer(I64, address.name) + i for i in count())
            body(task, *(_read(annotation, words) for annotation in annotations), **settings)

    @cache
    def compiled(target: Target, **settings: Hashable) -> Launch:
        (address,) = compiler.load(partial(write, settings), target, body, repr(settings), "task")
        return builtin(address, [field.__metadata__[0] for each in annotations for field in _fields(each) or [each]])

    return compiled


def _fields(annotation: Any) -> list[Any]:
    return list(annotation.__annotations__.values()) if isinstance(annotation, type) else []


def _read(annotation: Any, words: Iterator[Pointer]) -> object:
    if fields := _fields(annotation):
        return annotation(*(_read(field, words) for field in fields))
    (kind, element), word = annotation.__metadata__, next(words)
    if kind >= ANY_ARRAY:
        return Pointer(element, word.view(ADDRESS)[0].name)
    return word.view(F64 if kind == REAL else I64)[0].to(element)
