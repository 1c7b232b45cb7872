"""A Metal kernel that stands in for its twin only where it has been seen to agree with it."""

import re
import sys
from collections.abc import Callable, Hashable, Iterable
from importlib.resources import files
from typing import Any, Generic, TypeVar, cast

import mlx.core as mx

from mlx_run.quant.metal.launch import Launch

Result = TypeVar("Result")
Compiled = Callable[..., list[mx.array]]

CONSTANT_BELOW = 8
"""MLX passes an input with fewer elements in another address space, which makes another program."""
# As a share of a row's largest value: a few roundings of the type.
TOLERANCE = {mx.float32: 1e-4, mx.float16: 4e-3, mx.bfloat16: 3e-2, mx.uint32: 0.0}
# MLX's compiler sees no files, and a body cannot define functions, so what it includes is put before it.
_INCLUDE = re.compile(r'^#include "(.+)\.metal"$', re.MULTILINE)


class CheckError(Exception):
    """A kernel's result is not its twin's."""


class Kernel(Generic[Result]):
    """`plan`, `twin` and `samples` all take the operation's arguments. A case with no plan goes to the twin.

    MLX compiles a program for each variant of a launch, and reports a failure only when the result is evaluated. So
    before a variant first enters a model's graph, it is evaluated alone on `samples`, made-up arguments like the real.
    """

    def __init__(
        self,
        name: str,
        plan: Callable[..., Launch | None],
        twin: Callable[..., Result],
        samples: Callable[..., Iterable[tuple[Any, ...]]],
        reference: Callable[..., Result] | None = None,
    ) -> None:
        """The check compares with `reference`, if the twin is not exact enough for that."""
        self.name, self._plan, self._twin, self._samples = name, plan, twin, samples
        self._reference = reference or twin
        self.passed: dict[Hashable, Compiled] = {}
        self.problem: str | None = None
        """Why the twin runs instead, from then on for every variant."""

    def __call__(self, *arguments: Any) -> Result:
        if self.problem is None and (launch := self._plan(*arguments)) and 0 not in launch.groups:
            variant = variant_of(launch)
            if compiled := self.passed.get(variant) or self._admit(launch, variant, arguments):
                outputs = run(compiled, launch)
                return outputs[0] if len(outputs) == 1 else tuple(outputs)  # type: ignore[return-value]
        return self._twin(*arguments)

    def _admit(self, launch: Launch, variant: Hashable, arguments: tuple[Any, ...]) -> Compiled | None:
        try:
            compiled = build(launch)
            for sample in self._samples(*arguments):
                self.check(compiled, variant, sample)
        except Exception as error:  # whatever went wrong, the twin is right
            if lacks_memory(error):  # no fault of the kernel's, and the twin would need more
                raise
            self.problem = _gist(error)
            print(f"mlx-run: using plain MLX in place of the Metal kernel {self.name}: {self.problem}", file=sys.stderr)
            return None
        self.passed[variant] = compiled
        return compiled

    def check(self, compiled: Compiled, variant: Hashable, sample: tuple[Any, ...]) -> None:
        launch, twins = self._plan(*sample), self._reference(*sample)
        if launch is None or variant_of(launch) != variant:
            raise CheckError("it has no check for these arguments")
        wanted: tuple[Any, ...] = twins if isinstance(twins, tuple) else (twins,)
        mx.eval(wanted)  # first, so that an evaluation which fails holds nothing but the kernel
        results = run(compiled, launch)
        mx.eval(results)
        for name, got, want in zip(launch.outputs, results, wanted, strict=True):
            if not _agree(got, want):
                raise CheckError(f"its output `{name}` differs from MLX's")


def lacks_memory(error: Exception) -> bool:
    """By the words of MLX's allocator and of Metal's command buffers."""
    return isinstance(error, MemoryError) or bool(re.search(r"malloc\]|Insufficient Memory", str(error)))


def variant_of(launch: Launch) -> Hashable:
    """All that MLX's generated source depends on."""
    inputs = launch.inputs.values()
    forms: list[object] = [(x.dtype, x.size < CONSTANT_BELOW) if type(x) is mx.array else type(x) for x in inputs]
    return (launch.source, launch.header, launch.template, *forms)


def read_source(name: str) -> str:
    return (files("mlx_run") / f"{name}.metal").read_text("utf-8")


def build(launch: Launch) -> Compiled:
    given = [name for name, value in launch.inputs.items() if value is not None]
    body = read_source(launch.source)
    header = [f"#define HAS_{name.upper()}\n" for name in given]
    header += [*map(read_source, ["quant/metal/common", *_INCLUDE.findall(body)])]
    header.append(_INCLUDE.sub(lambda line: read_source(line[1]), launch.header))
    kernel = mx.fast.metal_kernel(
        name=launch.source.rpartition("/")[2],
        input_names=given,
        output_names=list(launch.outputs),
        header="".join(header),
        source=_INCLUDE.sub("", body),
    )
    return cast(Compiled, kernel)


def run(compiled: Compiled, launch: Launch) -> list[mx.array]:
    shapes, dtypes = zip(*launch.outputs.values(), strict=True)
    return compiled(
        inputs=[value for value in launch.inputs.values() if value is not None],
        output_shapes=shapes,
        output_dtypes=dtypes,
        template=launch.template,
        grid=(launch.threads, *launch.groups),
        threadgroup=(launch.threads, 1, 1),
    )


def _agree(got: mx.array, want: mx.array) -> bool:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    wide = want.astype(mx.float32)
    allowed = TOLERANCE[want.dtype] * wide.abs().max(axis=-1, keepdims=True)
    return bool(((got.astype(mx.float32) - wide).abs() <= allowed).all())  # false for a NaN


def _gist(error: Exception) -> str:
    """Of a compiler's many lines, the first error."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if "error:" in line), lines[0]).strip()[:200]
