"""Phi-3-small: block-sparse attention between dense layers, gegelu, muP, and a vocabulary padded with dummies."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.layers.rope import Rope
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, rotary_attention
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import RotaryConfig
from mlx_run.archs.load.values import Values, renamed, setting
from mlx_run.archs.ops.specs import Activation, AttentionSpec, BlockSparsity

FIRST_SPECIAL_TOKEN = 100256
TRAINED_SPECIAL_TOKENS = (100257, 100261, 100262, 100263, 100266)


@dataclass(frozen=True, kw_only=True)
class Settings(RotaryConfig):
    ff_intermediate_size: int = setting()
    hidden_act: str = setting(default="gegelu", only=("gegelu",))
    gegelu_limit: float = 20.0
    layer_norm_epsilon: float = 1e-5
    rope_theta: float = setting(default=1e6, alias="rope_embedding_base")
    rope_position_scale: float = 1.0
    mup_use_scaling: bool = True
    mup_attn_multiplier: float = 1.0
    mup_embedding_multiplier: float = 10.0
    mup_width_multiplier: float = 8.0
    dense_attention_every_n_layers: int = setting(default=2, least=0)
    blocksparse_block_size: int = setting(default=64)
    blocksparse_num_local_blocks: int = setting(default=16)
    blocksparse_vert_stride: int = setting(default=8)
    blocksparse_homo_head_pattern: bool = False
    tie_word_embeddings: bool = True

    @classmethod
    def from_json(cls, values: Values) -> Values:
        """A null turns these off, whereas leaving them out gives the maker's default."""
        optional = (
            "gegelu_limit",
            "dense_attention_every_n_layers",
            "mup_embedding_multiplier",
            "mup_width_multiplier",
        )
        return super().from_json(values) | {name: 0 for name in optional if values.get(name, 0) is None}

    def saved(self) -> Values:
        return renamed(super().saved(), rope_theta="rope_embedding_base")

    def mlx_lm_lacks(self) -> str | None:
        return None if self.blocksparse_block_size in (32, 64) else "this size of sparse block"

    def mlx_lm_fault(self) -> str:
        return "its sparse attention lets a prompt's tokens see later ones"


def build(config: Settings, binder: Binder) -> Decoder:
    hidden, width, size = config.hidden_size, config.ff_intermediate_size, config.head_size
    norm = Norms(hidden, config.layer_norm_epsilon, centred=True)
    gegelu = Activation("gegelu", config.gegelu_limit or math.inf)
    # Stored for each key head as its queries, its key, its value.
    rows = np.arange((config.num_attention_heads + 2 * config.kv_heads) * size).reshape(config.kv_heads, -1, size)
    order = np.concatenate([rows[:, :-2].ravel(), rows[:, -2].ravel(), rows[:, -1].ravel()])
    rope = _rope(config)

    def layer(index: int, weights: Binder) -> Layer:
        # Every projection has a bias, although config.json says attention_bias = false.
        qkv = assembly.projection(weights, Name("self_attn.query_key_value"), len(order), hidden, bias=True).take(order)
        attention = rotary_attention(weights, config, _spec(config, index), rope, [qkv], True, Name("self_attn.dense"))
        up = assembly.projection(weights, Name("mlp.up_proj"), 2 * width, hidden, bias=True)
        down = assembly.projection(weights, Name("mlp.down_proj"), hidden, width, bias=True)
        mlp = Mlp(assembly.linear(weights, up), gegelu, assembly.linear(weights, down))
        return assembly.layer(weights, norm, attention, mlp)

    decoder = assembly.decoder(
        binder,
        config,
        [layer(index, weights) for index, weights in enumerate(binder.layers(config.num_hidden_layers))],
        norm(binder, Name("model.final_layernorm")),
        embedding_scale=config.mup_embedding_multiplier if config.mup_embedding_multiplier > 0 else 1.0,
        logit_divisor=config.mup_width_multiplier or 1.0,
    )
    dummies = [token for token in range(FIRST_SPECIAL_TOKEN, config.vocab_size) if token not in TRAINED_SPECIAL_TOKENS]
    return assembly.without_tokens(decoder, dummies)


def _spec(config: Settings, index: int) -> AttentionSpec:
    scale = config.mup_attn_multiplier / config.head_size if config.mup_use_scaling else None
    spec = attention_spec(config, scale=scale)
    if (period := config.dense_attention_every_n_layers) and (index + 1) % period == 0:
        return spec
    stride = config.blocksparse_vert_stride
    head_step = 0 if config.blocksparse_homo_head_pattern else max(1, stride // config.num_attention_heads)
    sparsity = BlockSparsity(config.blocksparse_block_size, config.blocksparse_num_local_blocks, stride, head_step)
    return replace(spec, sparsity=sparsity)


def _rope(config: Settings) -> Rope:
    if not config.rope_scaling:
        return make_rope(config, config.rope_position_scale)
    # The 128k model. Unlike Phi-3's, its short factors have no magnitude unless one is given.
    return make_rope(replace(config, rope_scaling={"type": "longrope", "short_mscale": 1.0} | config.rope_scaling))
