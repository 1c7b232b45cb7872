"""Narrow floating-point types, and elementary functions."""

import math

from mlx_run.quant.jit.assembly import assign, target
from mlx_run.quant.jit.values import BF16, F32, I32, U32, Type, Value, fma, maximum, minimum, where

# Adding this to a small float32 rounds it to a whole number, which is left in the lowest bits.
_ROUNDER = 1.5 * 2**23


def small_float(code: Value, exponent_bits: int, fraction_bits: int) -> Value:
    """The float32 value of a finite code (uint32): sign, exponent, fraction."""
    bias, size = 2 ** (exponent_bits - 1) - 1, exponent_bits + fraction_bits
    magnitude = code & (2**size - 1)
    normal = (magnitude << (23 - fraction_bits)) + ((127 - bias) << 23)
    subnormal = (magnitude.view(I32).to(F32) * 2.0 ** (1 - bias - fraction_bits)).view(U32)
    return (where(magnitude < 2**fraction_bits, subnormal, normal) | (code >> size << 31)).view(F32)


def _converts_halves() -> bool:
    """Otherwise LLVM would call a library that the process may lack."""
    return not target().is_x86 or target().has("f16c")


def _halves(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def widen(x: Value) -> Value:
    """float32, float16 or bfloat16 as float32."""
    if x.type.kind == "float":
        return x
    if x.type.kind == "brain":
        return (x.to(U32) << 16).view(F32)
    if _converts_halves():
        halves = assign(f"bitcast {x} to {_halves(x.lanes)}")
        return Value(F32 * x.lanes, assign(f"fpext {_halves(x.lanes)} {halves} to {F32 * x.lanes}"))
    code = x.to(U32)
    finite = small_float(code, 5, 10)
    return where((code & 0x7FFF) < 0x7C00, finite, (finite.view(U32) | 0x7F800000).view(F32))


def narrow(x: Value, element: Type) -> Value:
    """float32 as float32, float16 or bfloat16, rounded to even."""
    if element == F32:
        return x
    bits = x.view(U32)
    if element == BF16:
        return where(x.equals(x), _drop_bits(bits, 16), 0x7FC0).to(element)
    if _converts_halves():
        halves, new = assign(f"fptrunc {x} to {_halves(x.lanes)}"), element * x.lanes
        return Value(new, assign(f"bitcast {_halves(x.lanes)} {halves} to {new}"))
    normal = minimum(_drop_bits(abs(x).view(U32) - ((127 - 15) << 23), 13), 0x7C00)
    magnitude = where(abs(x) < 2.0**-14, nearest(abs(x) * 2.0**24).view(U32), normal)
    return where(x.equals(x), magnitude | (bits >> 31 << 15), 0x7E00).to(element)


def _drop_bits(bits: Value, count: int) -> Value:
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count


def nearest(x: Value) -> Value:
    """As int32, for a magnitude below 2**22."""
    return (x + _ROUNDER).view(I32) - F32(_ROUNDER).view(I32)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """The constant comes first."""
    result = x.type(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """Exactly 0 from -88 down, and no more than e**88."""
    x = minimum(maximum(x, -88.0), 88.0)
    rounded = fma(x, 1 / math.log(2), _ROUNDER + 127)
    power = rounded - (_ROUNDER + 127)
    rest = fma(power, 2.12194440e-4, fma(power, -0.693359375, x))  # log(2) in two parts, of which the first is exact
    return _polynomial(rest, [1 / math.factorial(n) for n in range(7)]) * (rounded.view(U32) << 23).view(F32)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def normal_cdf(x: Value) -> Value:
    """(1 + erf(x / sqrt(2))) / 2, by formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / fma(abs(x), 0.3275911 / math.sqrt(2), 1)
    series = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = series * exp(x * x * -0.5) * 0.5
    return where(x < 0, tail, 1 - tail)
