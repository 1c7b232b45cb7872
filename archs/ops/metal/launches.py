"""How each operation of `Ops` is given to its kernel. The names are those in the `.metal` files.

Each returns None for a case that its kernel does not take.
"""

from collections.abc import Sequence
from functools import lru_cache

import mlx.core as mx

from mlx_run.archs.ops.specs import Activation, AttentionSpec, Branch, Convolution, Norm, Rotation, Routing, Span
from mlx_run.quant.metal.launch import LANES, Launch, threads_for
from mlx_run.quant.packed import Packed

# A compiled kernel may allow fewer than Metal's 1024 threads in a group, by the registers that it needs.
THREADS = 256
SOFTMAX_THREADS = 512
# With more tokens, MLX's tiled product is worth the launch that first widens them.
FEW_TOKENS = 8
ACTIVATIONS = {
    "swiglu": ("GATED",),
    "geglu": ("GATED", "TANH"),
    "gegelu": ("GATED", "CLIPPED", "PAIRED"),
    "gegelu_halves": ("GATED", "CLIPPED"),
    "gelu_tanh": ("TANH",),
}
ROUTING_OPTIONS = {"normalise", "scale", "bias", "jitter", "shared", "logit_bias", "expert_scales", "gates_shared"}
ATTENTION_OPTIONS = {"window", "latent", "stores"}
ROTATED_PARTS = 3
CACHES = 8
# From here on one sequence is work enough for a GPU, and MLX's kernels divide its keys among threadgroups.
LONG_CONTEXT = 1024
WIDEST_VALUE = 512  # by threadgroup memory


