"""Binding attention, under the names that most families take from Llama."""

from collections.abc import Sequence

import numpy as np

from mlx_run.archs.layers.attention import Attention
from mlx_run.archs.layers.rope import Pairing, Rope, Rotary
from mlx_run.archs.load.assembly import Norms, Projection, find_projection, keep_projection, linear, projection
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.settings import RotaryConfig
from mlx_run.archs.ops.specs import AttentionSpec, Norm
from mlx_run.quant.files.matrices import Matrix

OUTPUT = Name("self_attn.o_proj", "attn_output|attn_out")


def attention_spec(config: RotaryConfig, window: int | None = None, scale: float | None = None) -> AttentionSpec:
    window = window if window and window < config.context_length else None
    size = config.head_size
    return AttentionSpec(config.num_attention_heads, config.kv_heads, size, scale or size**-0.5, window)


def head_norms(binder: Binder, norm: Norms, spec: AttentionSpec, ending: str = "norm", values: bool = False) -> Norm:
    """An RMSNorm on each query and key head and, if `values`, one without a weight on each value head."""

    def weight(letter: str) -> Matrix:
        return norm.weight(binder, Name(f"self_attn.{letter}_{ending}", f"attn_{letter}_norm"), spec.head_size)

    weights = [weight("q")] * spec.heads
    if spec.stores:
        weights += [weight("k")] * spec.kv_heads
        weights += [weights[0].computed(np.ones_like)] * spec.kv_heads * values
    return Norm(binder.planner.vector(weights, rows=len(weights)), None, norm.eps)


def separate_qkv(
    binder: Binder, config: RotaryConfig, bias: bool = False, gguf_interleaves: bool = False, letters: str = "qkv"
) -> list[Projection]:
    """llama.cpp's converter reorders some families' query and key rows so that pairs are neighbours: undo that."""
    size, parts = config.head_size, []
    for letter in letters:
        heads = config.num_attention_heads if letter == "q" else config.kv_heads
        name = Name(f"self_attn.{letter}_proj", f"attn_{letter}")
        found = find_projection(binder, name, heads * size, config.hidden_size, bias)
        if gguf_interleaves and binder.checkpoint.is_gguf and letter != "v":
            found = found.take(np.arange(heads * size).reshape(heads, -1, 2).swapaxes(1, 2).ravel())
        parts.append(keep_projection(binder, name, found))
    return parts


def rotary_attention(
    binder: Binder,
    config: RotaryConfig,
    spec: AttentionSpec,
    rope: Rope,
    qkv: Sequence[Projection],
    output_bias: bool = False,
    output_name: Name = OUTPUT,
    head_norm: Norm | None = None,
) -> Attention:
    output = projection(binder, output_name, config.hidden_size, spec.heads * spec.head_size, output_bias)
    rotary = Rotary(rope, (Pairing(spec.head_size, rope.frequencies.shape[-1]),), (spec.heads, spec.kv_heads))
    return Attention(spec, linear(binder, *qkv), linear(binder, output), rotary, head_norm)
