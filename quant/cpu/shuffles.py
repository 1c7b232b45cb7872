"""Moving codes into lanes and bytes, in the fewest instructions that each processor has for it."""

from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.values import U8, U32, Pointer, Value, call, where
from mlx_run.quant.jit.vectors import gather, unzip


def x86(instruction: str) -> str:
    return f"llvm.x86.avx512.{instruction}.512" if target().has_avx512 else f"llvm.x86.avx2.{instruction}"


def words_at(array: Pointer, starts: list[int]) -> list[Value]:
    """Four vectors: in each lane, the four words from that lane's start on. Neighbouring lanes may share them."""
    words = array.view(U32)
    if target().has_avx512:  # which can pick any lanes of two vectors
        places = [start + i for start in dict.fromkeys(starts) for i in range(4)]
        loaded = [(words + at).load(16) for at in range(0, max(places) + 1, 16)]
        if len({place // 16 for place in places}) <= 2:
            return [gather(loaded, [start + i for start in starts]) for i in range(4)]
        close = [gather(loaded, places[at : at + 16]) for at in range(0, len(places), 16)]
        if len(close) == 4:
            return unzip(close)
        return [gather(close, [places.index(start + i) for start in starts]) for i in range(4)]
    # Others are quick only within each half of a vector, so each half is loaded with what its lanes need.
    halves = [list(dict.fromkeys(starts[at : at + 4])) for at in (0, 4)]
    close = [(words + low).load(4).pick(range(8), (words + high).load(4)) for low, high in zip(*halves, strict=True)]
    if len(close) < 4:
        places = [8 * halves[lane // 4].index(start) + lane // 4 * 4 for lane, start in enumerate(starts)]
        return [close[0].pick([place + i for place in places], close[-1]) for i in range(4)]
    for _ in range(2):
        pairs = (close[:2], close[2:])
        close = [a.pick([lane + i for lane in (0, 2, 8, 10, 4, 6, 12, 14)], b) for i in range(2) for a, b in pairs]
    return close


def rotated(words: Value, right: list[int], left: int) -> Value:
    """Each lane shifted right by its own count, and then left. The bits that enter may be any."""
    if left and target().has_avx512:
        return call("llvm.fshr", words.type, words, words, U32.of((count - left) % 32 for count in right))
    return words >> U32.of(right) << left


def spread(four: Value, bits: int) -> Value:
    """Four codes, from the lowest bits of each lane to a byte each."""
    if target().has_avx512 and target().has("avx512vbmi"):
        offsets = U8.of([lane % 2 * 32 + byte * bits for lane in range(four.lanes) for byte in range(4)])
        return (call(x86("pmultishift.qb"), offsets.type, offsets, four.view(U8)) & ((1 << bits) - 1)).view(U32)
    two, one = (1 << 2 * bits) - 1, ((1 << bits) - 1) * 0x10001
    twos = (four & two) | ((four << (16 - 2 * bits)) & (two << 16))
    return (twos & one) | ((twos << (8 - bits)) & (one << 8))


def look_up_bytes(table: list[int], codes: Value) -> Value:
    """In a table of 8 or 16."""
    indices = codes.view(U8)
    if target().has("avx2"):
        return call(x86("pshuf.b"), indices.type, U8.of(table * (indices.lanes // len(table))), indices).view(U32)
    choices, bit = [indices.type(byte) for byte in table], 1
    while choices[1:]:
        is_even = (indices & bit).equals(0)
        choices, bit = [where(is_even, *pair) for pair in zip(choices[::2], choices[1::2], strict=True)], 2 * bit
    return choices[0].view(U32)
