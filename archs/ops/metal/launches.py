"""How each operation of `Ops` is given to its kernel. The names are those in the `.metal` files.

Only a model's fixed settings are template values, which are compiled in; lengths are data.
"""

from typing import NamedTuple

import mlx.core as mx

from mlx_run.archs.ops.specs import Activation, Branch, Norm, Rotation, Routing
from mlx_run.quant.packed import Packed

LANES = 32
# A compiled kernel may allow fewer than Metal's 1024 threads in a group, by the registers that it needs.
THREADS = 256
SOFTMAX_THREADS = 512


class Launch(NamedTuple):
    """An input that is None is left out. Python numbers arrive as float or int scalars."""

    source: str
    inputs: dict[str, mx.array | float | None]
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]]
    template: tuple[tuple[str, int | mx.Dtype], ...]
    threads: int
    groups: tuple[int, int]
    """Threadgroups along y and z."""


def softmax(scores: mx.array, scale: float, mask: mx.array | None, causal: bool) -> Launch:
    keys = scores.shape[-1]
    mask_rows = None if mask is None else mask.size // keys
    return Launch(
        "softmax",
        {"scores": scores, "scale": float(scale), "mask": mask, "mask_rows": mask_rows},
        {"shares": (scores.shape, scores.dtype)},
        (("T", scores.dtype), ("CAUSAL", causal)),
        _threads_for(keys // 4, SOFTMAX_THREADS),
        (scores.size // keys, 1),
    )


def norm(dtype: mx.Dtype, x: mx.array, norm: Norm) -> Launch:
    width = x.shape[-1]
    threads = _threads_for(width, THREADS)
    return Launch(
        "norm",
        {"x": x, "weight": norm.weight, "shift": norm.bias, "eps": float(norm.eps)},
        {"normed": (x.shape, dtype)},
        (("T", dtype), ("WIDTH", width), ("THREADS", threads)),
        threads,
        (x.size // width, 1),
    )


def add_norm(dtype: mx.Dtype, stream: mx.array, branch: Branch, then: Norm) -> Launch:
    launch = norm(dtype, stream, then)
    launch.inputs.update(branch=branch.values, branch_bias=branch.bias, branch_scale=float(branch.scale))
    return launch._replace(outputs={"summed": (stream.shape, mx.float32), **launch.outputs})


def activate(x: mx.array, activation: Activation, bias: mx.array | None) -> Launch:
    *leading, inputs = x.shape
    width = inputs if activation.kind == "gelu_tanh" else inputs // 2
    threads = _threads_for(width, THREADS)
    return Launch(
        "activate",
        {"x": x, "shift": bias, "limit": float(activation.limit)},
        {"activated": ((*leading, width), x.dtype)},
        (("T", x.dtype), ("SWIGLU", activation.kind == "swiglu"), ("GEGELU", activation.kind == "gegelu")),
        threads,
        (-(-width // threads), x.size // inputs),
    )


def rotate(x: mx.array, rotation: Rotation, heads: int, norm: Norm | None) -> Launch:
    weight, eps = (None, None) if norm is None else (norm.weight, float(norm.eps))
    cosines, sines, partners = rotation
    return Launch(
        "rotate",
        {
            "x": x,
            "cosines": cosines,
            "sines": sines,
            "partners": partners,
            "heads": heads,
            "weight": weight,
            "eps": eps,
        },
        {"turned": (x.shape, x.dtype)},
        (("T", x.dtype),),
        LANES,
        (x.shape[1], x.shape[0]),
    )


def route(dtype: mx.Dtype, logits: mx.array, routing: Routing) -> Launch:
    tokens, experts = logits.shape
    shape = (tokens, routing.count + (routing.shared is not None))
    is_sparsemixer = routing.rule == "sparsemixer"
    return Launch(
        "route",
        {
            "logits": logits,
            "correction": None if is_sparsemixer else routing.bias,
            "scale": float(routing.scale),
            "jitter": float(routing.jitter),
            "shared_expert": routing.shared,
        },
        {"chosen": (shape, mx.uint32), "weights": (shape, dtype)},
        (
            ("T", dtype),
            ("EXPERTS", experts),
            ("COUNT", routing.count),
            ("SIGMOID", routing.rule == "sigmoid"),
            ("SPARSEMIXER", is_sparsemixer),
            ("NORMALISE", routing.normalise and not is_sparsemixer),
        ),
        LANES,
        (tokens, 1),
    )


def exact_linear(x: mx.array, weight: Packed) -> Launch:
    tokens, outputs = x.shape[0], weight.codes.shape[0]
    return Launch(
        "exact_linear",
        {"x": x, "weight": weight.codes},
        {"product": ((tokens, outputs), mx.float32)},
        (("T", x.dtype),),
        THREADS,
        (outputs, tokens),
    )


def _threads_for(work: int, most: int) -> int:
    """Whole SIMD groups, which the reductions need."""
    return min(most, max(1, -(-work // LANES)) * LANES)
