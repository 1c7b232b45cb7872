"""What blocks tell the operations in `ops`: plain data, the same on every device."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import mlx.core as mx


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, or LayerNorm if it has a bias. The arrays are float32."""

    weight: mx.array
    bias: mx.array | None
    eps: float


class Branch(NamedTuple):
    """`(values + bias) * scale`, left unsummed so that adding it to the residual stream is one launch."""

    values: mx.array
    bias: mx.array | None = None
    scale: float = 1.0


class Activation(NamedTuple):
    """ "swiglu" takes [gate, up] halves, "gegelu" takes interleaved pairs clipped to `limit`."""

    kind: Literal["swiglu", "gegelu", "gelu", "gelu_tanh"]
    limit: float = float("inf")


class Rotation(NamedTuple):
    """Any rotary embedding, as `x * cos + x[partners] * sin` over a head.

    `cos` and `sin` are float32 [tokens, head size]; they hold signs and magnitude, and 1 and 0 where nothing turns.
    `partners` is uint32 [head size], the same array at every step.
    """

    cos: mx.array
    sin: mx.array
    partners: mx.array


@dataclass(frozen=True, eq=False)
class Routing:
    """How router logits choose `count` experts. Ties go to the lower index.

    softmax: the best logits; their softmax over all experts, or over the chosen if `normalise`.
    sigmoid: the best of sigmoid + `bias`; the unbiased sigmoids, which sum to 1 if `normalise`.
    sparsemixer: the best logits in turn; each one's softmax share among the unchosen within `2 * jitter` of it.
    The weights are then multiplied by `scale`. With `shared`, that expert follows the chosen ones, with weight 1.
    """

    rule: Literal["softmax", "sigmoid", "sparsemixer"]
    count: int
    normalise: bool = True
    scale: float = 1.0
    bias: mx.array | None = None
    jitter: float = 0.0
    shared: int | None = None


@dataclass(frozen=True)
class BlockSparsity:
    """With I and J the blocks of query and key, head h sees I - J < local or (J + h * head_step + 1) % stride == 0."""

    block: int
    local: int
    stride: int
    head_step: int


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention. The cache holds `kv_heads` keys, then as many values.

    With `latent`, it holds one key of `head_size`, whose first `latent` numbers are also the value.
    With `window`, position i sees j if i - j < window.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    sparsity: BlockSparsity | None = None
    latent: int | None = None

    @property
    def slots(self) -> int:
        return 1 if self.latent else 2 * self.kv_heads


@dataclass(eq=False)
class LayerCache:
    """One layer's entries [slots, capacity, head size] for one sequence. Column 0 is position `first`."""

    entries: mx.array
    first: int = 0


@dataclass(slots=True)
class Span:
    """`count` consecutive tokens of a pass, from position `start` of the sequence that owns `cache`, which has room."""

    cache: LayerCache
    start: int
    count: int
