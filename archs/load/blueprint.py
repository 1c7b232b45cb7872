"""From a checkpoint to a network: first a plan that checks and measures everything, then the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.layer import Mixer
from mlx_run.archs.load import transposed
from mlx_run.archs.load.binder import Binder, Ledger
from mlx_run.archs.load.mlx_lm_adapter import MlxLmBlueprint
from mlx_run.archs.load.registry import FAMILIES, Family
from mlx_run.archs.load.settings import Config
from mlx_run.archs.load.towers import text_model
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.predictor import PredictingDecoder
from mlx_run.errors import InputError, ModelFileError, UnsupportedError
from mlx_run.progress import Progress, silent
from mlx_run.quant.files.checkpoint import Checkpoint, no_weights
from mlx_run.quant.forms import AFFINE_BITS
from mlx_run.quant.repack.filling import Planner, Repacker

# The version of the folders that `mlx-run convert` writes, and where config.json holds it.
FORMAT, FORMAT_KEY = 1, "mlx_run_format"


@dataclass(eq=False)
class Blueprint:
    """One of our families, bound to a checkpoint's headers. No weight has been read."""

    checkpoint: Checkpoint
    family: Family
    ops: Ops
    quantize: int | None = None
    compact: bool = False
    """Whether to take the smallest exact forms, even where they are slower."""

    def __post_init__(self) -> None:
        self.checkpoint = text_model(self.checkpoint)
        self.config: Config = self.family.code.Settings.read(self.checkpoint)
        self.ledger = Ledger()
        parts = (None, *range(self.config.num_hidden_layers))
        self._planners = {part: Planner(self.ops, self.quantize, self.compact) for part in parts}
        self._head_planner = Planner(self.ops, self.quantize, self.compact)
        self._outline = self._assemble(lambda part: self._planners.get(part, self._head_planner), self.ledger)

    def smallest(self) -> "Blueprint":
        """With the smallest exact forms. If it has them already, it is not planned again."""
        own, compact = self._head_planner, Planner(self.ops, self.quantize, compact=True)
        types = {tensor.type.planes for tensor in self.checkpoint.tensors.values() if tensor.type.planes}
        return self if all(own.keeps(each) == compact.keeps(each) for each in types) else replace(self, compact=True)

    @property
    def context_length(self) -> int:
        return self.config.context_length

    @property
    def parameters(self) -> int:
        return sum(math.prod(matrix.shape) for matrix in self.ledger.bound.values())

    @property
    def part_bytes(self) -> dict[int | None, int]:
        """The repacked size of each layer, and (None) of the rest."""
        return {part: planner.nbytes for part, planner in self._planners.items()}

    @property
    def weight_bytes(self) -> int:
        return sum(self.part_bytes.values())

    @property
    def active_bytes(self) -> int:
        """What decoding one token reads."""
        return self.weight_bytes - self._outline.idle_bytes

    @property
    def draft_head(self) -> Ledger | None:
        """The multi-token head's tensors, if the files hold them all."""
        head = self.ledger.draft_head
        return head if head and not (head.missing or head.misshapen) else None

    @property
    def predictor_bytes(self) -> int:
        """What `build(predictor=True)` adds to the weights."""
        return self._head_planner.nbytes if self.draft_head else 0

    def layer_cache_bytes(self, length: int) -> list[int]:
        return [self._state_bytes(layer.mixer, length) for layer in self._outline.layers]

    def cache_bytes(self, length: int, predictor: bool = False) -> int:
        head = self._outline.draft_head if predictor and self.draft_head else None
        return sum(self.layer_cache_bytes(length)) + (self._state_bytes(head.layer.mixer, length) if head else 0)

    def _state_bytes(self, mixer: Mixer, length: int) -> int:
        """With drafts, as by default."""
        return mixer.new_state(self.ops).bytes_for(length, drafting=True) if mixer.owner is mixer else 0

    @property
    def position_bytes(self) -> int:
        """On average, over the whole context."""
        return self.cache_bytes(self.context_length) // self.context_length

    @property
    def cuts(self) -> list[int]:
        """The layers with which a later rank may begin: none from there on reads an earlier one's state."""
        mixers = [layer.mixer for layer in self._outline.layers]
        owners = [mixers.index(mixer.owner) for mixer in mixers]
        return [cut for cut in range(1, len(mixers)) if min(owners[cut:]) >= cut]

    def build(
        self, progress: Progress = silent, parts: set[int | None] | None = None, predictor: bool = False
    ) -> Decoder:
        """Read and repack the weights: all, or only those of the given parts, without which the rest cannot run."""
        wanted = set(self._planners) if parts is None else parts
        total = sum(self.part_bytes[part] for part in wanted)
        if predictor := predictor and self.draft_head is not None:
            wanted, total = {*wanted, self.config.num_hidden_layers}, total + self.predictor_bytes
        repacker = Repacker(self.ops, self.quantize, self.compact, lambda done: progress("Loading", done, total))
        absent = Planner(self.ops, self.quantize, self.compact)
        decoder = self._assemble(lambda part: repacker if part in wanted else absent, Ledger())
        transposed.forget()
        if predictor:
            return PredictingDecoder(**{each.name: getattr(decoder, each.name) for each in fields(decoder)})
        return decoder

    def _assemble(self, planner_for: Callable[[int | None], Planner], ledger: Ledger) -> Decoder:
        decoder: Decoder = self.family.code.build(self.config, Binder(self.checkpoint, self.ops, planner_for, ledger))
        return decoder


