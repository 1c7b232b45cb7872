"""GLM-4.7-Flash, and other `deepseek2` files that need nothing more: latent attention and a shared expert."""

from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.families import glm4moe
from mlx_run.archs.layers.latent import LatentAttention
from mlx_run.archs.layers.rope import Pairing, Rotary
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import OUTPUT
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.gguf_keys import gguf_number, tensor_shape
from mlx_run.archs.load.rope_scaling import make_rope, yarn_magnitude
from mlx_run.archs.load.values import MAX_HEAD_SIZE, Values, setting
from mlx_run.archs.ops.specs import AttentionSpec, Norm
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.matrices import Matrix, stack

LATENT_NORM_EPS = 1e-6  # the maker's code leaves these two norms at the default, whatever `rms_norm_eps` says
KEY_UP, VALUE_UP = Name("embed_q", "attn_k_b"), Name("unembed_out", "attn_v_b")
JOINED_UP = Name("kv_b_proj", "attn_kv_b")


@dataclass(frozen=True, kw_only=True)
class Settings(glm4moe.MixtureSettings):
    q_lora_rank: int | None = setting("attention.q_lora_rank", None, least=0)
    kv_lora_rank: int = setting("attention.kv_lora_rank", most=MAX_HEAD_SIZE)
    qk_nope_head_dim: int = setting(most=MAX_HEAD_SIZE)
    qk_rope_head_dim: int = setting("rope.dimension_count", most=MAX_HEAD_SIZE)
    v_head_dim: int = setting(most=MAX_HEAD_SIZE)
    rope_interleave: bool = setting(default=True, only=(True,))
    attention_bias: bool = setting(default=False, only=(False,))
    attention_temperature_scale: float = setting("attention.temperature_scale", 0.0, only=(0.0,))

    @property
    def head_size(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """llama.cpp and Ollama give the head-size keys opposite meanings, so the sizes come from the tensors."""
        heads, values = gguf_number(checkpoint, "attention.head_count") or 1, super().from_gguf(checkpoint)
        queries = tensor_shape(checkpoint, "blk.0.attn_q_b.weight", "blk.0.attn_q.weight")[0]
        scaling = values["rope_scaling"] or {}
        if tenth := gguf_number(checkpoint, "rope.scaling.yarn_log_multiplier", float):
            scaling |= {"mscale": 10 * tenth, "mscale_all_dim": 10 * tenth}
        return values | {
            "num_key_value_heads": heads,
            "head_dim": None,
            "partial_rotary_factor": 1.0,
            "qk_nope_head_dim": queries // heads - gguf_number(checkpoint, "rope.dimension_count"),
            "v_head_dim": tensor_shape(checkpoint, "blk.0.attn_output.weight", "blk.0.attn_out.weight")[1] // heads,
        }

    def saved(self) -> Values:
        values = super().saved() | {"q_lora_rank": self.q_lora_rank or None}  # left out, it is the published model's
        del values["head_dim"]  # transformers takes it for the rotated part
        return values


def build(config: Settings, binder: Binder) -> Decoder:
    starts, turned = (config.qk_nope_head_dim, config.kv_lora_rank), config.qk_rope_head_dim
    rotary = Rotary(make_rope(config), tuple(Pairing(at + turned, turned // 2, at, interleaved=True) for at in starts))
    scale, scaling = config.head_size**-0.5, config.rope_scaling or {}
    if config.rope_type == "yarn" and scaling.get("mscale") and (weight := scaling.get("mscale_all_dim")):
        scale *= yarn_magnitude(scaling, float(weight)) ** 2  # of the whole score, and not only its rotated part
    return glm4moe.with_attention(config, binder, lambda weights: _attention(weights, config, rotary, scale))


def _attention(layer: Binder, config: Settings, rotary: Rotary, scale: float) -> LatentAttention:
    binder, planner = layer.within("self_attn"), layer.planner
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    entry_size, query_size = latent + config.qk_rope_head_dim, heads * config.head_size
    query_up = None
    if rank := config.q_lora_rank:
        query = assembly.projection(binder, Name("q_a_proj", "attn_q_a"), rank, hidden)
        query_norm = Norms(rank, LATENT_NORM_EPS)(binder, Name("q_a_layernorm", "attn_q_a_norm"))
        query_up = (query_norm, planner.fused([binder.bind(Name("q_b_proj", "attn_q_b"), (query_size, rank))]))
    else:
        query = assembly.projection(binder, Name("q_proj", "attn_q"), query_size, hidden)
    entry = assembly.projection(binder, Name("kv_a_proj_with_mqa", "attn_kv_a_mqa"), entry_size, hidden)
    latent_norm = planner.vector([binder.bind(Name("kv_a_layernorm", "attn_kv_a_norm"), (latent,))], rows=1)
    key_up, value_up = _up_projections(binder, config)
    return LatentAttention(
        AttentionSpec(heads, 1, entry_size, scale, latent=latent),
        down=assembly.linear(binder, query, entry).weights,
        query_up=query_up,
        latent_norm=Norm(latent_norm, None, LATENT_NORM_EPS),
        key_up=planner.packed(key_up),
        value_up=planner.packed(value_up),
        output=assembly.linear(layer, assembly.projection(layer, OUTPUT, hidden, heads * config.v_head_dim)),
        rotary=rotary,
    )


def _up_projections(binder: Binder, config: Settings) -> tuple[Matrix, Matrix]:
    heads, latent = config.num_attention_heads, config.kv_lora_rank
    key_size, value_size = config.qk_nope_head_dim, config.v_head_dim
    if binder.stored(KEY_UP) or not binder.stored(JOINED_UP):
        binder.ignore(JOINED_UP)  # some files have both forms
        return binder.bind(KEY_UP, (heads, latent, key_size)), binder.bind(VALUE_UP, (heads, value_size, latent))
    size = key_size + value_size
    joined, starts = binder.find(JOINED_UP, (heads * size, latent)), range(0, heads * size, size)
    keys = stack([joined.take(range(start, start + key_size)).transposed() for start in starts])
    values = stack([joined.take(range(start + key_size, start + size)) for start in starts])
    return binder.keep(KEY_UP, keys), binder.keep(VALUE_UP, values)
