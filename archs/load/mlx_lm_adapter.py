"""The adapter to mlx-lm, which runs the safetensors families that are not ours. Importing mlx-lm takes a second."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

from mlx_run.archs.network import Permit, Segment
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.threads import tidy_at_thread_end
from mlx_run.errors import UnsupportedError
from mlx_run.progress import Progress, silent
from mlx_run.quant.files.checkpoint import Checkpoint

UNSTATED_CONTEXT = 4096


@dataclass(eq=False)
class MlxLmBlueprint:
    """Sizes estimated from the headers alone, under the names that most configs use."""

    checkpoint: Checkpoint
    ops: Ops
    quantize: int | None = None

    def __post_init__(self) -> None:
        config = self.checkpoint.metadata
        if code := config.get("model_file"):
            raise UnsupportedError(
                f"This model needs its own code ({code!r}), which mlx-run never runs; choose another model."
            )
        if not _may_be_known(config):
            raise UnsupportedError(f"Model type {config['model_type']!r} is not a language model that mlx-run can run.")

    def _number(self, *keys: str) -> int:
        config = self.checkpoint.metadata
        places = (config, text) if isinstance(text := config.get("text_config"), dict) else (config,)
        values = (place.get(key) for place in places for key in keys)
        return next((value for value in values if type(value) is int and value > 0), 0)

    @property
    def context_length(self) -> int:
        return self._number("max_position_embeddings", "n_positions", "max_seq_len", "seq_length") or UNSTATED_CONTEXT

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.checkpoint.tensors.values())

    @property
    def weight_bytes(self) -> int:
        bits = self.quantize + 0.5 if self.quantize else 8 * self.ops.dtype.size
        tensors = self.checkpoint.tensors.values()
        return int(sum(each.nbytes if each.type.block > 1 else math.prod(each.shape) * bits / 8 for each in tensors))

    def cache_bytes(self, length: int) -> int:
        heads = self._number("num_attention_heads", "n_head") or 1
        size = self._number("head_dim") or self._number("hidden_size", "n_embd") // heads
        entry = 2 * (self._number("num_key_value_heads") or heads) * size * self.ops.dtype.size
        return length * self._number("num_hidden_layers", "n_layer") * entry

    @property
    def position_bytes(self) -> int:
        return self.cache_bytes(1)

    def build(self, progress: Progress = silent) -> "MlxLmNetwork":
        tidy_at_thread_end()
        try:
            model = _load(self.checkpoint.path, self.ops.dtype, self.quantize)
            network = MlxLmNetwork(model, Ops(self.ops.dtype), 0, self.context_length, self.position_bytes)
            # A trial, evaluated, so that a model which MLX cannot run here is refused now.
            mx.eval(logits := model(mx.array([[0]]), cache=network.new_cache(0).layers))
            network.vocab_size = logits.shape[-1]
        except Exception as error:
            reason = " ".join(str(error).split())[:200]
            raise UnsupportedError(
                f"Neither mlx-run nor mlx-lm can load {self.checkpoint.path.name}: {reason}"
            ) from None
        progress("Loading", self.weight_bytes, self.weight_bytes)
        return network


def _load(folder: Path, dtype: mx.Dtype, bits: int | None) -> Any:
    from mlx.nn.layers.quantized import quantize
    from mlx.utils import tree_map_with_path
    from mlx_lm.utils import _get_classes, load_model

    def in_dtype(array: mx.array) -> mx.array:
        return array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) else array

    def classes(config: dict[str, Any]) -> tuple[Any, Any]:
        """`sanitize` may do arithmetic, such as adding 1 to a norm's weight, which must not round in 16 bits."""
        stock, settings = _get_classes(config)
        if dtype != mx.float32 or not hasattr(stock, "sanitize"):
            return stock, settings

        def sanitize(model: Any, weights: dict[str, mx.array]) -> Any:
            return stock.sanitize(model, {name: in_dtype(array) for name, array in weights.items()})

        return type(stock.__name__, (stock,), {"sanitize": sanitize}), settings

    model, _ = load_model(folder, lazy=True, get_model_classes=classes)  # refuses a repository's own code
    may_narrow = getattr(model, "cast_predicate", lambda path: True)

    def converted(path: str, array: mx.array) -> mx.array:
        return in_dtype(array) if dtype == mx.float32 or may_narrow(path) else array

    model.update(tree_map_with_path(converted, model.parameters()))
    if bits:
        quantize(model, 64, bits, class_predicate=_can_quantise)
    if mx.default_device() == mx.cpu:
        _widen_dense_experts(model)
    mx.eval(model)  # with its private arrays, such as a rope's: left lazy, they would belong to this thread
    return model