def plan(
    checkpoint: Checkpoint, ops: Ops, quantize: int | None = None, compact: bool = False
) -> Blueprint | MlxLmBlueprint:
    """How a checkpoint would be loaded, or the error that loading it would give."""
    if quantize is not None and quantize not in AFFINE_BITS:
        raise InputError(f"Cannot quantise to {quantize} bits; choose from {', '.join(map(str, AFFINE_BITS))}.")
    _refuse_non_models(checkpoint)
    if checkpoint.metadata.get(FORMAT_KEY, FORMAT) != FORMAT:
        raise UnsupportedError(
            f"{checkpoint.path.name} was converted by a newer mlx-run; upgrade, or convert it again."
        )
    if (family := find_family(checkpoint)) is None:
        return MlxLmBlueprint(checkpoint, ops, quantize)
    if (method := _other_quantisation(checkpoint)) == "awq" and _is_right_in_mlx_lm(checkpoint, family):
        return MlxLmBlueprint(checkpoint, ops, quantize)
    if method:
        raise UnsupportedError(f"{checkpoint.path.name} is quantised with {method!r}; get a GGUF or MLX form of it.")
    blueprint = Blueprint(checkpoint, family, ops, quantize, compact)
    blueprint.ledger.check(blueprint.checkpoint)
    return blueprint


def fits_float16(checkpoint: Checkpoint) -> bool:
    """Whether its activations are known to."""
    _refuse_non_models(checkpoint)
    family = find_family(checkpoint)
    return bool(family and family.fits_float16)


def is_draft_head(checkpoint: Checkpoint) -> bool:
    """Whether it holds a multi-token head without the model."""
    return any(".nextn." in name for name in checkpoint.tensors) and "blk.0.attn_norm.weight" not in checkpoint.tensors


def with_draft_head(model: Blueprint | MlxLmBlueprint, head: Checkpoint) -> Blueprint:
    tensors = model.checkpoint.tensors | {name: each for name, each in head.tensors.items() if name.startswith("blk.")}
    if isinstance(model, Blueprint) and f"blk.{model.config.num_hidden_layers}.nextn.enorm.weight" in head.tensors:
        model = replace(model, checkpoint=replace(model.checkpoint, tensors=tensors))
        if model.draft_head:
            return model
    raise InputError(f"{head.path.name} is the multi-token head of another model; it needs its own as a GGUF file.")


def family_name(checkpoint: Checkpoint) -> str:
    key = "general.architecture" if checkpoint.is_gguf else "model_type"
    if not isinstance(name := checkpoint.metadata.get(key), str):
        raise ModelFileError(f"{checkpoint.path.name} does not say what model it is ({key}); download it again.")
    return name


def find_family(checkpoint: Checkpoint) -> Family | None:
    name = family_name(text_model(checkpoint))
    for family in FAMILIES:
        if name in (family.architectures if checkpoint.is_gguf else family.model_types) and family.takes(checkpoint):
            return family
    if checkpoint.is_gguf:
        known = ", ".join(sorted({known for family in FAMILIES for known in family.architectures}))
        raise UnsupportedError(f"GGUF family {name!r} is not supported (only {known}); try the model as safetensors.")
    return None


def _refuse_non_models(checkpoint: Checkpoint) -> None:
    name, metadata = checkpoint.path.name, checkpoint.metadata
    purpose, architecture = str(metadata.get("general.type")), str(metadata.get("general.architecture"))
    if purpose == "adapter" or "adapter.type" in metadata:
        raise UnsupportedError(f"{name} is a LoRA adapter, not a model; merge it into its base model first.")
    if purpose in ("mmproj", "projector") or architecture == "clip":
        raise UnsupportedError(f"{name} is a vision projector, not a language model; name the main GGUF file.")
    if is_draft_head(checkpoint):
        raise UnsupportedError(f"{name} is a multi-token head, not a model; give it to its model with --draft-model.")
    if not checkpoint.tensors and checkpoint.is_gguf:
        raise ModelFileError(f"{name} holds only a vocabulary and no weights; name the whole model's file.")
    if not checkpoint.tensors:
        raise no_weights(checkpoint.path)


def _other_quantisation(checkpoint: Checkpoint) -> str | None:
    """MLX's own converters may leave the source's method beside their "quantization"."""
    settings = checkpoint.metadata.get("quantization_config")
    if not isinstance(settings, dict) or checkpoint.metadata.get("quantization"):
        return None
    method = "fp8" if settings.get("format") == "float-quantized" else settings.get("quant_method")
    return None if method in (None, "mxfp4", "fp8") else str(method)


def _is_right_in_mlx_lm(checkpoint: Checkpoint, family: Family) -> bool:
    config: Config = family.code.Settings.read(text_model(checkpoint))
    return not (config.mlx_lm_lacks() or config.mlx_lm_fault())
