"""Binding the shared blocks, under the names that most families take from Llama."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.attention import Attention
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.layer import Layer, Mixer
from mlx_run.archs.layers.mlp import Linear, Mlp
from mlx_run.archs.layers.rope import Pairing, Rope, Rotary
from mlx_run.archs.load.binder import Binder, Layout, Name
from mlx_run.archs.load.settings import Config, RotaryConfig, SwigluConfig
from mlx_run.archs.ops.plain import SWIGLU
from mlx_run.archs.ops.specs import AttentionSpec, Norm, Routing
from mlx_run.quant.files.matrices import Matrix, Rows, stack

EMBEDDING = Name("model.embed_tokens", "token_embd")
FINAL_NORM = Name("model.norm", "output_norm")
HEAD = Name("lm_head", "output")
OUTPUT = Name("self_attn.o_proj", "attn_output|attn_out")
LAYER_NORMS = (Name("input_layernorm", "attn_norm"), Name("post_attention_layernorm", "ffn_norm"))

BindNorm = Callable[[Binder, Name], Norm]


class Projection(NamedTuple):
    weight: Matrix
    bias: Matrix | None = None

    def take(self, outputs: Rows) -> "Projection":
        return Projection(self.weight.take(outputs), self.bias and self.bias.take(outputs))


def find_projection(binder: Binder, name: Name, outputs: int, inputs: int, bias: bool = False) -> Projection:
    return Projection(binder.find(name, (outputs, inputs)), binder.find(name, (outputs,), ".bias") if bias else None)


def keep_projection(binder: Binder, name: Name, found: Projection) -> Projection:
    return Projection(binder.keep(name, found.weight), found.bias and binder.keep(name, found.bias, ".bias"))


def projection(binder: Binder, name: Name, outputs: int, inputs: int, bias: bool = False) -> Projection:
    return keep_projection(binder, name, find_projection(binder, name, outputs, inputs, bias))


def linear(binder: Binder, *parts: Projection) -> Linear:
    """One product for projections of the same input, as far as their forms agree."""
    biases = [part.bias for part in parts if part.bias]
    bias = binder.planner.vector(biases, binder.ops.activation_dtype) if biases else None
    return Linear(binder.planner.fused([part.weight for part in parts]), bias)


def norms(size: int, eps: float, centred: bool = False) -> BindNorm:
    """Binds RMSNorms or, if `centred`, LayerNorms with a bias."""

    def bind(binder: Binder, name: Name) -> Norm:
        weight = binder.planner.vector([binder.bind(name, (size,))])
        return Norm(weight, binder.planner.vector([binder.bind(name, (size,), ".bias")]) if centred else None, eps)

    return bind


def attention_spec(config: RotaryConfig, window: int | None = None, scale: float | None = None) -> AttentionSpec:
    window = window if window and window < config.max_position_embeddings else None
    size = config.head_size
    return AttentionSpec(config.num_attention_heads, config.kv_heads, size, scale or size**-0.5, window)


def separate_qkv(
    binder: Binder, config: RotaryConfig, bias: bool = False, gguf_interleaves: bool = False
) -> list[Projection]:
    """llama.cpp's converter reorders some families' query and key rows so that pairs are neighbours: undo that."""
    size, parts = config.head_size, []
    for letter, heads in zip("qkv", (config.num_attention_heads, config.kv_heads, config.kv_heads), strict=True):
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
) -> Attention:
    output = projection(binder, output_name, config.hidden_size, spec.heads * spec.head_size, output_bias)
    rotary = Rotary(rope, (Pairing(spec.head_size, rope.frequencies.shape[-1]),))
    return Attention(spec, linear(binder, *qkv), linear(binder, output), rotary)


def swiglu_parts(
    binder: Binder, hidden: int, width: int, bias: bool = False, gguf_ending: str = ""
) -> list[Projection]:
    """Gate, up and down."""
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return [
        projection(binder, Name(f"{part}_proj", f"ffn_{part}{gguf_ending}"), *shape, bias)
        for part, shape in shapes.items()
    ]


def swiglu(binder: Binder, parts: Sequence[Projection]) -> Mlp:
    return Mlp(linear(binder, *parts[:-1]), SWIGLU, linear(binder, parts[-1]))


def dense_swiglu(binder: Binder, config: SwigluConfig, bias: bool = False) -> Mlp:
    return swiglu(binder, swiglu_parts(binder.within("mlp"), config.hidden_size, config.intermediate_size, bias))


def expert_parts(
    binder: Binder, count: int, hidden: int, width: int, single: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> list[Matrix]:
    """Stacks of gate, up and down, whether stored stacked, one expert at a time, or with gate and up joined."""
    joined_name, joined = Name("input_linear|experts.gate_up_proj", "ffn_gate_up_exps"), None
    if binder.stored(joined_name):
        joined = binder.find(joined_name, (count, 2 * width, hidden))
    stacks = []
    for index, part in enumerate(("gate", "up", "down")):
        aliases, shape = (
            ("|output_linear|experts.down_proj", (hidden, width)) if part == "down" else ("", (width, hidden))
        )
        name = Name(f"switch_mlp.{part}_proj{aliases}", f"ffn_{part}_exps")
        if joined and part != "down":
            found = joined.take(range(index * width, (index + 1) * width))
        elif not binder.checkpoint.is_gguf and not joined and not binder.stored(name):
            found = stack([binder.find(Name(f"experts.{expert}.{single[index]}"), shape) for expert in range(count)])
        else:
            found = binder.find(name, (count, *shape))
        stacks.append(binder.keep(name, found))
    return stacks


def experts(
    binder: Binder, router: str, routing: Routing, stacks: Sequence[Matrix], shared: Sequence[Projection] = ()
) -> Experts:
    planner, (count, _, hidden) = binder.planner, stacks[0].shape
    Config.require(routing.count <= count, "a token uses more experts than there are")
    router_matrix = binder.saved_as(
        binder.bind(Name(router, "ffn_gate_inp"), (count, hidden)), Layout(unquantised=True)
    )
    pairs = list(zip(stacks, (part.weight for part in shared), strict=False))
    if pairs and all(many.shape[1:] == one.shape and planner.form(many) == planner.form(one) for many, one in pairs):
        # As one more expert that every token picks, the shared one needs no launches of its own.
        stacks, routing, shared = [stack(pair) for pair in pairs], replace(routing, shared=count), ()
    gate_up, down = planner.fused(stacks[:2]), planner.fused(stacks[2:])
    return Experts(planner.exact(router_matrix), routing, gate_up, down, swiglu(binder, shared) if shared else None)


def layer(
    binder: Binder, norm: BindNorm, mixer: Mixer, mlp: Mlp | Experts, names: Sequence[Name] = LAYER_NORMS
) -> Layer:
    return Layer(norm(binder, names[0]), mixer, norm(binder, names[1]), mlp)


def decoder(
    binder: Binder,
    config: Config,
    layers: Sequence[Layer],
    norm: Norm,
    *,
    embedding_name: Name = EMBEDDING,
    head_bias: bool = False,
    embedding_scale: float = 1.0,
    logit_divisor: float = 1.0,
) -> Decoder:
    shape, planner = (config.vocab_size, config.hidden_size), binder.planner
    Config.require(logit_divisor > 0, "the divisor of the logits is not positive")
    embedding = head = planner.packed(binder.bind(embedding_name, shape))
    if config.tie_word_embeddings:
        binder.ignore(HEAD)
    else:
        head = planner.packed(binder.bind(HEAD, shape))
    bias: mx.array | None = None
    if head_bias:
        bias = planner.vector([binder.bind(HEAD, shape[:1], ".bias")], binder.ops.activation_dtype)
    embedding = replace(embedding, factor=embedding.factor * embedding_scale)
    head = replace(head, factor=head.factor / logit_divisor)
    sizes = (config.vocab_size, config.max_position_embeddings)
    return Decoder(binder.ops, *sizes, embedding, layers, norm, Linear((head,), bias))
