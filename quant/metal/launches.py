"""How products with plane types are given to their kernels. Each plan is None for a case that they do not take."""

from functools import cache, lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_run.quant.metal.kernel import CONSTANT_BELOW
from mlx_run.quant.metal.launch import Launch
from mlx_run.quant.packed import Fused, Packed
from mlx_run.quant.planes import Planes
from mlx_run.quant.products import Products

THREADS = 128
PIECE = 16
MOST_PARTS = 8
"""A kernel has at most 31 buffers."""
WIDE_TILES_FROM = 192
"""With fewer tokens, tiles of 64 would be too few to fill a large GPU."""


class Tile(NamedTuple):
    """What one threadgroup computes, and the file that holds the way."""

    source: str
    tokens: int
    outputs: int


TILES = (
    *(Tile("vectors", tokens, 16) for tokens in (1, 2, 4)),
    *(Tile("strips", tokens, 16) for tokens in (8, 16)),
    *(Tile("tiles", tokens, 64) for tokens in (32, 64)),
)


class Product(NamedTuple):
    """The arguments of `Products.gather` if there are experts, of `per_head` for another stack, or of `linear`."""

    x: mx.array
    weights: Fused
    rows: mx.array | None = None
    experts: mx.array | None = None

    def by(self, products: Products) -> mx.array:
        if self.experts is not None:
            return products.gather(self.x, self.weights, self.rows, self.experts)
        return products.linear(self.x, self.weights) if self.x.ndim == 2 else products.per_head(self.x, *self.weights)

    @property
    def share(self) -> int:
        """The rows of x that each matrix has, on average."""
        if self.experts is None:
            return self.x.shape[0]
        return 1 if self.rows is not None else -(-self.experts.size // self.weights[0].shape[0])

    @property
    def tile(self) -> Tile:
        share = self.share
        if self.experts is not None and share <= 4:  # too few to repay a search for each expert's rows
            return TILES[0]
        return TILES[-1] if share >= WIDE_TILES_FROM else next((t for t in TILES[:-1] if share <= t.tokens), TILES[-2])


@cache
def is_decoded(form: Planes) -> bool:
    """Whether a row of the table is one that `planes.metal` understands."""
    low, high = form.planes[0], form.planes[-1]
    shares_bytes = low.run % high.run == 0 and (high.run * 8 // high.bits) % (low.run * 8 // low.bits) == 0
    whole_pieces = high.run % PIECE == form.group % PIECE == 0 and (low.run % form.group == 0 or low.run == PIECE)
    return len(form.planes) <= 2 and form.bits <= 8 and len(form.table) <= 16 and shares_bytes and whole_pieces


def product(plain: Products, call: Product) -> Launch | None:
    x, weights, rows, experts = call
    inputs: dict[str, mx.array | float | None] = {"x": x, "rows": rows, "experts": experts}
    forms = tuple(weight.form if isinstance(weight.form, Planes) else None for weight in weights)
    for index, (weight, form) in enumerate(zip(weights, forms, strict=True)):
        if form is None:
            inputs[f"made{index}"] = Product(x, (weight,), rows, experts).by(plain)
        elif _is_taken(weight, form):
            inputs |= _arrays(weight, index)
        else:
            return None
    if len(weights) > MOST_PARTS or x.size == 0:
        return None

    tile, outputs = call.tile, [weight.shape[-2] for weight in weights]
    if experts is None:
        leading, heads = x.shape[:-1], x.shape[1] if x.ndim == 3 else 1
        slots = -(-leading[0] // tile.tokens) * heads
    else:
        leading, heads = (experts.size, 1), 1
        slots = experts.size if tile.tokens == 1 else (experts.size - 1) // tile.tokens + weights[0].shape[0]
    inputs["sizes"] = _numbers(mx.uint32, leading[0] * heads, heads, x.shape[-1], sum(outputs), *outputs)
    inputs["factors"] = _numbers(mx.float32, *(weight.factor for weight in weights))
    return Launch(
        "quant/metal/product",
        inputs,
        {"y": ((*leading, sum(outputs)), x.dtype)},
        (("T", x.dtype),),
        THREADS,
        (sum(-(-count // tile.outputs) for count in outputs), slots),
        _header(tile, forms),
    )


def lookup(table: Packed, ids: mx.array) -> Launch | None:
    if not (isinstance(table.form, Planes) and _is_taken(table, table.form) and ids.ndim == 1):
        return None
    return Launch(
        "quant/metal/lookup",
        {"ids": ids, "factor": float(table.factor), **_arrays(table, 0)},
        {"found": ((ids.size, table.shape[1]), mx.float32)},
        (("T", mx.float32),),
        THREADS,
        (ids.size, 1),
        declaration(table.form, 0),
    )


def _is_taken(weight: Packed, form: Planes) -> bool:
    """The units of a matrix of a few blocks would come in another address space."""
    return is_decoded(form) and weight.scaling[0].size >= CONSTANT_BELOW


def _arrays(weight: Packed, index: int) -> dict[str, mx.array]:
    """A type with no scales never reads what is given for them."""
    return {f"codes{index}": weight.codes, f"units{index}": weight.scaling[0], f"scales{index}": weight.scaling[-1]}


@lru_cache(maxsize=1024)
def _numbers(dtype: mx.Dtype, *numbers: float) -> mx.array:
    return mx.array(numbers, dtype)


@cache
def _header(tile: Tile, forms: tuple[Planes | None, ...]) -> str:
    parts = (f"PLANES({index}, Type{index})" if form else f"MADE({index})" for index, form in enumerate(forms))
    lines = [f"#define TOKENS {tile.tokens}u", f"#define PARTS {' '.join(parts)}"]
    lines += [f'#include "quant/metal/{name}.metal"' for name in ("planes", "job", tile.source)]
    return "\n".join([*lines, *(declaration(form, index) for index, form in enumerate(forms) if form)])


@cache
def declaration(form: Planes, index: int) -> str:
    """A row of the table, as a Metal type."""
    low, high = form.planes[0], form.planes[-1]
    numbers = {
        "BLOCK": form.block,
        "GROUP": form.group,
        "LOW_BITS": low.bits,
        "RUN": low.run,
        "PIECES": 8 // low.bits,
        "HIGH_BITS": form.bits - low.bits,
        "HIGH_RUN": high.run,
        "HIGH_SPAN": high.run * 8 // high.bits,
        "ZERO": form.zero,
        "TABLE": len(form.table),
        "HAS_MINIMUMS": int(form.has_minimums),
        "SCALE_BITS": form.scale_bits,
    }
    scale = {mx.int8: "int8_t", mx.uint8: "uint8_t", mx.uint16: "uint16_t", mx.float16: "half"}
    values = ", ".join(f"{float(value)}f" for value in form.table or (0,))
    lines = [f"  static constexpr constant uint {name} = {number};" for name, number in numbers.items()]
    lines.append(f"  typedef {scale[form.widths(form.block, mx.float32)[-1][1]]} Scale;")
    lines.append(f"  static float value(uint code) {{ const float values[] = {{{values}}}; return values[code]; }}")
    return "\n".join([f"struct Type{index} {{", *lines, "};\n"])
