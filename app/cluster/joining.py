"""Ranks agree on the model, divide its layers, and load their shares."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import accumulate, pairwise

from mlx_run.app.cluster.link import Link
from mlx_run.app.cluster.stages import Leader, follow
from mlx_run.app.system import memory
from mlx_run.archs.load.blueprint import Blueprint
from mlx_run.archs.load.mlx_lm_adapter import MlxLmBlueprint
from mlx_run.errors import InputError, MemoryLimitError, UnsupportedError
from mlx_run.progress import Progress


def join(
    link: Link, blueprint: Blueprint | MlxLmBlueprint, context: int, force: bool, progress: Progress
) -> tuple[Leader, float]:
    """On rank 0, the network and that rank's share of the layers. Any other rank works to the end and exits."""
    if not isinstance(blueprint, Blueprint):
        raise UnsupportedError("Only mlx-run's own families can be split over ranks; run this model on one machine.")
    reports = link.gather([_fingerprint(blueprint), memory.headroom()])
    if odd := [rank for rank, (fingerprint, _) in enumerate(reports) if fingerprint != reports[0][0]]:
        raise InputError(
            f"Rank {odd[0]} differs from rank 0 in the model's files, its dtype or the version of mlx-run; "
            "give every host the same."
        )
    rooms, sizes, count = [room for _, room in reports], blueprint.part_bytes, blueprint.config.num_hidden_layers
    caches = blueprint.layer_cache_bytes(min(context, memory.SHORT_CHAT_TOKENS))
    shares = divide([sizes[layer] + caches[layer] for layer in range(count)], sizes[None], rooms, blueprint.cuts)
    parts: list[set[int | None]] = [{*share, None} if rank == 0 else {*share} for rank, share in enumerate(shares)]
    spare = [room - sum(sizes[part] for part in own) for room, own in zip(rooms, parts, strict=True)]
    for rank, share in enumerate(shares):
        if not force and (short := sum(caches[layer] for layer in share) - spare[rank]) > 0:
            needed, room = memory.format_bytes(rooms[rank] + short), memory.format_bytes(rooms[rank])
            raise MemoryLimitError(f"Rank {rank} needs {needed} but has {room}: add a host, or use -q or --force.")

    own = shares[link.rank]
    decoder = blueprint.build(progress, parts[link.rank]).stage(own)
    link.gather([0])  # until all have loaded
    if link.rank:
        follow(link, decoder)
        raise SystemExit(0)
    longest = blueprint.layer_cache_bytes(context)
    held = [sum(longest[layer] for layer in share) for share in shares]
    cache_room = min(room * held[0] // own_bytes for room, own_bytes in zip(spare, held, strict=True))
    return Leader(link, decoder, cache_room), len(own) / count


def divide(layer_bytes: Sequence[int], rest_bytes: int, rooms: Sequence[int], places: Sequence[int]) -> list[range]:
    """Each rank's layers, in proportion to its memory, cut at some of `places`. Rank 0 also holds `rest_bytes`."""
    count = len(layer_bytes)
    if len(places) + 1 < len(rooms):
        raise InputError(f"The model divides into only {len(places) + 1} parts, for {len(rooms)} ranks; launch fewer.")
    before, cuts = list(accumulate(layer_bytes, initial=rest_bytes)), [0]
    for rank, room in enumerate(accumulate(rooms[:-1]), 1):
        fair = before[-1] * room / max(sum(rooms), 1)
        choices = [cut for cut in places[: len(places) - (len(rooms) - rank - 1)] if cut > cuts[-1]]
        cuts.append(min((abs(before[cut] - fair), cut) for cut in choices)[1])
    return [range(start, stop) for start, stop in pairwise([*cuts, count])]


def _fingerprint(blueprint: Blueprint) -> int:
    """Of the settings, and of the first, middle and last row of every tensor: whole files would take minutes."""
    settings = (version("mlx-run"), asdict(blueprint.config), str(blueprint.ops.dtype), blueprint.quantize)
    digest = hashlib.blake2b(repr(settings).encode(), digest_size=7)
    for name, tensor in sorted(blueprint.checkpoint.tensors.items()):
        digest.update(f"{name} {tensor.type} {tensor.shape}".encode())
        if rows := math.prod(tensor.shape[:-1]):
            for row in sorted({0, rows // 2, rows - 1}):
                digest.update(tensor.read(row, row + 1).tobytes())
    return int.from_bytes(digest.digest())
