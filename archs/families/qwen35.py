"""Qwen3.5: three gated delta nets to each layer of gated attention, and a multi-token head."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.attention import Attention
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.layers.mlp import Linear, Mlp
from mlx_run.archs.layers.recurrent import DeltaNet
from mlx_run.archs.layers.rope import Rope
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, head_norms, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder, Layout, Name
from mlx_run.archs.load.gguf_keys import gguf_value, hybrid_layers
from mlx_run.archs.load.mlp import dense_swiglu
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import SwigluConfig
from mlx_run.archs.load.values import MAX_HEAD_SIZE, MAX_HEADS, Values, setting
from mlx_run.archs.ops.specs import Convolution, DeltaRule
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.matrices import Matrix, Rows

QKVZ, BA = Name("in_proj_qkvz", "ssm_in"), Name("in_proj_ba", "ssm_ba")
QKV, Z = Name("in_proj_qkv", "attn_qkv"), Name("in_proj_z", "attn_gate")
B, A = Name("in_proj_b", "ssm_beta"), Name("in_proj_a", "ssm_alpha")
TAPS, RATES, STEP_BIAS = Name("conv1d", "ssm_conv1d"), Name("A_log", "ssm_a"), Name("dt_bias", "ssm_dt.bias|ssm_dt")
HEAD_NAMES = {
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "fc": "eh_proj",
    "norm": "shared_head_norm",
}


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    partial_rotary_factor: float = 0.25
    full_attention_interval: int = setting("full_attention_interval", 4)
    layer_types: tuple[str, ...] | None = setting(default=None, only=("full_attention", "linear_attention"))
    linear_num_key_heads: int = setting("ssm.group_count", most=MAX_HEADS)
    linear_num_value_heads: int = setting("ssm.time_step_rank", most=MAX_HEADS)
    linear_key_head_dim: int = setting("ssm.state_size", most=MAX_HEAD_SIZE)
    linear_value_head_dim: int = setting("ssm.state_size", most=MAX_HEAD_SIZE)
    linear_conv_kernel_dim: int = setting("ssm.conv_kernel", 4, least=2, most=16)
    attention_bias: bool = setting(default=False, only=(False,))
    attn_output_gate: bool = setting(default=True, only=(True,))
    saved_prefix = "language_model."

    @property
    def attends(self) -> list[bool]:
        return self.full_layers(self.layer_types, self.full_attention_interval)

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        return super().from_gguf(checkpoint) | hybrid_layers(checkpoint, "linear_attention")

    def saved(self) -> Values:
        values: Values = super().saved() | {"full_attention_interval": [*self.attends, True].index(True) + 1}
        rope = {name: values.pop(name) for name in ("rope_theta", "partial_rotary_factor")}
        return values | {"rope_parameters": (values.pop("rope_scaling") or {"rope_type": "default"}) | rope}


def build(config: Settings, binder: Binder, mlp: Callable[[Binder], Mlp | Experts] | None = None) -> Decoder:
    # Converters add the 1 to the norms' weights. MLX's shows that it did by turning the convolution to [C, K, 1].
    is_converted = any(
        name.endswith("conv1d.weight") and each.columns == 1 for name, each in binder.checkpoint.tensors.items()
    )
    norm = Norms(config.hidden_size, config.rms_norm_eps, less_one=not (binder.checkpoint.is_gguf or is_converted))
    rope, count = make_rope(config), config.num_hidden_layers

    def layer(weights: Binder, attends: bool) -> Layer:
        mixer = (
            _attention(weights, config, norm, rope) if attends else _delta_net(weights.within("linear_attn"), config)
        )
        return assembly.layer(weights, norm, mixer, mlp(weights) if mlp else dense_swiglu(weights, config))

    layers = list(map(layer, binder.layers(count), config.attends))
    decoder = assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))
    binder.ignore(Name("mtp", f"mtp|blk.{count}"))
    head, is_ollama = binder.draft_head(count), binder.checkpoint.is_gguf and binder.stored(Name("", "mtp.fc"))
    names = [Name(f"mtp.{name}", f"blk.{count}.nextn.{other}|mtp.{name}") for name, other in HEAD_NAMES.items()]
    last = layer(head.within("mtp.layers.0", "mtp.layers.0" if is_ollama else f"blk.{count}"), True)
    outer_norm = replace(norm, less_one=True) if is_ollama else norm
    return replace(decoder, draft_head=assembly.draft_head(head, outer_norm, names, last))


def _attention(binder: Binder, config: Settings, norm: Norms, rope: Rope) -> Attention:
    spec, hidden = attention_spec(config), config.hidden_size
    rows = np.arange(2 * spec.heads * spec.head_size).reshape(spec.heads, 2, -1)  # each head's query, then its gate
    both = assembly.projection(binder, Name("self_attn.q_proj", "attn_q"), rows.size, hidden)
    parts = [both.take(rows[:, 0].ravel()), *separate_qkv(binder, config, letters="kv"), both.take(rows[:, 1].ravel())]
    head_norm = head_norms(binder, norm, spec)
    return replace(rotary_attention(binder, config, spec, rope, parts, head_norm=head_norm), gated=True)


def _delta_net(binder: Binder, config: Settings) -> DeltaNet:
    keys, heads, size = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_key_head_dim
    config.require(size == config.linear_value_head_dim and heads % keys == 0, "the delta net's heads do not match")
    is_gguf, vector, shared = binder.checkpoint.is_gguf, binder.planner.vector, heads // keys
    # Qwen3.5's GGUF files reorder the value heads. They run as they lie, and are put back only when they are saved.
    tiled = is_gguf and not binder.stored(BA) and gguf_value(binder.checkpoint, "ssm.v_head_reordered") is not False
    order = np.arange(heads).reshape(shared, keys).T.ravel() if tiled else np.arange(heads)
    values = (order[:, None] * size + np.arange(size)).ravel()
    channels = np.r_[: 2 * keys * size, 2 * keys * size + values]

    def keep(name: Name, found: Matrix, rows: Rows, suffix: str = ".weight") -> Matrix:
        return binder.keep(name, found.take(rows) if tiled else found, suffix)

    inputs = _ungrouped(binder, config, QKVZ, {QKV: [size, size, shared * size], Z: [shared * size]})
    inputs |= _ungrouped(binder, config, BA, {B: [shared], A: [shared]})
    for name, rows in {QKV: channels, Z: values, B: order, A: order}.items():
        keep(name, inputs[name], rows)
    taps = binder.find(TAPS, (len(channels), config.linear_conv_kernel_dim))
    binder.saved_as(keep(TAPS, taps, channels), Layout(shape=(len(channels), 1, config.linear_conv_kernel_dim)))
    rates, step_bias = (binder.find(name, (heads,), "") for name in (RATES, STEP_BIAS))
    logs = rates.computed(lambda a: np.log(-a)) if is_gguf else rates
    rates = rates if is_gguf else logs.computed(lambda a: -np.exp(a))
    binder.saved_as(keep(RATES, logs, order, ""), Layout(float32=True))
    keep(STEP_BIAS, step_bias, order, "")
    output = assembly.projection(binder, Name("out_proj", "ssm_out"), config.hidden_size, heads * size)
    binder.saved_as(output.weight, Layout(column_blocks=order if tiled else None))
    norm = Norms(size, config.rms_norm_eps)(binder, Name("norm", "ssm_norm"))
    return DeltaNet(
        Linear(binder.planner.fused(list(inputs.values()))),
        Convolution(assembly.small_matrix(binder, taps), "silu"),
        assembly.linear(binder, output),
        DeltaRule(keys, heads, size, vector([rates]), vector([step_bias]), norm, tiled),
    )


def _ungrouped(binder: Binder, config: Settings, joined: Name, parts: dict[Name, list[int]]) -> dict[Name, Matrix]:
    """Projections whose pieces have so many rows for each key head. Qwen3-Next joins them, key head by key head."""
    keys, hidden = config.linear_num_key_heads, config.hidden_size
    if not binder.stored(joined):
        return {name: binder.find(name, (keys * sum(sizes), hidden)) for name, sizes in parts.items()}
    ends = np.cumsum([size for sizes in parts.values() for size in sizes])
    found = binder.find(joined, (keys * int(ends[-1]), hidden))
    pieces = iter(np.split(np.arange(keys * ends[-1]).reshape(keys, -1), ends, axis=1))
    return {name: found.take(np.concatenate([next(pieces).ravel() for _ in sizes])) for name, sizes in parts.items()}
