"""A family's settings, declared once and read from either format.

Fields carry config.json's names. GGUF metadata is first translated to those, so a `Config` can be saved as one.
"""

import math
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, ClassVar, Self

from mlx_run.archs.load.gguf_keys import gguf_number, gguf_rope_scaling, gguf_value, tensor_shape
from mlx_run.archs.load.values import MAX_CONTEXT, MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, Values, checked, setting
from mlx_run.errors import ModelFileError
from mlx_run.quant.files.checkpoint import Checkpoint, read_json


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
        values = cls.from_gguf(checkpoint) if checkpoint.is_gguf else cls.from_folder(checkpoint)
        known = {}
        for declared in fields(cls):
            value = values.get(declared.name, values.get(declared.metadata.get("alias") or ""))
            name = (checkpoint.is_gguf and declared.metadata.get("gguf")) or declared.name
            if value is not None:
                known[declared.name] = checked(value, declared.type, declared.metadata, name)
            elif declared.default is MISSING:
                raise ModelFileError(f"{checkpoint.path.name} lacks the setting {name}; download the model again.")
        return cls(**known)

    @classmethod
    def from_folder(cls, checkpoint: Checkpoint) -> Values:
        file = checkpoint.path / "generation_config.json"
        suppressed = read_json(file).get("suppress_tokens") if file.exists() else None
        return {"suppress_tokens": suppressed} | cls.from_json(checkpoint.metadata)

    @classmethod
    def from_json(cls, values: Values) -> Values:
        return values

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """Families extend this with what their GGUF files leave out or say differently."""
        values = {each.name: gguf_value(checkpoint, each.metadata.get("gguf") or "") for each in fields(cls)}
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
    mlx_lm_scales_rope: ClassVar = True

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
        known = [size for size in sizes if isinstance(size, int | float) and 0 < size < MAX_CONTEXT]
        stretched = int(math.prod(known)) if self.rope_type == "yarn" and len(known) == len(sizes) else 0
        return max(self.max_position_embeddings, min(stretched, MAX_CONTEXT))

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
        values["rope_scaling"] = gguf_rope_scaling(checkpoint)
        if rotated := gguf_number(checkpoint, "rope.dimension_count"):
            even = gguf_number(checkpoint, "embedding_length") // (gguf_number(checkpoint, "attention.head_count") or 1)
            values["partial_rotary_factor"] = rotated / (gguf_number(checkpoint, "attention.key_length") or even or 1)
        return values

    @property
    def rope_type(self) -> str:
        scaling = self.rope_scaling or {}
        implied = "longrope" if "long_factor" in scaling else "default"
        name = scaling.get("rope_type") or scaling.get("type") or implied
        return "longrope" if name == "su" else "default" if name == "mrope" else name  # its sections are for images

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

    def mlx_lm_fault(self) -> str | None:
        return None if self.mlx_lm_scales_rope or self.rope_type == "default" else "it ignores the rope scaling"


@dataclass(frozen=True, kw_only=True)
class SwigluConfig(RotaryConfig):
    intermediate_size: int = setting("feed_forward_length")
    rms_norm_eps: float = setting("attention.layer_norm_rms_epsilon", 1e-6)
    hidden_act: str = setting(default="silu", only=("silu", "swish"))
