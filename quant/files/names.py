"""What the names of a model's files tell: which are parts of one whole, and which are no model at all."""

import re
from collections.abc import Collection

_PART = re.compile(r"(.*)-\d{5}(-of-(\d{5})(?:\.gguf|\.safetensors)?)", re.IGNORECASE)
_COMPANION = re.compile(r"(^|[-_.])mmproj|^mtp[-_.]|(^|[-_.])imatrix(_\w+)?\.gguf$|^\.", re.IGNORECASE)


def part_names(name: str) -> tuple[str, ...]:
    """Of all the parts in order, given that of any. A name that is not a part's stands alone."""
    part = _PART.fullmatch(name)
    if not part or not int(part[3]):
        return (name,)
    return tuple(f"{part[1]}-{number:05}{part[2]}" for number in range(1, int(part[3]) + 1))


def is_companion(name: str) -> bool:
    """A vision tower, a drafting head or quantisation statistics, published as a GGUF file beside the model."""
    return bool(_COMPANION.search(name))


def shard_names(indexed: Collection[str], present: Collection[str]) -> set[str]:
    """The safetensors files that make a model, present or not.

    A quantised copy often keeps the original's index, which then lists none of its files. Their own names tell instead.
    """
    numbered = {part for name in present if name.startswith("model-") for part in part_names(name)}
    return set(indexed) if set(indexed) & set(present) else numbered or set(indexed)
