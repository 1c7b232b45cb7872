"""The names of a split GGUF file's parts."""

import re

_PART = re.compile(r"(.*)-\d{5}(-of-(\d{5})(?:\.gguf)?)", re.IGNORECASE)


def part_names(name: str) -> tuple[str, ...]:
    """Of all the parts in order, given that of any. A name that is not a part's stands alone."""
    part = _PART.fullmatch(name)
    if not part or not int(part[3]):
        return (name,)
    return tuple(f"{part[1]}-{number:05}{part[2]}" for number in range(1, int(part[3]) + 1))
