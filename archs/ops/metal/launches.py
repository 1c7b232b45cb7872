"""How each operation of `Ops` is given to its kernel. The names are those in the `.metal` files.

Each returns None for a case that its kernel does not take.
"""

import mlx.core as mx

from mlx_run.archs.ops.specs import Activation, Branch, Norm, Rotation, Routing
from mlx_run.quant.metal.launch import LANES, Launch, threads_for
from mlx_run.quant.packed import Packed

# A compiled kernel may allow fewer than Metal's 1024 threads in a group, by the registers that it needs.
THREADS = 256
SOFTMAX_THREADS = 512
# With more tokens, MLX's tiled product is worth the launch that first widens them.
FEW_TOKENS = 8
ROUTING_OPTIONS = {"normalise", "scale", "bias", "jitter", "shared"}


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
    if branch.norm is not None or branch.gain is not None:
        return None
    launch = norm(dtype, stream, then)
    launch.inputs.update(branch=branch.values, branch_bias=branch.bias, branch_scale=float(branch.scale))
    return launch._replace(outputs={"summed": (stream.shape, mx.float32), **launch.outputs})


def activate(x: mx.array, activation: Activation, bias: mx.array | None) -> Launch | None:
    if activation.kind not in ("swiglu", "gegelu", "gelu_tanh") or (bias is not None and bias.ndim > 1):
        return None
    *leading, inputs = x.shape
    width = inputs if activation.kind == "gelu_tanh" else inputs // 2
    threads = threads_for(width, THREADS)
    return Launch(
        "archs/ops/metal/activate",
        {"x": x, "shift": bias, "limit": float(activation.limit)},
        {"activated": ((*leading, width), x.dtype)},
        (("T", x.dtype), ("SWIGLU", activation.kind == "swiglu"), ("GEGELU", activation.kind == "gegelu")),
        threads,
        (-(-width // threads), x.size // inputs),
    )


def rotate(x: mx.array, rotation: Rotation, heads: int, norm: Norm | None) -> Launch | None:
    if rotation.gains is not None or (norm and len(norm.weight) != heads):
        return None
    weight, eps = (None, None) if norm is None else (norm.weight, float(norm.eps))
    cosines, sines, partners, _ = rotation
    return Launch(
        "archs/ops/metal/rotate",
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


def route(dtype: mx.Dtype, logits: mx.array, routing: Routing) -> Launch | None:
    if routing.rule not in ("softmax", "sigmoid", "sparsemixer") or not routing.options <= ROUTING_OPTIONS:
        return None
    tokens, experts = logits.shape
    shape = (tokens, routing.count + (routing.shared is not None))
    is_sparsemixer = routing.rule == "sparsemixer"
    return Launch(
        "archs/ops/metal/route",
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
