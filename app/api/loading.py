"""From a model's name to a model that is ready to run."""

from mlx_run.app import cluster
from mlx_run.app.api.model import Model
from mlx_run.app.engine.scheduler import Engine
from mlx_run.app.exchange.options import checked_context, default_context, model_defaults
from mlx_run.app.library.resolve import Ref, resolve
from mlx_run.app.system import memory
from mlx_run.app.text.loading import tokenizer_for
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.archs.load.blueprint import Blueprint, plan
from mlx_run.archs.load.mlx_lm_adapter import MlxLmBlueprint
from mlx_run.archs.ops.devices import choose_ops
from mlx_run.progress import Progress, silent


def load(
    ref: Ref = None,
    dtype: str | None = None,
    *,
    context: int | None = None,
    quantize: int | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Model:
    """Load a file, a folder, a repository or a short name; with none, the default model.

    `context` lowers the most tokens that a sequence may have, `quantize` is a number of bits to quantise to while
    loading, and `force` skips the checks of memory.
    """
    # First, so that the other ranks learn of it if this one fails.
    link = cluster.connect()
    ops, found = choose_ops(dtype), resolve(ref, progress=progress)
    checkpoint = found.open()
    blueprint = plan(checkpoint, ops, quantize)
    context = checked_context(
        context or default_context(checkpoint, blueprint.context_length), blueprint.context_length, found.name
    )

    def needed(each: Blueprint | MlxLmBlueprint) -> int:
        return memory.needed_bytes(each.weight_bytes, each.cache_bytes, context)

    if not (force or link):
        memory.check_model_fits(found.name, needed(blueprint), lambda bits: needed(plan(checkpoint, ops, bits)))
    tokenizer, defaults = tokenizer_for(checkpoint), model_defaults(checkpoint)
    if link:
        from mlx_run.app.cluster.joining import join

        leader, share = join(link, blueprint, context, force, progress)
        sizes = int(blueprint.weight_bytes * share), int(blueprint.position_bytes * share)
        engine = Engine(leader, memory.Budget(*sizes, leader.headroom, force))
    else:
        budget = memory.Budget(blueprint.weight_bytes, blueprint.position_bytes, memory.headroom, force)
        engine = Engine(blueprint.build(progress), budget)
        memory.wire()
    return Model(found.name, found.path, tokenizer, engine, context, defaults, blueprint.weight_bytes)


def load_tokenizer(ref: Ref = None) -> Tokenizer:
    """A model's tokenizer. Of a repository with safetensors, no weights are fetched."""
    return tokenizer_for(resolve(ref, weights=False).open())
