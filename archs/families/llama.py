"""Llama and Mistral."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.mlp import dense_swiglu
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import SwigluConfig
from mlx_run.archs.load.values import MAX_CONTEXT, MAX_LAYERS, Values, setting
from mlx_run.quant.files.checkpoint import Checkpoint

# Mistral 7B v0.1 and its fine-tunes. GGUF drops their window; later Mistrals have none, and another rotary base.
FIRST_MISTRAL = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "rope_theta": 10000}
FIRST_MISTRAL_WINDOW = 4096


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    sliding_window: int | tuple[int, ...] | None = setting("attention.sliding_window", None, least=0, most=MAX_CONTEXT)
    layer_types: tuple[str, ...] | None = setting(default=None, only=("full_attention", "sliding_attention"))
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def windows(self) -> list[int]:
        full = self.full_layers(self.layer_types, MAX_LAYERS + 1)
        return [0 if full[index] else size for index, size in enumerate(self.per_layer(self.sliding_window or 0))]

    @classmethod
    def from_json(cls, values: Values) -> Values:
        """A Llama has no window, whatever a fine-tuning script left in its config."""
        has_none = values["model_type"] == "llama" and not values.get("layer_types")
        return super().from_json(values) | ({"sliding_window": None} if has_none else {})

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        return super().from_gguf(checkpoint) | {
            "partial_rotary_factor": 1.0,  # Ollama writes hidden size / heads, even where a head has another size
            "mlp_bias": "blk.0.ffn_up.bias" in checkpoint.tensors,
        }

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        read = super().read(checkpoint)
        is_alike = all(getattr(read, name) == value for name, value in FIRST_MISTRAL.items()) and not read.rope_scaling
        is_first_mistral = is_alike and read.vocab_size < 33000 and read.max_position_embeddings <= 32768
        if checkpoint.is_gguf and is_first_mistral and read.sliding_window is None:
            return replace(read, sliding_window=FIRST_MISTRAL_WINDOW)
        return read

    def saved(self) -> Values:
        values = super().saved()
        if 0 not in self.windows:  # mlx-lm fails on a list that has no full layer
            values.pop("layer_types", None)
        return values | ({"model_type": "mistral"} if self.sliding_window else {})

    def mlx_lm_lacks(self) -> str | None:
        return "a window for each layer" if isinstance(self.sliding_window, tuple) else None

    def mlx_lm_fault(self) -> str | None:
        is_heeded = self.layer_types and 0 in self.windows
        return "it ignores the sliding window" if any(self.windows) and not is_heeded else super().mlx_lm_fault()


def build(config: Settings, binder: Binder, mlp: Callable[[Binder], Mlp | Experts] | None = None) -> Decoder:
    norm, rope = Norms(config.hidden_size, config.rms_norm_eps), make_rope(config)

    def layer(weights: Binder, window: int) -> Layer:
        qkv = separate_qkv(weights, config, config.attention_bias, gguf_interleaves=True)
        attention = rotary_attention(weights, config, attention_spec(config, window), rope, qkv, config.attention_bias)
        own_mlp = mlp(weights) if mlp else dense_swiglu(weights, config, config.mlp_bias)
        return assembly.layer(weights, norm, attention, own_mlp)

    layers = list(map(layer, binder.layers(config.num_hidden_layers), config.windows))
    return assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))
