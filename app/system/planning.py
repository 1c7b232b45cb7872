"""Choosing the forms of a model's weights by the memory that there is."""

from dataclasses import replace

from mlx_run.archs.load.blueprint import Blueprint
from mlx_run.archs.load.mlx_lm_adapter import MlxLmBlueprint

WORKING_TOKENS = 16_384
"""What a coding agent needs at the least."""

AnyBlueprint = Blueprint | MlxLmBlueprint


def fitted(fastest: AnyBlueprint, room: int, context: int) -> AnyBlueprint:
    """The plan as it is if it leaves room for a working context, and otherwise with the smallest forms."""
    fits = fastest.weight_bytes + fastest.cache_bytes(min(context, WORKING_TOKENS)) <= room
    return replace(fastest, compact=True) if isinstance(fastest, Blueprint) and not fits else fastest
