"""Liquid's LFM2: short gated convolutions, with attention in a few layers."""

from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.attention import Attention
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.layers.recurrent import ShortConvolution
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, head_norms, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder, Layout, Name
from mlx_run.archs.load.gguf_keys import hybrid_layers, tensor_shape
from mlx_run.archs.load.mlp import swiglu
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import RotaryConfig
from mlx_run.archs.load.values import MAX_WIDTH, Values, setting
from mlx_run.archs.ops.specs import Convolution
from mlx_run.quant.files.checkpoint import Checkpoint

OUTPUT = Name("self_attn.out_proj", "attn_output")
NORMS = (Name("operator_norm", "attn_norm"), Name("ffn_norm", "ffn_norm"))


@dataclass(frozen=True, kw_only=True)
class Settings(RotaryConfig):
    block_ff_dim: int = setting("feed_forward_length", alias="intermediate_size")
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float = 1.0
    block_multiple_of: int = setting(default=256)
    layer_types: tuple[str, ...] | None = setting(default=None, only=("full_attention", "conv"))
    full_attn_idxs: tuple[int, ...] | None = setting(default=None, least=0)
    conv_L_cache: int = setting("shortconv.l_cache", 3, least=2, most=16)
    norm_eps: float = setting("attention.layer_norm_rms_epsilon", 1e-5)
    rope_theta: float = setting("rope.freq_base", 1e6, alias="theta")
    tie_word_embeddings: bool = setting(default=True, alias="tie_embedding")
    mlx_lm_scales_rope = False

    @property
    def width(self) -> int:
        width = int(self.block_ffn_dim_multiplier * (2 * self.block_ff_dim // 3))
        return width + -width % self.block_multiple_of if self.block_auto_adjust_ff_dim else self.block_ff_dim

    @property
    def attends(self) -> list[bool]:
        if self.layer_types or self.full_attn_idxs is None:
            return self.full_layers(self.layer_types, 1)
        return [index in self.full_attn_idxs for index in range(self.num_hidden_layers)]

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        width = {"block_ff_dim": tensor_shape(checkpoint, "blk.0.ffn_up.weight")[0], "block_auto_adjust_ff_dim": False}
        return super().from_gguf(checkpoint) | hybrid_layers(checkpoint, "conv") | width

    def saved(self) -> Values:
        kinds = ["full_attention" if each else "conv" for each in self.attends]
        return super().saved() | {"block_dim": self.hidden_size, "layer_types": kinds, "conv_bias": False}

    def mlx_lm_lacks(self) -> str | None:
        return None if self.tie_word_embeddings else "a head of its own for LFM2"


def build(config: Settings, binder: Binder) -> Decoder:
    hidden, width, spec = config.hidden_size, config.width, attention_spec(config)
    config.require(0 < width <= MAX_WIDTH, f"the MLP would have a width of {width}")
    norm, rope = Norms(hidden, config.norm_eps), make_rope(config)

    def attention(weights: Binder) -> Attention:
        qkv, head_norm = separate_qkv(weights, config), head_norms(weights, norm, spec, "layernorm")
        return rotary_attention(weights, config, spec, rope, qkv, output_name=OUTPUT, head_norm=head_norm)

    def layer(weights: Binder, attends: bool) -> Layer:
        shapes = {("w1", "gate"): (width, hidden), ("w3", "up"): (width, hidden), ("w2", "down"): (hidden, width)}
        parts = [
            assembly.projection(weights, Name(f"feed_forward.{name}", f"ffn_{other}"), *shape)
            for (name, other), shape in shapes.items()
        ]
        mixer = attention(weights) if attends else _convolution(weights.within("conv", "shortconv"), config)
        return assembly.layer(weights, norm, mixer, swiglu(weights, parts), NORMS)

    layers = list(map(layer, binder.layers(config.num_hidden_layers), config.attends))
    final_norm = norm(binder, Name("model.embedding_norm", "token_embd_norm|output_norm"))  # despite its name
    return assembly.decoder(binder, config, layers, final_norm)


def _convolution(binder: Binder, config: Settings) -> ShortConvolution:
    hidden, reach = config.hidden_size, config.conv_L_cache
    taps = binder.saved_as(binder.bind(Name("conv", "conv"), (hidden, reach)), Layout(shape=(hidden, reach, 1)))
    return ShortConvolution(
        assembly.linear(binder, assembly.projection(binder, Name("in_proj", "in_proj"), 3 * hidden, hidden)),
        Convolution(assembly.small_matrix(binder, taps), "gated"),
        assembly.linear(binder, assembly.projection(binder, Name("out_proj", "out_proj"), hidden, hidden)),
    )
