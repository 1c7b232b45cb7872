"""A family's settings, declared once and read from either format.

Fields carry config.json's names. GGUF metadata is first translated to those, so a `Config` can be saved as one.
"""

import math
from dataclasses import MISSING, asdict, dataclass, field, fields
from types import UnionType
from typing import Any, ClassVar, Self, get_args, get_origin

import numpy as np

from mlx_run.errors import ModelFileError, UnsupportedError
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.matrices import Matrix

Values = dict[str, Any]

MAX_LAYERS = 256
MAX_HEADS = 1024
MAX_EXPERTS = 512
MAX_HEAD_SIZE = 2048
MAX_WIDTH = 1 << 20
MAX_CONTEXT = 1 << 30
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# As llama.cpp and Ollama name them.
_YARN_KEYS = {
    "beta_fast": ("yarn_beta_fast", "beta_fast"),
    "beta_slow": ("yarn_beta_slow", "beta_slow"),
    "attention_factor": ("yarn_attn_factor",),
    "mscale": ("mscale",),
    "mscale_all_dim": ("yarn_log_multiplier", "mscale_all_dim"),
}


def setting(
    gguf: str | None = None,
    default: Any = MISSING,
    *,
    alias: str | None = None,
    least: int = 1,
    most: int = MAX_WIDTH,
    only: tuple[Any, ...] | None = None,
) -> Any:
    """A field with its GGUF key (less the architecture) and another config.json name.

    Whole numbers must lie in [least, most]. A value outside `only` is one that we would have to ignore.
    """
    return field(default=default, metadata={"gguf": gguf, "alias": alias, "range": (least, most), "only": only})