def _widen_dense_experts(model: Any) -> None:
    """MLX's CPU gathers nothing narrower than float32, to which such an input promotes the weights."""
    from mlx_lm.models.switch_layers import SwitchLinear

    class Widening(SwitchLinear):  # type: ignore[misc]
        def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> Any:
            return super().__call__(x.astype(mx.float32), indices, sorted_indices).astype(x.dtype)

    for module in model.modules():
        if type(module) is SwitchLinear:
            object.__setattr__(module, "__class__", Widening)


def _may_be_known(config: dict[str, Any]) -> bool:
    """Told without importing mlx-lm, which also runs some types under another's name."""
    package = find_spec("mlx_lm")
    modules = {path.stem for path in Path(str(package and package.origin)).with_name("models").glob("*.py")}
    classes = str(config.get("architectures"))
    generates = "ForCausalLM" in classes or ("ForConditionalGeneration" in classes and "text_config" in config)
    return config["model_type"] in modules or generates


def _can_quantise(path: str, module: Any) -> bool:
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % 64 == 0


class MlxLmCache:
    length_class = snapshot_bytes = 0

    def __init__(self, layers: list[Any], position_bytes: int, length: int = 0) -> None:
        from mlx_lm.models.cache import KVCache

        self.layers, self.length, self._position_bytes = layers, length, position_bytes
        self.rewinds = all(type(layer) is KVCache for layer in layers)
        self._permitted = 0
        self.snapshots: list[int] = []

    @property
    def nbytes(self) -> int:
        return max(self.length, self._permitted) * self._position_bytes

    def resumes_at(self, position: int) -> int:
        return min(position, self.length) if self.rewinds or position >= self.length else 0

    def snapshot(self, position: int, permit: Permit) -> None:
        """It takes none."""

    def forget(self, position: int) -> None:
        pass

    def reserve(self, start: int, count: int, expected: int, permit: Permit) -> None:
        if start + count > self._permitted:
            wanted = max(expected, start + count) + 256
            permit((wanted - self._permitted) * self._position_bytes)
            self._permitted = wanted

    def copy(self, length: int, permit: Permit) -> "MlxLmCache":
        permit(self.nbytes)
        return MlxLmCache(copy.deepcopy(self.layers), self._position_bytes, self.length)

    def arrays(self) -> Any:
        return [layer.state for layer in self.layers]


@dataclass(eq=False)
class MlxLmNetwork:
    model: Any
    ops: Ops
    vocab_size: int
    context_length: int
    position_bytes: int
    predictor = None

    def length_class(self, length: int) -> int:
        return 0

    def new_cache(self, length_class: int) -> MlxLmCache:
        from mlx_lm.models.cache import make_prompt_cache

        return MlxLmCache(make_prompt_cache(self.model), self.position_bytes)

    def __call__(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array | None:
        tidy_at_thread_end()
        wanted, row = [], 0
        for segment in segments:
            cache = cast(MlxLmCache, segment.cache)
            if segment.start < cache.length:
                for layer in cache.layers:
                    layer.trim(cache.length - segment.start)
            cache.length, row = segment.start + segment.count, row + segment.count
            # Logits that are never evaluated cost nothing, so the tokens that want none go first, on their own.
            unwanted, rest = tokens[row - segment.count : row - segment.wanted], tokens[row - segment.wanted : row]
            if unwanted.size:
                self.model(unwanted[None], cache=cache.layers)
            if rest.size:
                wanted.append(self.model(rest[None], cache=cache.layers)[0])
        return mx.concatenate(wanted).astype(mx.float32) if wanted else None


def stock_timer(folder: Path) -> Callable[[list[int], list[int], int], tuple[float, float]]:
    """Times mlx-lm's own model and loop, in the manner of `app.bench.Runner`."""
    from mlx_lm.generate import generate_step, wired_limit
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)

    def timed(context: list[int], new: list[int], count: int) -> tuple[float, float]:
        cache = make_prompt_cache(model)
        with wired_limit(model):
            if context:
                list(generate_step(mx.array(context), model, max_tokens=0, prompt_cache=cache))
            started = time.perf_counter()
            steps = generate_step(mx.array(new), model, max_tokens=count + 1, prompt_cache=cache)
            times = [time.perf_counter() for _ in steps]
        return times[0] - started, times[-1] - times[0]

    return timed
