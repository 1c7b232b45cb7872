"""The graph that a Mac builds for a model at true size, ours and mlx-lm's, on any machine. No weight takes memory."""

import sys
import tempfile
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
from mlx import nn

from mlx_run.archs.load.blueprint import Blueprint, find_family
from mlx_run.archs.network import Segment
from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.quant.files.checkpoint import Checkpoint, open_checkpoint
from mlx_run.quant.metal.kernel import Kernel

PROMPT = 300


@contextmanager
def as_on_a_mac(one_primitive):
    """`one_primitive(inputs, shape, dtype)` stands for each of the calls that only a GPU fuses."""
    unfused_attention = mx.fast.scaled_dot_product_attention

    def alike(x, *arguments, **options):
        return one_primitive((x, *arguments, *options.values()), x.shape, x.dtype)

    def attention(q, k, v, force_fused=False, **options):
        """By Metal's rule for few queries."""
        if q.shape[-1] == v.shape[-1] in (64, 96, 128, 256) and q.shape[1] <= 32 * k.shape[1]:
            return alike(q, k, v, **options)
        return unfused_attention(q, k, v, **options)

    def dequantize(codes, scales, biases=None, group_size=64, *_, dtype=None, **__):
        shape = (*scales.shape[:-1], scales.shape[-1] * group_size)
        return one_primitive((codes, scales, biases), shape, scales.dtype).astype(dtype or scales.dtype)

    fast = dict.fromkeys(("rms_norm", "layer_norm", "rope"), alike)
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(mx.fast, scaled_dot_product_attention=attention, **fast))
        stack.enter_context(patch.multiple(mx, dequantize=dequantize, default_device=lambda: mx.gpu))
        stack.enter_context(patch.object(mx.metal, "is_available", lambda: True))
        stack.enter_context(patch.object(Kernel, "check", lambda *_: None))
        stack.enter_context(patch.object(MetalOps, "slowdown", lambda *_: 1.0))
        yield


def _hollow(shape, dtype=mx.float32):
    """Evaluated, as weights are, so that a recording holds it as a constant."""
    mx.eval(array := mx.broadcast_to(mx.array(0, dtype), shape if isinstance(shape, tuple) else (shape,)))
    return array


def ours(config, recipe=None):
    """Gives `start(replies)`, which gives `step(tokens, position)`. Weights are 4-bit, or by a GGUF recipe."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(Path("config.json"), False, config, {})
        if recipe:
            sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
            from reference.published import write_k_quant

            checkpoint = open_checkpoint(write_k_quant(Path(folder) / "model.gguf", config, recipe, is_hollow=True))
        blueprint = Blueprint(checkpoint, find_family(checkpoint), MetalOps(mx.bfloat16), None if recipe else 4)
        with patch.object(mx, "zeros", _hollow):
            decoder = blueprint.build(parts=set())

    def start(replies=1):
        caches = [decoder.new_cache(0) for _ in range(replies)]

        def step(tokens, position):
            count = tokens.size // replies
            for cache in caches:
                cache.reserve(position, count, PROMPT, lambda nbytes: None)
            return decoder(tokens, [Segment(cache, position, count, 1) for cache in caches])

        return step

    return start


def mlx_lm(config):
    """The same for one reply of mlx-lm's model with 4-bit weights."""
    import_module("mlx_lm")
    # A copy of its own, since mlx-lm makes its kernels, or finds no GPU, when it is imported.
    with patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.partition(".")[0] == "mlx_lm"]:
            del sys.modules[name]
        from mlx_lm.models.cache import make_prompt_cache

        family = import_module(f"mlx_lm.models.{config['model_type']}")
    model = family.Model(family.ModelArgs.from_dict({"layer_norm_epsilon": 1e-5} | config))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, bits=4)
    model.eval()

    def start():
        cache = make_prompt_cache(model)
        return lambda tokens, position: model(tokens[None], cache=cache)[:, -1]

    return start