@dataclass(frozen=True, kw_only=True)
class Config:
    vocab_size: int = setting(most=1 << 21)
    hidden_size: int = setting("embedding_length", alias="n_embd")
    num_hidden_layers: int = setting("block_count", alias="n_layer", most=MAX_LAYERS)
    num_attention_heads: int = setting("attention.head_count", alias="n_head", most=MAX_HEADS)
    max_position_embeddings: int = setting("context_length", alias="n_positions", most=MAX_CONTEXT)
    tie_word_embeddings: bool = False

    saved_untied: ClassVar = False
    """Whether mlx-lm needs a head even if it is the embedding."""
    saved_prefix: ClassVar = ""
    """What mlx-lm has before every name."""

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def __post_init__(self) -> None:
        self.require(1 <= self.head_size <= MAX_HEAD_SIZE, f"heads would have a size of {self.head_size}")

    @staticmethod
    def require(holds: bool, otherwise: str) -> None:
        if not holds:
            raise ModelFileError(f"The model's settings disagree: {otherwise}. Download it again.")

    def per_layer(self, values: Any) -> list[Any]:
        """A setting that is one for all layers or one for each."""
        if not isinstance(values, tuple):
            return [values] * self.num_hidden_layers
        self.require(len(values) >= self.num_hidden_layers, "a list of the layers' settings is too short")
        return list(values[: self.num_hidden_layers])

    def full_layers(self, kinds: tuple[str, ...] | None, period: int) -> list[bool]:
        """Which layers attend to the whole text: as `layer_types` says, or else the last of each period."""
        if not kinds:
            return [(index + 1) % period == 0 for index in range(self.num_hidden_layers)]
        return self.per_layer(tuple(kind == "full_attention" for kind in kinds))

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        values = cls.from_gguf(checkpoint) if checkpoint.is_gguf else cls.from_json(checkpoint.metadata)
        known = {}
        for declared in fields(cls):
            value = values.get(declared.name, values.get(declared.metadata.get("alias") or ""))
            name = (checkpoint.is_gguf and declared.metadata.get("gguf")) or declared.name
            if value is not None:
                known[declared.name] = _checked(value, declared.type, declared.metadata, name)
            elif declared.default is MISSING:
                raise ModelFileError(f"{checkpoint.path.name} lacks the setting {name}; download the model again.")
        return cls(**known)

    @classmethod
    def from_json(cls, values: Values) -> Values:
        return values

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """Families extend this with what their GGUF files leave out or say differently."""
        values = {declared.name: gguf_value(checkpoint, declared.metadata.get("gguf")) for declared in fields(cls)}
        if heads := gguf_number(checkpoint, "nextn_predict_layers"):  # counted as blocks
            values["num_hidden_layers"] = gguf_number(checkpoint, "block_count") - heads
        return values | {
            "vocab_size": tensor_shape(checkpoint, "token_embd.weight")[0],
            "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
            "attention_bias": "blk.0.attn_q.bias" in checkpoint.tensors,
        }

    def saved(self) -> Values:
        """As config.json, spelled so that mlx-lm reads the same model from it."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def mlx_lm_lacks(self) -> str | None:
        """What keeps mlx-lm from loading that folder."""
        return None

    def mlx_lm_fault(self) -> str | None:
        """Why mlx-lm would give other logits."""
        return None


@dataclass(frozen=True, kw_only=True)
class RotaryConfig(Config):
    """What the families with rotary positions and grouped queries share."""

    num_key_value_heads: int | None = setting("attention.head_count_kv", None, most=MAX_HEADS)
    head_dim: int | None = setting("attention.key_length", None, most=MAX_HEAD_SIZE)
    rope_theta: float = setting("rope.freq_base", 10000.0, alias="rope_embedding_base")
    rope_scaling: Values | None = None
    partial_rotary_factor: float = 1.0
    original_max_position_embeddings: int | None = setting(
        "rope.scaling.original_context_length", None, most=MAX_CONTEXT
    )

    @property
    def head_size(self) -> int:
        return self.head_dim or super().head_size

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def context_length(self) -> int:
        """Those who add YaRN to a config.json are told to leave its context as it is."""
        scaling = self.rope_scaling or {}
        sizes = scaling.get("factor"), scaling.get("original_max_position_embeddings")
        known = self.rope_type == "yarn" and all(
            isinstance(size, int | float) and 0 < size < MAX_CONTEXT for size in sizes
        )
        return max(self.max_position_embeddings, min(int(math.prod(sizes)), MAX_CONTEXT) if known else 0)  # type: ignore[arg-type]

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.partial_rotary_factor + 1e-6)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.num_attention_heads % self.kv_heads == 0, "the query heads do not divide among the key heads")
        self.require(self.rotary_size in range(2, self.head_size + 1, 2), "the rotated part of a head does not fit it")
        self.require(self.rope_theta > 0, "the rotary base is not positive")

    @classmethod
    def from_json(cls, values: Values) -> Values:
        """transformers 5 gathers the rotary settings under one key."""
        if not isinstance(rope := values.get("rope_parameters"), dict):
            return values
        moved = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        return values | moved | {"rope_scaling": values.get("rope_scaling") or rope}

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        values = super().from_gguf(checkpoint)
        values["rope_scaling"] = _gguf_rope_scaling(checkpoint)
        if rotated := gguf_number(checkpoint, "rope.dimension_count"):
            heads = gguf_number(checkpoint, "attention.head_count") or 1
            size = (
                gguf_number(checkpoint, "attention.key_length") or gguf_number(checkpoint, "embedding_length") // heads
            )
            values["partial_rotary_factor"] = rotated / (size or 1)
        return values

    @property
    def rope_type(self) -> str:
        scaling = self.rope_scaling or {}
        name = (
            scaling.get("rope_type") or scaling.get("type") or ("longrope" if "long_factor" in scaling else "default")
        )
        return "longrope" if name == "su" else name

    def saved(self) -> Values:
        scaling = {name: value for name, value in (self.rope_scaling or {}).items() if value is not None}
        scaling |= {"type": self.rope_type, "rope_type": self.rope_type}
        if self.rope_type == "longrope":
            scaling.setdefault("original_max_position_embeddings", self.original_max_position_embeddings)
        if "factor" in scaling:
            scaling["factor"] = float(scaling["factor"])
        if self.rope_type == "yarn" and not scaling.get("mscale_all_dim") and scaling["factor"] > 1:
            magnitude = scaling.get("attention_factor")  # mlx-lm knows only `mscale`, which we ignore when it is alone
            scaling["mscale"] = 10 * (float(magnitude) - 1) / math.log(scaling["factor"]) if magnitude else 1.0
        values = super().saved() | {"num_key_value_heads": self.kv_heads, "head_dim": self.head_size}
        return values | {"rope_scaling": None if self.rope_type == "default" else scaling}


@dataclass(frozen=True, kw_only=True)
class SwigluConfig(RotaryConfig):
    intermediate_size: int = setting("feed_forward_length")
    rms_norm_eps: float = setting("attention.layer_norm_rms_epsilon", 1e-6)
    hidden_act: str = setting(default="silu", only=("silu", "swish"))


def hybrid_layers(checkpoint: Checkpoint, other: str) -> Values:
    """GGUF gives the layers that do not attend no key heads."""
    if not (heads := gguf_list(checkpoint, "attention.head_count_kv")):
        return {}
    return {"layer_types": ["full_attention" if count else other for count in heads], "num_key_value_heads": max(heads)}


def renamed(values: Values, **new_names: str) -> Values:
    return {new_names.get(name, name): value for name, value in values.items()}


def gguf_value(checkpoint: Checkpoint, key: str | None) -> Any:
    return checkpoint.metadata.get(f"{checkpoint.metadata['general.architecture']}.{key}")


def gguf_number(checkpoint: Checkpoint, key: str, kind: type = int) -> Any:
    """0 if it is absent."""
    value = gguf_value(checkpoint, key)
    return 0 if value is None else _checked(value, kind, {"range": (0, MAX_CONTEXT)}, key)


def gguf_list(checkpoint: Checkpoint, key: str) -> tuple[int, ...]:
    """A whole number for each layer, or nothing if the file has no list."""
    value = gguf_value(checkpoint, key)
    if not isinstance(value, np.ndarray | list):
        return ()
    return _checked(value * 1, tuple[int, ...], {}, key)  # type: ignore[no-any-return]


def tensor_shape(checkpoint: Checkpoint, *names: str) -> tuple[int, ...]:
    """Of the first of these matrices that the file has, for a setting that only a shape gives."""
    for name in names:
        if name in checkpoint.tensors and len(shape := checkpoint.tensors[name].shape) > 1:
            return shape
    raise ModelFileError(f"{checkpoint.path.name} lacks the matrix {names[0]}; download the model again.")


def _gguf_rope_scaling(checkpoint: Checkpoint) -> Values | None:
    divisors, short, long = (_factors(checkpoint, name) for name in ROPE_TENSORS)
    if short or long:
        magnitude = gguf_number(checkpoint, "rope.scaling.attn_factor", float) or None
        return {"type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": magnitude}
    if divisors:  # Llama 3's scaling, worked out. LongRoPE with one list and no magnitude says the same.
        original = {"original_max_position_embeddings": gguf_number(checkpoint, "context_length"), "factor": 1.0}
        return {"type": "longrope", "short_factor": divisors, "long_factor": divisors, **original}
    factor = gguf_number(checkpoint, "rope.scaling.factor", float) or gguf_number(
        checkpoint, "rope.scale_linear", float
    )
    stated = gguf_value(checkpoint, "rope.scaling.type")
    kind = "linear" if stated is None else _checked(stated, str, {}, "rope.scaling.type")
    if kind == "none" or (kind == "linear" and factor in (0, 1)):
        return None
    stated = {
        name: next(filter(None, (gguf_number(checkpoint, f"rope.scaling.{key}", float) for key in keys)), 0)
        for name, keys in _YARN_KEYS.items()
    }
    if original := gguf_number(checkpoint, "rope.scaling.original_context_length"):
        stated["original_max_position_embeddings"] = original
    return {"type": kind, "factor": factor} | {name: value for name, value in stated.items() if value}


def _factors(checkpoint: Checkpoint, name: str) -> list[float]:
    tensor = checkpoint.tensors.get(name)
    if tensor is None or not tensor.nbytes:
        return []
    if len(tensor.shape) != 1 or tensor.columns > MAX_HEAD_SIZE or tensor.type.form is None:
        raise ModelFileError(f"{checkpoint.path.name} is damaged: {name} is not a list of factors. Download it again.")
    return Matrix.of(tensor).floats().tolist()  # type: ignore[no-any-return]


def _checked(value: Any, annotation: Any, rules: Any, name: str) -> Any:
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    value = value.tolist() if isinstance(value, np.ndarray) and value.size <= MAX_LAYERS else value
    if isinstance(value, list) and len(value) <= MAX_LAYERS:
        if listed := next((kind for kind in kinds if get_origin(kind) is tuple), None):
            return tuple(_checked(each, get_args(listed)[0], rules, name) for each in value)
        if value and value.count(value[0]) == len(value):  # the same for every layer
            value = value[0]
    kind = get_origin(kinds[0]) or kinds[0]
    if (kind is float and type(value) is int and abs(value) < 1e30) or (kind is bool and type(value) is int):
        value = kind(value)
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    least, most = rules.get("range", (0, MAX_WIDTH))
    shown = repr(value).partition("\n")[0][:40]
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise ModelFileError(f"The model's setting {name} is {shown}, not a valid {kind.__name__}; download it again.")
    if kind is int and not least <= value <= most:
        raise ModelFileError(f"The model's setting {name} is {shown}, outside the limits of {least} to {most:,}.")
    if (only := rules.get("only")) and value not in only:
        raise UnsupportedError(f"This model sets {name} to {shown}, which mlx-run lacks; choose another model.")
    return value
