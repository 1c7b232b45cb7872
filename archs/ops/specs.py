"""What blocks tell the operations in `ops`: plain data, the same on every device."""

from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Literal, NamedTuple

import mlx.core as mx

Function = Literal["identity", "sigmoid", "silu", "gelu", "gelu_tanh", "squared_relu"]


@dataclass(frozen=True, eq=False)
class _WithOptions:
    @cached_property
    def options(self) -> frozenset[str]:
        """The optional fields that are in use. A kernel takes the case only if it knows them all."""
        given = ((field.name, getattr(self, field.name), field.default) for field in fields(self))
        return frozenset(
            name
            for name, value, default in given
            if default is not MISSING and (isinstance(value, mx.array) or value != default)
        )


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, or LayerNorm if it has a bias. The arrays are float32."""

    weight: mx.array
    bias: mx.array | None
    eps: float


class Branch(NamedTuple):
    """The stream becomes `(stream + norm(values + bias) * scale) * gain`, in the launch that norms it next."""

    values: mx.array
    bias: mx.array | None = None
    scale: float = 1.0
    norm: Norm | None = None
    gain: mx.array | None = None
    """float32 [1]"""


class Activation(NamedTuple):
    """A function of each number, or a gate: on [gate, up] halves, but for "gegelu", which takes interleaved pairs.

    "swiglu" gates by SiLU and "geglu" by the tanh form of GELU. The two forms of gegelu clip to `limit`.
    """

    kind: Function | Literal["swiglu", "geglu", "gegelu", "gegelu_halves"]
    limit: float = float("inf")


class Rotation(NamedTuple):
    """Any rotary embedding, as `x * cos + x[partners] * sin` over a head.

    `cos` and `sin` are float32 [tokens, head size]; they hold signs and magnitude, and 1 and 0 where nothing turns.
    `partners` is uint32 [head size], the same array at every step.
    """

    cos: mx.array
    sin: mx.array
    partners: mx.array
    gains: mx.array | None = None
    """float32 [tokens, turning heads], by which the results are multiplied."""


@dataclass(frozen=True, eq=False)
class Routing(_WithOptions):
    """How router logits, plus `logit_bias`, choose `count` experts. Ties go to the lower index.

    softmax: the best logits; their softmax over all experts, or over the chosen if `normalise`.
    sigmoid: the best of sigmoid + `bias`; the unbiased sigmoids, which sum to 1 if `normalise`.
    sparsemixer: the best logits in turn; each one's softmax share among the unchosen within `2 * jitter` of it.
    The weights are then multiplied by `scale` and their experts' `expert_scales`. The arrays are float32 [experts].

    With `shared`, that expert follows the chosen ones, with weight 1. If `gates_shared`, one more logit follows the
    experts', and its sigmoid is that last weight, whether or not the shared expert is in the stack.
    """

    rule: Literal["softmax", "sigmoid", "sparsemixer"]
    count: int
    normalise: bool = True
    scale: float = 1.0
    bias: mx.array | None = None
    jitter: float = 0.0
    shared: int | None = None
    logit_bias: mx.array | None = None
    expert_scales: mx.array | None = None
    gates_shared: bool = False

    @cached_property
    def columns(self) -> tuple[int, int]:
        """How many experts a token gets, and how many weights."""
        stacked = self.shared is not None
        return self.count + stacked, self.count + (stacked or self.gates_shared)


@dataclass(frozen=True, eq=False)
class Convolution:
    """Causal and depthwise, with float32 `taps` [channels, reach], of which the last meets the current token.

    "silu" gives silu(conv(u)) of the first numbers u of each row. "gated" gives c * conv(b * u) of its thirds b, c, u.
    """

    taps: mx.array
    kind: Literal["silu", "gated"]


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """A gated delta net. Each value head has a float32 state S [value, key], both of `size`.

    With q and k of unit length, and q divided by sqrt(size), a token does:
    S *= exp(rates * softplus(a + step_bias)); S += sigmoid(b) * (v - S k) k'; and gives norm(S q) * silu(z).
    """

    key_heads: int
    value_heads: int
    size: int
    rates: mx.array
    """float32 [value heads], negative."""
    step_bias: mx.array
    norm: Norm
    tiled: bool = False
    """Whether value head j reads key head j % key_heads. Otherwise neighbours share one."""


@dataclass(frozen=True)
class BlockSparsity:
    """With I and J the blocks of query and key, head h sees I - J < local or (J + h * head_step + 1) % stride == 0."""

    block: int
    local: int
    stride: int
    head_step: int


@dataclass(frozen=True)
class AttentionSpec(_WithOptions):
    """Causal attention. The cache holds `kv_heads` keys, then as many values.

    With `latent`, it holds one key of `head_size`, whose first `latent` numbers are also the value.
    With `window`, position i sees j if i - j < window.
    Unless it `stores`, the cache is another layer's, which has already written this pass's entries.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    sparsity: BlockSparsity | None = None
    latent: int | None = None
    stores: bool = True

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
