"""gpt-oss: attention sinks, a window in every other layer, and biased experts with a clipped gate."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from operator import itemgetter

import numpy as np

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms, Projection
from mlx_run.archs.load.attention import attention_spec, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder, Layout, Name
from mlx_run.archs.load.gguf_keys import tensor_shape
from mlx_run.archs.load.mlp import experts
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import SwigluConfig
from mlx_run.archs.load.transposed import each_transposed
from mlx_run.archs.load.values import MAX_CONTEXT, MAX_EXPERTS, Values, setting
from mlx_run.archs.ops.specs import Activation, AttentionSpec, Routing
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.matrices import Matrix

QKV, GATE_UP = Name("self_attn.qkv_proj", "attn_qkv"), Name("experts.gate_up_proj", "ffn_gate_up_exps")


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    num_local_experts: int = setting("expert_count", most=MAX_EXPERTS)
    num_experts_per_tok: int = setting("expert_used_count", alias="experts_per_token")
    sliding_window: int = setting("attention.sliding_window", 128, most=MAX_CONTEXT)
    layer_types: tuple[str, ...] | None = setting(default=None, only=("full_attention", "sliding_attention"))
    rms_norm_eps: float = setting("attention.layer_norm_rms_epsilon", 1e-5)
    swiglu_limit: float = 7.0
    attention_bias: bool = setting(default=True, only=(True,))
    saved_untied = True

    @property
    def slides(self) -> list[bool]:
        return [not full for full in self.full_layers(self.layer_types, 2)]

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """No file says that YaRN's bounds are not rounded, and Ollama's do not say that it is YaRN."""
        values = super().from_gguf(checkpoint)
        return values | {
            "rope_scaling": values["rope_scaling"] and values["rope_scaling"] | {"type": "yarn", "truncate": False},
            "intermediate_size": tensor_shape(checkpoint, "blk.0.ffn_down_exps.weight")[-1],
            "attention_bias": True,
        }

    def saved(self) -> Values:
        return super().saved() | {
            "layer_types": ["sliding_attention" if each else "full_attention" for each in self.slides]
        }

    def mlx_lm_fault(self) -> str | None:
        return None if (self.rope_scaling or {}).get("truncate", True) else "it rounds YaRN's bounds"


def build(config: Settings, binder: Binder) -> Decoder:
    norm, rope = Norms(config.hidden_size, config.rms_norm_eps), make_rope(config)

    def layer(weights: Binder, slides: bool) -> Layer:
        spec = attention_spec(config, config.sliding_window * slides)
        attention = rotary_attention(weights, config, spec, rope, _qkv(weights, config, spec), output_bias=True)
        sinks = weights.bind(Name("self_attn.sinks", "attn_sinks.weight|attn_sinks"), (spec.heads,), "")
        attention = replace(attention, sinks=weights.planner.vector([sinks], binder.ops.activation_dtype))
        return assembly.layer(weights, norm, attention, _experts(weights.within("mlp"), config))

    layers = list(map(layer, binder.layers(config.num_hidden_layers), config.slides))
    return assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))


def _qkv(binder: Binder, config: Settings, spec: AttentionSpec) -> list[Projection]:
    """Ollama's first files have them joined."""
    if not binder.stored(QKV):
        return separate_qkv(binder, config, bias=True)
    ends = list(accumulate(heads * spec.head_size for heads in (0, spec.heads, spec.kv_heads, spec.kv_heads)))
    joined = assembly.find_projection(binder, QKV, ends[-1], config.hidden_size, bias=True)
    parts = zip("qkv", pairwise(ends), strict=True)
    return [
        assembly.keep_projection(binder, Name(f"self_attn.{x}_proj"), joined.take(range(*rows))) for x, rows in parts
    ]


def _experts(binder: Binder, config: Settings) -> Experts:
    count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
    names = [Name(f"experts.{part}_proj", f"ffn_{part}_exps") for part in ("gate", "up", "down")]
    if binder.stored(GATE_UP):  # rows of gate and up in turn
        both, bias = _stack(binder, GATE_UP, count, 2 * width, hidden)
        parts = [
            (both.take(np.arange(first, 2 * width, 2)), bias.computed(itemgetter(np.s_[:, first::2]), (count, width)))
            for first in (0, 1)
        ]
    else:
        parts = [_stack(binder, name, count, width, hidden) for name in names[:2]]
    parts.append(_stack(binder, names[2], count, hidden, width))
    for name, (weight, bias) in zip(names, parts, strict=True):
        binder.keep(name, weight)
        binder.saved_as(binder.keep(name, bias, ".bias"), Layout(shape=bias.shape))
    stacks, biases = zip(*parts, strict=True)
    gate_up, down = (
        assembly.small_matrix(binder, *each, dtype=binder.ops.activation_dtype) for each in (biases[:2], biases[2:])
    )
    logit_bias = binder.planner.vector([binder.bind(Name("router", "ffn_gate_inp"), (count,), ".bias")])
    plain = experts(binder, "router", Routing("softmax", config.num_experts_per_tok, logit_bias=logit_bias), stacks)
    activation = Activation("gegelu_halves", config.swiglu_limit)
    return replace(plain, activation=activation, biases=(gate_up, down))


def _stack(binder: Binder, name: Name, count: int, outputs: int, inputs: int) -> tuple[Matrix, Matrix]:
    """Weights and biases. transformers names the bias in its own way, and transposes unquantised weights."""
    stored, tensors = binder.stored(name), binder.checkpoint.tensors
    is_transformers = binder.stored(name, "_bias")
    bias = binder.find(name, (count, outputs), "_bias" if is_transformers else ".bias")
    if is_transformers and stored and tensors[stored].type.block == 1:
        return each_transposed(binder.find(name, (count, inputs, outputs))), bias
    return binder.find(name, (count, outputs, inputs)), bias
