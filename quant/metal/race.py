"""Timing a plane type under our kernels against the wider form under MLX's, and remembering the result."""

import hashlib
import json
import math
import platform
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlx_run.home import home, write_whole
from mlx_run.quant.forms import Form
from mlx_run.quant.metal.launches import declaration
from mlx_run.quant.metal.samples import random_weights
from mlx_run.quant.packed import Packed
from mlx_run.quant.planes import Planes
from mlx_run.quant.products import Products

SIDE = 4096
"""Of the matrices, which are as large as an 8B model's attention has."""
MATRICES = 8
"""Taken in turn, so that the chip's cache holds no more of them than of a model."""
PROMPT = 512
PRODUCTS = {1: 48, PROMPT: 2}
"""For each count of tokens, how many products are timed together: enough to outweigh the wait for the GPU."""
ROUNDS = 5
SECONDS = 0.15
"""No round but the first starts later than this. A file has up to five types, which should take a second in all."""
FAILURE_LASTS = 24 * 3600
"""Seconds. The cause may have been a passing one, such as a GPU that another program reset."""


class Times(NamedTuple):
    """Seconds for one product."""

    token: float
    prompt: float
    wider_token: float
    wider_prompt: float

    @property
    def slowdown(self) -> float:
        return max(self.token / self.wider_token, self.prompt / self.wider_prompt)


FAILED = Times(math.inf, math.inf, 1.0, 1.0)
TIE = Times(1.0, 1.0, 1.0, 1.0)


def run(products: Products, form: Planes) -> Times:
    """The sides take turns and each keeps its best time, so that other work on the GPU favours neither."""
    sides = [_matrices(each, products.dtype) for each in (form, form.wider)]
    heats = [(matrices, tokens) for matrices in sides for tokens in PRODUCTS]
    for matrices, tokens in heats:
        _seconds(products, matrices, tokens, 1)  # compiles
    best, deadline = [math.inf] * len(heats), time.perf_counter() + SECONDS
    for _ in range(ROUNDS):
        for index, (matrices, tokens) in enumerate(heats):
            best[index] = min(best[index], _seconds(products, matrices, tokens, PRODUCTS[tokens]))
        if time.perf_counter() > deadline:
            break
    return Times(*best)


def _matrices(form: Form, dtype: mx.Dtype) -> list[Packed]:
    rows = random_weights(form, (16, SIDE), dtype)
    copies = [[mx.tile(array, (SIDE // 16, 1)) for array in rows.arrays] for _ in range(MATRICES)]
    mx.eval(copies)
    return [Packed(form, codes, tuple(scaling)) for codes, *scaling in copies]


def _seconds(products: Products, matrices: list[Packed], tokens: int, count: int) -> float:
    """Each product waits for the last, as in a model. Building the graph is not timed."""
    x = mx.zeros((tokens, SIDE), products.dtype)
    mx.eval(x)
    for index in range(count):
        x = products.linear(x, (matrices[index % len(matrices)],))
    start = time.perf_counter()
    mx.eval(x)
    return (time.perf_counter() - start) / count


def recall(form: Planes, dtype: mx.Dtype) -> Times | None:
    with suppress(OSError, ValueError, TypeError):  # a damaged record is raced again
        path = _path(form, dtype)
        times = Times(*map(float, json.loads(path.read_bytes())))
        has_lapsed = times == FAILED and time.time() - path.stat().st_mtime > FAILURE_LASTS
        return times if all(seconds > 0 for seconds in times) and not has_lapsed else None
    return None


def remember(form: Planes, dtype: mx.Dtype, times: Times) -> None:
    with suppress(OSError):  # with a full or read-only disk, the next start races again
        write_whole(_path(form, dtype), json.dumps(times).encode())


def forget() -> set[str]:
    """Every result. Returns the names of their types."""
    paths = list((home() / "races").glob("*.json"))
    for path in paths:
        with suppress(OSError):
            path.unlink()
    return {path.name.partition("-")[0] for path in paths}


def _path(form: Planes, dtype: mx.Dtype) -> Path:
    """Named by all that the result depends on. Metal's compiler comes with the system."""
    info = mx.device_info()
    versions = (platform.release(), mx.__version__)  # type: ignore[attr-defined]
    machine = (info.get("device_name"), info.get("architecture"), *versions)
    digest = hashlib.sha256(repr((machine, dtype, declaration(form, 0), form.wider)).encode() + _kernels()).hexdigest()
    return home() / "races" / f"{form.name}-{digest[:16]}.json"


@cache
def _kernels() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.metal")))