def softmax(scores: mx.array, scale: float, mask: mx.array | None, causal: bool) -> Launch:
    keys = scores.shape[-1]
    mask_rows = None if mask is None else mask.size // keys
    return Launch(
        "archs/ops/metal/softmax",
        {"scores": scores, "scale": float(scale), "mask": mask, "mask_rows": mask_rows},
        {"shares": (scores.shape, scores.dtype)},
        (("T", scores.dtype), ("CAUSAL", causal)),
        threads_for(keys // 4, SOFTMAX_THREADS),
        (scores.size // keys, 1),
    )


def norm(dtype: mx.Dtype, x: mx.array, norm: Norm) -> Launch:
    width = x.shape[-1]
    threads = threads_for(width, THREADS)
    return Launch(
        "archs/ops/metal/norm",
        {"x": x, "weight": norm.weight, "shift": norm.bias, "eps": float(norm.eps)},
        {"normed": (x.shape, dtype)},
        (("T", dtype), ("WIDTH", width), ("THREADS", threads)),
        threads,
        (x.size // width, 1),
    )


def add_norm(dtype: mx.Dtype, stream: mx.array, branch: Branch, then: Norm) -> Launch | None:
    launch, (values, bias, scale, first, gain) = norm(dtype, stream, then), branch
    launch.inputs.update(branch=values, branch_bias=bias, branch_scale=None if scale == 1 else float(scale), gain=gain)
    if first is not None:
        if first.bias is not None:
            return None
        launch.inputs.update(branch_weight=first.weight, branch_eps=float(first.eps))
    return launch._replace(outputs={"summed": (stream.shape, mx.float32), **launch.outputs})


def activate(x: mx.array, activation: Activation, bias: mx.array | None, experts: mx.array | None) -> Launch | None:
    if (traits := ACTIVATIONS.get(activation.kind)) is None:
        return None
    *leading, inputs = x.shape
    width = inputs // 2 if "GATED" in traits else inputs
    threads = threads_for(width, THREADS)
    return Launch(
        "archs/ops/metal/activate",
        {
            "x": x,
            "shift": bias,
            "experts": None if bias is None else experts,
            "limit": float(activation.limit) if "CLIPPED" in traits else None,
        },
        {"activated": ((*leading, width), x.dtype)},
        (("T", x.dtype), *((trait, trait in traits) for trait in ("GATED", "PAIRED", "TANH"))),
        threads,
        (-(-width // threads), x.size // inputs),
    )


def rotate(
    parts: Sequence[mx.array], bias: mx.array | None, rotation: Rotation, heads: int, norm: Norm | None
) -> Launch | None:
    (cosines, sines, partners, gains), first = rotation, parts[0]
    if len(parts) > ROTATED_PARTS or any(part.size % cosines.size for part in parts):
        return None
    counts = [part.size // cosines.size for part in parts] + [0] * (ROTATED_PARTS - len(parts))
    weight, eps = (None, None) if norm is None else (norm.weight, float(norm.eps))
    turning = {"cosines": cosines, "sines": sines, "partners": partners, "gains": gains}
    return Launch(
        "archs/ops/metal/rotate",
        {**{f"part_{i}": part for i, part in enumerate(parts)}, "shift": bias, **turning, "weight": weight, "eps": eps},
        {"turned": ((*first.shape[:-1], sum(part.shape[-1] for part in parts)), first.dtype)},
        (
            ("T", first.dtype),
            ("SIZE", partners.size),
            ("TURNING", heads),
            *((f"HEADS_{i}", n) for i, n in enumerate(counts)),
        ),
        LANES,
        (sum(counts), len(first)),
    )


def route(dtype: mx.Dtype, logits: mx.array, routing: Routing) -> Launch | None:
    if routing.rule not in ("softmax", "sigmoid", "sparsemixer") or not routing.options <= ROUTING_OPTIONS:
        return None
    tokens, experts, (chosen, weights) = len(logits), logits.shape[1] - routing.gates_shared, routing.columns
    is_sparsemixer = routing.rule == "sparsemixer"
    return Launch(
        "archs/ops/metal/route",
        {
            "logits": logits,
            "correction": None if is_sparsemixer else routing.bias,
            "logit_bias": routing.logit_bias,
            "expert_scales": routing.expert_scales,
            "scale": float(routing.scale),
            "jitter": float(routing.jitter),
            "shared_expert": routing.shared,
        },
        {"chosen": ((tokens, chosen), mx.uint32), "weights": ((tokens, weights), dtype)},
        (
            ("T", dtype),
            ("EXPERTS", experts),
            ("COUNT", routing.count),
            ("CHOSEN", chosen),
            ("WEIGHTS", weights),
            ("GATES_SHARED", int(routing.gates_shared)),
            ("SIGMOID", routing.rule == "sigmoid"),
            ("SPARSEMIXER", is_sparsemixer),
            ("NORMALISE", routing.normalise and not is_sparsemixer),
        ),
        LANES,
        (tokens, 1),
    )


def exact_linear(x: mx.array, weight: Packed) -> Launch | None:
    tokens, outputs = x.shape[0], weight.codes.shape[0]
    if tokens > FEW_TOKENS:
        return None
    return Launch(
        "archs/ops/metal/exact_linear",
        {"x": x, "weight": weight.codes},
        {"product": ((tokens, outputs), mx.float32)},
        (("T", x.dtype),),
        THREADS,
        (outputs, tokens),
    )


def mix(
    outputs: mx.array, chosen: mx.array, weights: mx.array, biases: mx.array | None, apart: mx.array | None
) -> Launch:
    (tokens, count), width = chosen.shape, outputs.shape[-1]
    threads = threads_for(width, THREADS)
    return Launch(
        "archs/ops/metal/mix",
        {"results": outputs, "chosen": chosen, "weights": weights, "shift": biases, "apart": apart},
        {"mixed": ((tokens, width), outputs.dtype)},
        (("T", outputs.dtype), ("WIDTH", width), ("COUNT", count), ("WEIGHTS", weights.shape[1])),
        threads,
        (-(-width // threads), tokens),
    )


def convolve(x: mx.array, history: mx.array, convolution: Convolution) -> Launch | None:
    if convolution.kind not in ("silu", "gated"):
        return None
    (channels, reach), tokens = convolution.taps.shape, len(x)
    threads = threads_for(channels, THREADS)
    return Launch(
        "archs/ops/metal/convolve",
        {"x": x, "history": history, "taps": convolution.taps},
        {"convolved": ((tokens, channels), x.dtype), "new_history": (history.shape, x.dtype)},
        (("T", x.dtype), ("CHANNELS", channels), ("REACH", reach), ("GATED", convolution.kind == "gated")),
        threads,
        (-(-channels // threads), tokens + reach - 1),
    )


def attend(x: mx.array, spans: Sequence[Span], spec: AttentionSpec, sinks: mx.array | None) -> Launch | None:
    """For a few tokens each of a few sequences, none of them long."""
    if not 1 < len(spans) <= CACHES or (template := _attention_template(spec, x.dtype)) is None:
        return None
    caches = [span.cache.entries for span in spans]
    columns = [
        (each.shape[1], span.start - span.cache.first, span.count) for each, span in zip(caches, spans, strict=True)
    ]
    if (places := _places(spec.window, *columns)) is None:
        return None
    inputs: dict[str, mx.array | float | None] = dict(zip(_CACHE_NAMES, caches * CACHES, strict=False))
    inputs.update(x=x, stride=x.size // len(x), places=places, scale=float(spec.scale), sinks=sinks)
    shape = (len(x), spec.heads * (spec.latent or spec.head_size))
    return Launch(
        "archs/ops/metal/attend", inputs, {"attended": (shape, x.dtype)}, template, THREADS, (spec.heads, len(x))
    )


_CACHE_NAMES = [f"cache_{i}" for i in range(CACHES)]


@lru_cache(maxsize=64)
def _attention_template(spec: AttentionSpec, dtype: mx.Dtype) -> tuple[tuple[str, int | mx.Dtype], ...] | None:
    size, value_size = spec.head_size, spec.latent or spec.head_size
    if not spec.options <= ATTENTION_OPTIONS or size % LANES or value_size % LANES or value_size > WIDEST_VALUE:
        return None
    heads = (("HEADS", spec.heads), ("SHARING", spec.heads // spec.kv_heads), ("FIRST_VALUE", spec.slots // 2))
    return (("T", dtype), ("THREADS", THREADS), ("SIZE", size), ("VALUE_SIZE", value_size), *heads)


@lru_cache(maxsize=8)
def _places(window: int | None, *spans: tuple[int, int, int]) -> mx.array | None:
    """From each span's capacity, first column and count. All the layers of a pass share the result."""
    if any(count > FEW_TOKENS for _, _, count in spans):
        return None
    places = [
        (index, capacity, max(0, end - window) if window else 0, end)
        for index, (capacity, column, count) in enumerate(spans)
        for end in range(column + 1, column + 1 + count)
    ]
    return mx.array(places, mx.uint32) if all(end - begin <= LONG_CONTEXT for _, _, begin, end in places) else None
