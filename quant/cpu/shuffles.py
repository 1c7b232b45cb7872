"""Moving codes into lanes and bytes, in the fewest instructions that each processor has for it."""

from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.values import F32, U8, U16, U32, Pointer, Value, call, where
from mlx_run.quant.jit.vectors import gather, unzip

EACH_BYTE = 0x01010101


def x86(instruction: str) -> str:
    return f"llvm.x86.avx512.{instruction}.512" if target().has_avx512 else f"llvm.x86.avx2.{instruction}"


def kept(words: Value) -> Value:
    """Computed as written. LLVM would regroup sums and merge shared shuffles, and so need more registers or steps."""
    return call("llvm.arithmetic.fence", F32 * words.lanes, words.view(F32)).view(words.type)


def words_at(array: Pointer, starts: list[int]) -> list[Value]:
    """Four vectors: in each lane, the four words from that lane's start on. Neighbouring lanes may share them."""
    words = array.view(U32)
    if target().has_avx512:  # which can pick any lanes of two vectors
        places = [start + i for start in dict.fromkeys(starts) for i in range(4)]
        loaded = [(words + at).load(16) for at in range(0, max(places) + 1, 16)]
        if len({place // 16 for place in places}) <= 2:
            return [gather(loaded, [start + i for start in starts]) for i in range(4)]
        close = [kept(gather(loaded, places[at : at + 16])) for at in range(0, len(places), 16)]
        if len(close) == 4:
            return unzip(close)
        return [gather(close, [places.index(start + i) for start in starts]) for i in range(4)]
    if len(set(starts)) == 1:
        return [words[starts[0] + i].stretch(len(starts)) for i in range(4)]
    # Others are quick only within each half of a vector, so each half is loaded with what its lanes need.
    halves = [list(dict.fromkeys(starts[at : at + 4])) for at in (0, 4)]
    pairs = zip(*halves, strict=True)
    close = [kept((words + low).load(4).pick(range(8), (words + high).load(4))) for low, high in pairs]
    if len(close) < 4:
        places = [8 * halves[lane // 4].index(start) + lane // 4 * 4 for lane, start in enumerate(starts)]
        return [close[0].pick([place + i for place in places], close[-1]) for i in range(4)]
    for _ in range(2):
        twos, evens = (close[:2], close[2:]), (0, 2, 8, 10, 4, 6, 12, 14)
        close = [kept(a.pick([lane + i for lane in evens], b)) for i in range(2) for a, b in twos]
    return close


def field(words: Value, bits: int, shifts: list[int], place: int) -> Value:
    """So many bits of each byte, which lie at a shift that depends on the lane, moved to `place`."""
    mask = ((1 << bits) - 1 << place) * EACH_BYTE
    if place and target().has_avx512:
        return call("llvm.fshr", words.type, words, words, U32.of((shift - place) % 32 for shift in shifts)) & mask
    if bits == 1 and target().has("avx2"):  # the bit is wanted where the byte is not zero; the highest negates it
        alone = (words & U32.of(EACH_BYTE << shift for shift in shifts)).view(U8)
        wanted = U8.of((-1 if shift == 7 else 1) << place for shift in shifts for _ in range(4))
        return call(x86("psign.b"), wanted.type, wanted, alone).view(U32)
    return (words >> U32.of(shifts) << place) & mask


def spread(four: Value, bits: int) -> Value:
    """Four codes, from the lowest bits of each lane to a byte each."""
    if target().has_avx512 and target().has("avx512vbmi"):
        offsets = U8.of([lane % 2 * 32 + byte * bits for lane in range(four.lanes) for byte in range(4)])
        return (call(x86("pmultishift.qb"), offsets.type, offsets, four.view(U8)) & ((1 << bits) - 1)).view(U32)
    low, high, one = four.view(U16), (four << (16 - 2 * bits)).view(U16), ((1 << bits) - 1) * 0x10001
    twos = low.pick((lane + lane % 2 * low.lanes for lane in range(low.lanes)), high).view(U32)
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
