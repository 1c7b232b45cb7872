"""Gemma 4: Gemma 3 with wider global heads and, by size, shared keys, inputs for each layer, or experts."""

from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.families import gemma3
from mlx_run.archs.layers.attention import Attention
from mlx_run.archs.layers.experts import ExpertsBeside
from mlx_run.archs.layers.layer import Layer, Parts
from mlx_run.archs.layers.layer_inputs import OwnInput
from mlx_run.archs.layers.rope import Rope
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, head_norms, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.gguf_keys import gguf_list, gguf_number
from mlx_run.archs.load.layer_inputs import layer_inputs, own_input
from mlx_run.archs.load.mlp import experts_beside
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.values import MAX_CONTEXT, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, Values, setting
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Branch
from mlx_run.errors import UnsupportedError
from mlx_run.quant.files.checkpoint import Checkpoint

NEVER_TURNS = 1e10
"""GGUF divides the frequencies of the pairs that stand still by more than this."""


@dataclass(frozen=True, kw_only=True)
class Settings(gemma3.GemmaSettings):
    intermediate_size: int | tuple[int, ...] = setting("feed_forward_length")
    use_double_wide_mlp: bool = False
    sliding_window: int = setting("attention.sliding_window", 512, most=MAX_CONTEXT)
    head_dim: int = setting("attention.key_length_swa", 256, most=MAX_HEAD_SIZE)
    global_head_dim: int = setting("attention.key_length", 512, most=MAX_HEAD_SIZE)
    num_global_key_value_heads: int | None = setting(default=None, most=MAX_HEADS)
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int = setting("attention.shared_kv_layers", 0, least=0, most=MAX_LAYERS)
    hidden_size_per_layer_input: int = setting("embedding_length_per_layer_input", 0, least=0)
    enable_moe_block: bool = False
    num_experts: int = setting("expert_count", 0, least=0, most=MAX_EXPERTS)
    top_k_experts: int = setting("expert_used_count", 0, least=0)
    moe_intermediate_size: int = setting("expert_feed_forward_length", 0, least=0, alias="expert_intermediate_size")

    @property
    def first_shared(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def widths(self) -> list[int]:
        widths = enumerate(self.per_layer(self.intermediate_size))
        return [width * (1 + (self.use_double_wide_mlp and index >= self.first_shared)) for index, width in widths]

    @property
    def for_global_layers(self) -> "Settings":
        heads = (self.attention_k_eq_v and self.num_global_key_value_heads) or self.kv_heads
        scaling = self.rope_scaling or {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        return replace(self, head_dim=self.global_head_dim, num_key_value_heads=heads, rope_scaling=scaling)

    @classmethod
    def from_json(cls, values: Values) -> Values:
        """Later versions of transformers save the global layers' sizes for each of them."""
        if values.get("use_bidirectional_attention") == "all":
            raise UnsupportedError("This model's text attends in both directions, which mlx-run lacks.")
        if isinstance(own := values.get("per_layer_config"), dict):
            first: Values = next(iter(own.values()), {})
            are_alike = isinstance(first, dict) and all(each == first for each in own.values())
            cls.require(are_alike, "the global layers differ")
            size = first.get("head_dim", values.get("head_dim"))
            values = values | {"global_head_dim": size, "num_global_key_value_heads": first.get("num_key_value_heads")}
        return super().from_json(values)

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        values = super().from_gguf(checkpoint)
        kinds = values.get("layer_types") or []
        if heads := dict(zip(kinds, gguf_list(checkpoint, "attention.head_count_kv"), strict=False)):
            values["num_key_value_heads"] = heads.get("sliding_attention")
            values["num_global_key_value_heads"] = heads.get("full_attention")
        if divisors := (values["rope_scaling"] or {}).get("short_factor"):
            share = sum(divisor < NEVER_TURNS for divisor in divisors) / len(divisors)
            values["rope_scaling"] = {"rope_type": "proportional", "partial_rotary_factor": share}
        first_global = [*kinds, "full_attention"].index("full_attention")
        return values | {
            "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in checkpoint.tensors,
            "enable_moe_block": gguf_number(checkpoint, "expert_count") > 0,
        }

    def saved(self) -> Values:
        values = super().saved()
        full = (self.for_global_layers.rope_scaling or {}) | {"rope_theta": values.pop("rope_theta")}
        local = {"rope_type": "default", "rope_theta": values.pop("rope_local_base_freq")}
        del values["rope_scaling"]
        doubled = replace(self, intermediate_size=self.widths[0], use_double_wide_mlp=True).widths == self.widths
        if doubled or len(set(self.widths)) == 1:
            values |= {"intermediate_size": self.widths[0], "use_double_wide_mlp": doubled}
        return values | {
            "rope_parameters": {"sliding_attention": local, "full_attention": full},
            "layer_types": ["sliding_attention" if each else "full_attention" for each in self.slides],
            "vocab_size_per_layer_input": self.vocab_size,
            "final_logit_softcapping": self.final_logit_softcapping,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class Gemma4Layer(gemma3.GemmaLayer):
    mixture: ExpertsBeside | None
    own_input: OwnInput | None
    gain: mx.array

    @property
    def idle_bytes(self) -> int:
        return self.mixture.experts.idle_bytes if self.mixture else 0

    def leave(self, ops: Ops, stream: mx.array, mixed: Parts, inputs: mx.array | None) -> tuple[mx.array, Branch]:
        stream, branch = super().leave(ops, stream, mixed, inputs)
        if self.mixture:
            branch = self.mixture(ops, stream, branch.values, self.after_mlp)
        if self.own_input and inputs is not None:
            stream = ops.add(stream, branch)
            branch = self.own_input(ops, stream, inputs)
        return stream, branch._replace(gain=self.gain)


def build(config: Settings, binder: Binder) -> Decoder:
    norm, wide = Norms(config.hidden_size, config.rms_norm_eps), config.for_global_layers
    kinds = {True: (config, config.local_rope), False: (wide, make_rope(wide))}
    own_width = config.hidden_size_per_layer_input
    expert_sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    sources: dict[bool, Attention] = {}

    def layer(index: int, weights: Binder, slides: bool, width: int) -> Layer:
        is_shared = index >= config.first_shared
        config.require(slides in sources or not is_shared, "a layer would share keys that no earlier one has")
        attention = _attention(weights, *kinds[slides], norm, slides, sources[slides] if is_shared else None)
        sources[slides] = attention.owner
        first, second, after_mixer, after_mlp = (norm(weights, name) for name in gemma3.NORMS)
        gain = weights.bind(Name("layer_scalar", "layer_output_scale.weight|layer_output_scale"), (1,), "")
        return Gemma4Layer(
            *(first, attention, second, gemma3.geglu(weights, config, width)),
            after_mixer=after_mixer,
            after_mlp=after_mlp,
            mixture=experts_beside(weights, norm, *expert_sizes, gemma3.GEGLU) if config.enable_moe_block else None,
            own_input=own_input(weights, norm, own_width) if own_width else None,
            gain=weights.planner.vector([gain]),
        )

    count = config.num_hidden_layers
    layers = list(map(layer, range(count), binder.layers(count), config.slides, config.widths))
    inputs = layer_inputs(binder, config, norm, own_width) if own_width else None
    return replace(gemma3.decoder(binder, config, layers, norm), layer_inputs=inputs)


def _attention(
    binder: Binder, config: Settings, rope: Rope, norm: Norms, slides: bool, source: Attention | None
) -> Attention:
    spec = replace(attention_spec(config, config.sliding_window * slides, 1.0), stores=source is None)
    if source:
        binder.ignore(Name("self_attn.k_proj|self_attn.k_norm|self_attn.v_proj", "attn_k|attn_k_norm|attn_v"))
    letters = "q" if source else "qkk" if config.attention_k_eq_v and not slides else "qkv"
    qkv, head_norm = separate_qkv(binder, config, letters=letters), head_norms(binder, norm, spec, values=True)
    return replace(rotary_attention(binder, config, spec, rope, qkv, head_norm=head_norm), source=source)
