"""Measuring a model as llama-bench does: random tokens in, a fixed number out, no drafts and no earlier cache."""

import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_run.app.api.model import Model
from mlx_run.app.system import memory
from mlx_run.app.system.planning import fitted
from mlx_run.archs.load.blueprint import Blueprint, fits_float16, plan
from mlx_run.archs.ops.devices import choose_ops
from mlx_run.errors import InputError
from mlx_run.progress import Progress
from mlx_run.quant.files.checkpoint import open_checkpoint
from mlx_run.quant.forms import DENSE
from mlx_run.quant.packed import Packed, host_bytes

PLAIN = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "draft": False}


@dataclass(frozen=True)
class Workload:
    prompt: int = 512
    reply: int = 128
    depth: int = 0
    """Tokens that are already in the cache when the clock starts."""
    repetitions: int = 3


class Speed(NamedTuple):
    prefill: float
    decode: float
    first_token_seconds: float
    peak_bytes: int


class Runner(NamedTuple):
    """`timed(context, new, count)` reads `context` untimed, then `new`, and gives `count` tokens after the first.

    It returns the seconds to that first token, and from there to the last.
    """

    timed: Callable[[list[int], list[int], int], tuple[float, float]]
    vocab_size: int


def measure(runner: Runner, work: Workload, progress: Progress) -> Speed:
    """Medians, after a short run that compiles the kernels."""
    generator = random.Random(0)

    def tokens(count: int) -> list[int]:
        return generator.choices(range(runner.vocab_size), k=count)

    runner.timed([], tokens(min(work.prompt, 64)), 2)
    context, prefills, decodes = tokens(work.depth), [], []
    for done in range(work.repetitions):
        progress("Measuring", done, work.repetitions)
        prefills.append(runner.timed(context, tokens(work.prompt), 0)[0])
        decodes.append(runner.timed(context, tokens(1), work.reply)[1])
    progress("Measuring", work.repetitions, work.repetitions)
    return Speed(work.prompt / median(prefills), work.reply / median(decodes), median(prefills), memory.peak_memory())


def ours(model: Model) -> Runner:
    def timed(context: list[int], new: list[int], count: int) -> tuple[float, float]:
        if context:
            model.generate(context, max_tokens=1, **PLAIN)  # leaves it in the prefix cache
        else:
            model.forget()
        stats = model.generate(context + new, max_tokens=count + 1, **PLAIN).stats
        return stats.first_token_seconds, stats.decode_seconds

    return Runner(timed, model.tokenizer.size)


def check_fits(model: Model, work: Workload) -> None:
    if (needed := work.depth + max(work.prompt, work.reply + 1) + 1) > model.context_length:
        raise InputError(f"The test needs {needed} tokens of context and {model.name} has {model.context_length}.")


def measure_mlx_lm(path: Path, vocab_size: int, work: Workload, progress: Progress, **conversion: Any) -> Speed:
    """On the same weights: a GGUF file, or a model to be quantised, goes through a temporary converted folder."""
    from mlx_run.app.convert.conversion import convert
    from mlx_run.archs.load.mlx_lm_adapter import stock_timer

    with tempfile.TemporaryDirectory() as scratch:
        if open_checkpoint(path).is_gguf or any(conversion.values()):
            source, path = path, Path(scratch) / "model"
            convert(source, path, progress=progress, **conversion)
        mx.reset_peak_memory()
        return measure(Runner(stock_timer(path), vocab_size), work, progress)


def bytes_per_token(path: Path, work: Workload, dtype: str | None, quantize: int | None) -> int:
    """The weights and cache that decoding reads for each token."""
    checkpoint = open_checkpoint(path)
    blueprint = plan(checkpoint, choose_ops(dtype, fits_float16(checkpoint)), quantize)
    blueprint = fitted(blueprint, memory.memory_limit(), blueprint.context_length)
    weights = blueprint.active_bytes if isinstance(blueprint, Blueprint) else blueprint.weight_bytes
    return weights + blueprint.cache_bytes(work.depth + work.reply // 2)


def memory_bandwidth() -> float:
    """Bytes a second, as reached by a plain product of one vector with a matrix far larger than any CPU cache."""
    ops, best = choose_ops("float32"), 0.0
    matrix, vector = Packed(DENSE, ops.allocate((1 << 15, 1 << 12), mx.float32)), mx.ones((1, 1 << 12))
    host_bytes(matrix.codes)[:] = 0  # pages that were never written to would all be one page, in the cache
    for _ in range(64):  # the best of many, since a shared machine's bandwidth comes and goes
        started = time.perf_counter()
        mx.eval(ops.linear(vector, (matrix,)))
        best = max(best, matrix.nbytes / (time.perf_counter() - started))
    return best
