"""A token's activations as the product kernels read them."""

from mlx_run.quant.cpu.arithmetic import Arithmetic
from mlx_run.quant.cpu.layout import span_lanes
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, stack, when
from mlx_run.quant.jit.kernel import Floats, Int, Words, kernel
from mlx_run.quant.jit.values import BOOL, F32, I32, U8, U32, call, maximum, minimum
from mlx_run.quant.jit.vectors import Part, aligned, ceil_div, transpose


def chain_words(arithmetic: Arithmetic, lanes: int, columns: int) -> int:
    """A chain has its scale, and then a record for each span of a section."""
    return 1 + ceil_div(min(columns, arithmetic.section), lanes * arithmetic.layout.unit) * arithmetic.record_words


@kernel
def write_records(
    token: Int,
    x: Floats,
    columns: Int,
    records: Words,
    token_words: Int,
    chain_size: Int,
    by_chain: Int,
    *,
    arithmetic: Arithmetic,
) -> None:
    """Each section's chains lie one after another if `by_chain`, and otherwise alternate word by word.

    Zeros follow the last column. The records start at a cache line, so `records` must be that much longer.
    """
    lanes, unit, section = span_lanes(target().lanes), arithmetic.layout.unit, arithmetic.section
    numbers, is_consecutive = stack(F32, section), arithmetic.layout.is_consecutive
    turned = (stack(F32, section) if is_consecutive else numbers).view(F32 * lanes)
    words = stack(U32 * lanes, chain_words(arithmetic, lanes, section) + lanes)
    with loop(columns, step=section) as column:
        count = minimum(columns - column, section)
        spans = ceil_div(count, lanes * unit)
        call("llvm.memcpy", None, numbers, x + (token * columns + column), count * 4, BOOL(0))
        call("llvm.memset", None, numbers + count, U8(0), (spans * (lanes * unit) - count) * 4, BOOL(0))
        largest = Variable((I32 * lanes)(0))
        if is_consecutive:
            with loop(spans) as span, loop(unit, step=lanes) as at:
                first = numbers + (span * (lanes * unit) + at)
                for i, vector in enumerate(transpose([(first + lane * unit).load(lanes) for lane in range(lanes)])):
                    turned[span * unit + at + i] = vector
                    # As integers, infinity and NaN are the largest, and so reach the output through the scale.
                    largest.value = maximum(largest.value, abs(vector).view(I32))
        scale = inverse = (F32 * lanes)(1)
        if arithmetic.is_scaled:
            size = maximum(largest.value.view(F32), 1e-30)
            scale, inverse = size * (arithmetic.layout.fraction / 127), 127 / size
        words[0] = scale
        with loop(spans) as span:
            for i, word in enumerate(arithmetic.encode([turned[span * unit + i] * inverse for i in range(unit)])):
                words[1 + span * arithmetic.record_words + i] = word
        out = aligned(records) + (token * token_words + column // section * lanes * chain_size)
        used = 1 + spans * arithmetic.record_words
        with when(by_chain.equals(0)), loop(used) as word:
            out[word * lanes] = words[word]
        with when(by_chain > 0), loop(used, step=lanes) as word:
            for lane, vector in enumerate(transpose([words[word + i] for i in range(lanes)])):
                Part(word, used, lanes).store(out + lane * chain_size, vector)
