"""Choosing the forms of a model's weights by the memory that there is."""

from mlx_run.archs.load.blueprint import Blueprint
from mlx_run.archs.load.mlx_lm_adapter import MlxLmBlueprint

WORKING_TOKENS = 16_384
"""What a coding agent needs at the least."""

AnyBlueprint = Blueprint | MlxLmBlueprint


def fitted(fastest: AnyBlueprint, room: int, context: int) -> AnyBlueprint:
    """The plan as it is if it leaves room for a working context, and otherwise with the smallest forms."""
    fits = fastest.weight_bytes + fastest.cache_bytes(min(context, WORKING_TOKENS)) <= room
    return fastest.smallest() if isinstance(fastest, Blueprint) and not fits else fastest


def head_bytes(blueprint: AnyBlueprint, room: int, context: int) -> int:
    """Of the multi-token head, if the model has one that leaves room for a working context. Otherwise 0."""
    if not isinstance(blueprint, Blueprint):
        return 0
    cache = blueprint.cache_bytes(min(context, WORKING_TOKENS), predictor=True)
    return blueprint.predictor_bytes if blueprint.weight_bytes + blueprint.predictor_bytes + cache <= room else 0
