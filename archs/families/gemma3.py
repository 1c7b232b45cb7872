"""Gemma 3: a norm before and after each branch, and five windowed layers to each global one."""

from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.layer import Layer, Parts
from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.layers.rope import Rope
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, head_norms, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.gguf_keys import gguf_list, gguf_number, gguf_value
from mlx_run.archs.load.mlp import swiglu, swiglu_parts
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import RotaryConfig
from mlx_run.archs.load.values import MAX_CONTEXT, MAX_HEAD_SIZE, MAX_HEADS, Values, setting
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Activation, Branch, Norm
from mlx_run.quant.files.checkpoint import Checkpoint

GEGLU = Activation("geglu")
NORMS = (
    Name("input_layernorm", "attn_norm"),
    Name("pre_feedforward_layernorm", "ffn_norm"),
    Name("post_attention_layernorm", "post_attention_norm"),
    Name("post_feedforward_layernorm", "post_ffw_norm"),
)
LAYERS_OF_4B, LAYERS_OF_12B, LAYERS_OF_27B = 34, 48, 62
STRETCHED_CONTEXT, STRETCH = 131072, 8.0


@dataclass(frozen=True, kw_only=True)
class GemmaSettings(RotaryConfig):
    """The defaults are transformers', on which the configs of the models with towers rely."""

    vocab_size: int = setting(default=262208, most=1 << 21)
    num_attention_heads: int = setting("attention.head_count", 8, most=MAX_HEADS)
    num_key_value_heads: int = setting("attention.head_count_kv", 4, most=MAX_HEADS)
    head_dim: int = setting("attention.key_length", 256, most=MAX_HEAD_SIZE)
    max_position_embeddings: int = setting("context_length", 131072, most=MAX_CONTEXT)
    rms_norm_eps: float = setting("attention.layer_norm_rms_epsilon", 1e-6)
    hidden_activation: str = setting(default="gelu_pytorch_tanh", only=("gelu_pytorch_tanh",))
    rope_theta: float = setting("rope.global.freq_base|rope.freq_base", 1e6)
    rope_local_base_freq: float = setting("rope.local.freq_base|rope.freq_base_swa", 1e4)
    sliding_window: int = setting("attention.sliding_window", 4096, most=MAX_CONTEXT)
    sliding_window_pattern: int = setting(default=6, alias="_sliding_window_pattern")
    layer_types: tuple[str, ...] | None = setting(default=None, only=("full_attention", "sliding_attention"))
    final_logit_softcapping: float | None = setting("final_logit_softcapping", None)
    attention_bias: bool = setting(default=False, only=(False,))
    tie_word_embeddings: bool = True
    suppress_tokens: tuple[int, ...] | None = setting(default=None, least=0)
    """Gemma 4 12B would otherwise write the ends of images and sounds into its text."""

    @property
    def slides(self) -> list[bool]:
        return [not full for full in self.full_layers(self.layer_types, self.sliding_window_pattern)]

    @property
    def local_rope(self) -> Rope:
        return make_rope(replace(self, rope_theta=self.rope_local_base_freq, rope_scaling=None))

    @classmethod
    def from_json(cls, values: Values) -> Values:
        """transformers 5 has rotary settings for each type of layer."""
        ropes = values.get("rope_parameters")
        if isinstance(ropes, dict) and isinstance(local := ropes.get("sliding_attention"), dict):
            values = values | {
                "rope_local_base_freq": local.get("rope_theta"),
                "rope_parameters": ropes.get("full_attention"),
            }
        return super().from_json(values) | {"partial_rotary_factor": 1.0}

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        values = super().from_gguf(checkpoint) | {"partial_rotary_factor": 1.0}
        values["suppress_tokens"] = checkpoint.metadata.get("tokenizer.ggml.suppress_tokens")
        if slides := gguf_list(checkpoint, "attention.sliding_window_pattern"):
            values["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
        else:
            values["sliding_window_pattern"] = gguf_value(checkpoint, "attention.sliding_window_pattern")
        return values


@dataclass(frozen=True, kw_only=True)
class Settings(GemmaSettings):
    intermediate_size: int = setting("feed_forward_length")
    query_pre_attn_scalar: int = setting(default=256)
    attn_logit_softcapping: float | None = setting(default=None, only=(0,))
    use_bidirectional_attention: bool = setting(default=False, only=(False,))

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """No file has the scores' scale, and Ollama's lack the stretch of the global layers."""
        values, number = super().from_gguf(checkpoint), partial(gguf_number, checkpoint)
        values["query_pre_attn_scalar"] = values["head_dim"]
        if number("block_count") == LAYERS_OF_27B:
            values["query_pre_attn_scalar"] = number("embedding_length") // (number("attention.head_count") or 1)
        is_large = number("block_count") in (LAYERS_OF_4B, LAYERS_OF_12B, LAYERS_OF_27B)  # some state a short context
        is_stretched = is_large or number("context_length") >= STRETCHED_CONTEXT
        if is_stretched and gguf_value(checkpoint, "rope.scaling.type") is None:
            values["rope_scaling"] = values["rope_scaling"] or {"type": "linear", "factor": STRETCH}
        if not number("attention.sliding_window") or set(values["layer_types"] or ()) == {"full_attention"}:
            return values | {"sliding_window": None, "sliding_window_pattern": 1}  # another maker's, with no window
        return values | {"final_logit_softcapping": None}  # Ollama's 1B carries Gemma 2's, which is not used

    def saved(self) -> Values:
        return super().saved() | {"sliding_window_pattern": [*self.slides, False].index(False) + 1}

    def mlx_lm_fault(self) -> str | None:
        return "it does not cap the logits" if self.final_logit_softcapping else None


@dataclass(frozen=True, eq=False, kw_only=True)
class GemmaLayer(Layer):
    after_mixer: Norm
    after_mlp: Norm

    def leave(self, ops: Ops, stream: mx.array, mixed: Parts, inputs: mx.array | None) -> tuple[mx.array, Branch]:
        attended = Branch(self.mixer.finish(ops, mixed).values, norm=self.after_mixer)
        stream, x = ops.add_norm(stream, attended, self.mlp_norm)
        return stream, Branch(self.mlp(ops, x).values, norm=self.after_mlp)


def build(config: Settings, binder: Binder) -> Decoder:
    norm = Norms(config.hidden_size, config.rms_norm_eps, less_one=not binder.checkpoint.is_gguf)
    ropes = {False: make_rope(config), True: config.local_rope}

    def layer(weights: Binder, slides: bool) -> Layer:
        spec = attention_spec(config, config.sliding_window * slides, config.query_pre_attn_scalar**-0.5)
        qkv, head_norm = separate_qkv(weights, config), head_norms(weights, norm, spec)
        attention = rotary_attention(weights, config, spec, ropes[slides], qkv, head_norm=head_norm)
        first, second, after_mixer, after_mlp = (norm(weights, name) for name in NORMS)
        mlp = geglu(weights, config, config.intermediate_size)
        return GemmaLayer(first, attention, second, mlp, after_mixer=after_mixer, after_mlp=after_mlp)

    return decoder(binder, config, list(map(layer, binder.layers(config.num_hidden_layers), config.slides)), norm)


def geglu(binder: Binder, config: GemmaSettings, width: int) -> Mlp:
    return replace(swiglu(binder, swiglu_parts(binder.within("mlp"), config.hidden_size, width)), activation=GEGLU)


def decoder(binder: Binder, config: GemmaSettings, layers: list[Layer], norm: Norms) -> Decoder:
    final_norm = norm(binder, assembly.FINAL_NORM)
    plain = assembly.decoder(binder, config, layers, final_norm, embedding_scale=config.hidden_size**0.5)
    capped = replace(plain, logit_cap=config.final_logit_softcapping)
    return assembly.without_tokens(capped, config.suppress_tokens) if config.suppress_tokens else capped
