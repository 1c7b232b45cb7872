"""Binding projections, norms, layers and the decoder, under the names that most families take from Llama."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.layer import DraftHead, Layer, Mixer
from mlx_run.archs.layers.mlp import Linear, Mlp
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.settings import Config
from mlx_run.archs.ops.specs import Norm
from mlx_run.quant.files.matrices import Matrix, Numbers, Rows

EMBEDDING = Name("model.embed_tokens", "token_embd")
FINAL_NORM = Name("model.norm", "output_norm")
HEAD = Name("lm_head", "output")
LAYER_NORMS = (Name("input_layernorm", "attn_norm"), Name("post_attention_layernorm", "ffn_norm|post_attention_norm"))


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


@dataclass(frozen=True)
class Norms:
    """Binds RMSNorms or, if `centred`, LayerNorms with a bias."""

    size: int
    eps: float
    centred: bool = False
    less_one: bool | None = None
    """For a family that multiplies by 1 + w: whether these files hold w, as a converted folder will."""

    def __call__(self, binder: Binder, name: Name) -> Norm:
        weight = binder.planner.vector([self.weight(binder, name, self.size)])
        bias = binder.planner.vector([binder.bind(name, (self.size,), ".bias")]) if self.centred else None
        return Norm(weight, bias, self.eps)

    def weight(self, binder: Binder, name: Name, size: int) -> Matrix:
        found = binder.find(name, (size,))
        binder.keep(name, found.computed(lambda weight: weight - 1) if self.less_one is False else found)
        return found.computed(lambda weight: weight + 1) if self.less_one else found


def small_matrix(binder: Binder, *parts: Matrix, dtype: mx.Dtype = mx.float32) -> mx.array:
    """One that no product takes, and so is never packed. Its columns are those of the parts in turn."""
    rows, columns = parts[0].shape[0], sum(part.shape[1] for part in parts)

    def joined(first: Numbers) -> Numbers:
        return np.hstack([first, *(part.floats() for part in parts[1:])])

    return binder.planner.vector([parts[0].computed(joined, (rows * columns,))], dtype, rows)


def layer(binder: Binder, norm: Norms, mixer: Mixer, mlp: Mlp | Experts, names: Sequence[Name] = LAYER_NORMS) -> Layer:
    return Layer(norm(binder, names[0]), mixer, norm(binder, names[1]), mlp)


def draft_head(binder: Binder, norm: Norms, names: Sequence[Name], layer: Layer) -> DraftHead:
    """`names` are those of the embedding's norm, the state's, the projection of both, and the last norm."""
    both = linear(binder, projection(binder, names[2], norm.size, 2 * norm.size))
    return DraftHead(norm(binder, names[0]), norm(binder, names[1]), both, layer, norm(binder, names[3]))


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
    sizes = (config.vocab_size, config.context_length)
    return Decoder(binder.ops, *sizes, embedding, layers, norm, Linear((head,), bias))


def without_tokens(decoder: Decoder, tokens: Sequence[int]) -> Decoder:
    """Of a decoder whose head has no bias."""
    bias = np.where(np.isin(np.arange(decoder.vocab_size), tokens), -np.inf, 0)
    return replace(decoder, head=replace(decoder.head, bias=mx.array(bias, decoder.ops.activation_dtype)))
