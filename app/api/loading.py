"""From a model's name to a model that is ready to run."""

from dataclasses import replace

import mlx.core as mx

from mlx_run.app import cluster
from mlx_run.app.api.model import Model
from mlx_run.app.engine.drafting.models import ModelSource
from mlx_run.app.engine.scheduler import Engine, check_not_forked
from mlx_run.app.exchange.options import checked_context, default_context, model_defaults
from mlx_run.app.library.resolve import Ref, resolve
from mlx_run.app.system import memory
from mlx_run.app.system.planning import AnyBlueprint, fitted, head_bytes
from mlx_run.app.text.files.loading import tokenizer_for
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.archs.load.blueprint import Blueprint, fits_float16, is_draft_head, plan, with_draft_head
from mlx_run.archs.network import Network
from mlx_run.archs.ops.devices import choose_dtype, choose_ops
from mlx_run.errors import InputError, UnsupportedError
from mlx_run.progress import Progress, silent


def load(
    ref: Ref = None,
    dtype: str | None = None,
    *,
    context: int | None = None,
    quantize: int | None = None,
    draft_model: Ref = None,
    force: bool = False,
    progress: Progress = silent,
) -> Model:
    """Load a file, a folder, a repository or a short name; with none, the default model.

    `context` lowers the most tokens that a sequence may have, `quantize` is a number of bits to quantise to while
    loading, `draft_model` is a small model with the same vocabulary that guesses ahead, and `force` skips the checks of
    memory.
    """
    check_not_forked()
    choose_dtype(dtype)  # a mistake should cost no download
    # First, so that the other ranks learn of it if this one fails.
    link = cluster.connect()
    found = resolve(ref, progress=progress)
    checkpoint = found.open()
    # Ranks may have different chips, and cannot change their type after an overflow.
    ops = choose_ops(dtype, fits_float16(checkpoint) and not link)
    blueprint = plan(checkpoint, ops, quantize)
    context = checked_context(
        context or default_context(checkpoint, blueprint.context_length), blueprint.context_length, found.name
    )
    draft = None if link and link.rank else resolve(draft_model, progress=progress) if draft_model else found.draft()
    its = draft.open() if draft else None
    if its and is_draft_head(its):
        blueprint, its, draft = with_draft_head(blueprint, its), None, None
    small = plan(its, choose_ops(dtype, fits_float16(its))) if its else None

    def needed(*blueprints: AnyBlueprint | None) -> int:
        return sum(memory.needed_bytes(each.weight_bytes, each.cache_bytes, context) for each in blueprints if each)

    room = memory.headroom() - needed(small)
    blueprint = blueprint if link else fitted(blueprint, room, context)
    head = 0 if link else head_bytes(blueprint, room, context)
    if not (force or link):
        name = f"{found.name} with {draft.name}" if draft else found.name
        memory.check_model_fits(name, needed(blueprint, small), lambda bits: needed(plan(checkpoint, ops, bits), small))
    tokenizer, defaults = tokenizer_for(checkpoint), model_defaults(checkpoint)
    if draft and small and not _spell_alike(tokenizer, tokenizer_for(small.checkpoint)):
        raise InputError(
            f"{draft.name} cannot draft for {found.name}, whose vocabulary differs; choose one of its family."
        )
    memory.wire()
    source = _draft_source(small, blueprint, force, progress) if small else None
    if link:
        from mlx_run.app.cluster.joining import join

        leader, share = join(link, blueprint, context, force, progress)
        sizes = int(blueprint.weight_bytes * share), int(blueprint.position_bytes * share)
        engine = Engine(leader, memory.Budget(*sizes, leader.headroom, force), source)
    else:

        def widened() -> Network:
            room = memory.headroom()  # bfloat16's kernels have races of their own, which may choose wider forms
            wide = fitted(replace(blueprint, ops=choose_ops("bfloat16")), room, context)
            return _build(wide, head_bytes(wide, room, context) > 0, silent)

        network = _build(blueprint, head > 0, progress)
        may_widen = dtype is None and network.ops.activation_dtype == mx.float16
        engine = Engine(network, _budget(blueprint, force), source, widened if may_widen else None)
    weight_bytes = blueprint.weight_bytes + head + (small.weight_bytes if small else 0)
    return Model(found.name, found.path, tokenizer, engine, context, defaults, weight_bytes)


def load_tokenizer(ref: Ref = None) -> Tokenizer:
    """A model's tokenizer. Of a repository with safetensors, no weights are fetched."""
    return tokenizer_for(resolve(ref, weights=False).open())


def _build(blueprint: AnyBlueprint, with_head: bool, progress: Progress) -> Network:
    if isinstance(blueprint, Blueprint):
        return blueprint.build(progress, predictor=with_head)
    return blueprint.build(progress)


def _budget(blueprint: AnyBlueprint, force: bool) -> memory.Budget:
    return memory.Budget(blueprint.weight_bytes, blueprint.position_bytes, memory.headroom, force)


def _spell_alike(first: Tokenizer, second: Tokenizer) -> bool:
    """By a sample, and control tokens aside: a difference that this misses would cost only speed."""
    tokens = range(0, min(first.size, second.size), 1 + first.size // 2000)
    return sum(first.token_bytes(token) != second.token_bytes(token) for token in tokens) <= len(tokens) // 50


def _draft_source(small: AnyBlueprint, large: AnyBlueprint, force: bool, progress: Progress) -> ModelSource:
    cost = 0.02 + min(small.weight_bytes / large.weight_bytes, 0.2)  # hopeful, so that it gets measured
    network = small.build(progress)
    if not network.new_cache(0).rewinds:
        raise UnsupportedError("The draft model cannot take back a wrong guess; choose one of mlx-run's own families.")
    return ModelSource(network, _budget(small, force), cost)
