"""Llama and Mistral."""

from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.load import assembly
from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import MAX_CONTEXT, SwigluConfig, Values, setting
from mlx_run.errors import UnsupportedError
from mlx_run.quant.files.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    sliding_window: int | None = setting("attention.sliding_window", None, least=0, most=MAX_CONTEXT)
    attention_bias: bool = False
    mlp_bias: bool = False
    num_local_experts: int | None = setting("expert_count", None, least=0, only=(0,))

    @classmethod
    def from_json(cls, values: Values) -> Values:
        """A Llama has no window, whatever a fine-tuning script left in its config."""
        kinds = values.get("layer_types")
        windowed = {kind != "full_attention" for kind in kinds} if isinstance(kinds, list) else set()
        if len(windowed) > 1:
            raise UnsupportedError(
                "This model's layer_types give only some layers a window, which mlx-run lacks; choose another model."
            )
        has_window = any(windowed) if windowed else values["model_type"] != "llama"
        return super().from_json(values) | ({} if has_window else {"sliding_window": None})

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        return super().from_gguf(checkpoint) | {
            "partial_rotary_factor": 1.0,  # Ollama writes hidden size / heads, even where a head has another size
            "mlp_bias": "blk.0.ffn_up.bias" in checkpoint.tensors,
        }

    def saved(self) -> Values:
        return super().saved() | ({"model_type": "mistral"} if self.sliding_window else {})

    def mlx_lm_fault(self) -> str | None:
        return "it ignores the sliding window" if self.sliding_window else None


def build(config: Settings, binder: Binder) -> Decoder:
    norm = assembly.norms(config.hidden_size, config.rms_norm_eps)
    spec = assembly.attention_spec(config, config.sliding_window)
    rope = make_rope(config)

    def layer(weights: Binder) -> Layer:
        qkv = assembly.separate_qkv(weights, config, config.attention_bias, gguf_interleaves=True)
        attention = assembly.rotary_attention(weights, config, spec, rope, qkv, config.attention_bias)
        return assembly.layer(weights, norm, attention, assembly.dense_swiglu(weights, config, config.mlp_bias))

    layers = [layer(weights) for weights in binder.layers(config.num_hidden_layers)]
    return assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))
