"""GPU launches per decoded token, ours against mlx-lm's: `python benchmarks/launches.py [--detail] [CONFIG.json ...]`.

Builds the graph that a Mac would, at true width and depth with 4-bit weights, on any machine. Nothing is evaluated and
no weight takes memory. docs/metal.md says what counts as a launch.
"""

import argparse
import io
import json
import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
from mlx import nn

from mlx_run.archs.load.blueprint import Blueprint, find_family
from mlx_run.archs.network import Segment
from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.metal.kernel import Kernel

PROMPT = 300
VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "StopGradient", "Transpose"}
VIEWS |= {"AsStrided", "Unflatten"}


def longrope(pairs, **more):
    factors = {"short_factor": [1.0] * pairs, "long_factor": [2.0] * pairs}
    scaling = {"type": "longrope", "original_max_position_embeddings": 4096, **factors, **more}
    return {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "rope_scaling": scaling}


def settings(text):
    return {key: json.loads(value) for key, value in (pair.split("=") for pair in text.split())}


PHI = settings("vocab_size=32064 num_hidden_layers=32 num_attention_heads=32 rms_norm_eps=1e-5 rope_theta=10000.0")
PHI3 = PHI | settings('model_type="phi3" hidden_size=3072 intermediate_size=8192 num_key_value_heads=32')
STARCODER = settings('model_type="gpt_bigcode" vocab_size=49152 n_positions=8192 multi_query=true')
PHIMOE = PHI | settings("""model_type="phimoe" hidden_size=4096 intermediate_size=6400 num_key_value_heads=8
    num_local_experts=16 num_experts_per_tok=2 attention_bias=true lm_head_bias=true""")
MODELS = {
    "Phi-3-mini-4k": PHI3 | settings("max_position_embeddings=4096 sliding_window=2047"),
    "Phi-3.5-mini": PHI3 | longrope(48),
    "StarCoderBase-1B": STARCODER | settings("n_embd=2048 n_head=16 n_inner=8192 n_layer=24"),
    "StarCoder-15B": STARCODER | settings("n_embd=6144 n_head=48 n_inner=24576 n_layer=40"),
    "Phi-3.5-MoE": PHIMOE | longrope(64, short_mscale=1.243163, long_mscale=1.243163),
    "GLM-4.7-Flash": settings("""model_type="glm4_moe_lite" vocab_size=154880 num_hidden_layers=47 hidden_size=2048
        intermediate_size=10240 num_attention_heads=20 num_key_value_heads=20 q_lora_rank=768 kv_lora_rank=512
        qk_nope_head_dim=192 qk_rope_head_dim=64 v_head_dim=256 first_k_dense_replace=1 moe_intermediate_size=1536
        n_routed_experts=64 n_shared_experts=1 num_experts_per_tok=4 routed_scaling_factor=1.8 norm_topk_prob=true
        rms_norm_eps=1e-5 rope_theta=1000000.0 max_position_embeddings=202752"""),
}


def one_launch(inputs, shapes, dtypes):
    """Stands for a kernel that only a GPU has: one node, `Depends`, between its inputs and its outputs."""
    blanks = [mx.broadcast_to(mx.array(0, dtype), shape) for shape, dtype in zip(shapes, dtypes, strict=True)]
    return mx.depends(blanks, [value for value in inputs if isinstance(value, mx.array)])


def fast_call(x, *arguments, **options):
    return one_launch([x, *arguments, *options.values()], [x.shape], [x.dtype])[0]


def dequantize(codes, scales, biases=None, group_size=64, *_, dtype=None, **__):
    shape = (*scales.shape[:-1], scales.shape[-1] * group_size)
    return one_launch([codes, scales, biases], [shape], [scales.dtype])[0].astype(dtype or scales.dtype)


def custom_kernel(**_):
    return lambda inputs, output_shapes, output_dtypes, **_: one_launch(inputs, output_shapes, output_dtypes)


def attention(q, k, v, *, fallback=mx.fast.scaled_dot_product_attention, **options):
    """Metal's rule for one query. Otherwise MLX builds the same operations as on a CPU."""
    if q.shape[-1] == v.shape[-1] in (64, 96, 128, 256) and q.shape[1] <= 32 * k.shape[1]:
        return fast_call(q, k, v, **options)
    return fallback(q, k, v, **options)


@contextmanager
def as_on_a_mac():
    stand_ins = dict.fromkeys(("rms_norm", "layer_norm", "rope"), fast_call)
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(mx.fast, metal_kernel=custom_kernel, **stand_ins))
        stack.enter_context(patch.object(mx.fast, "scaled_dot_product_attention", attention))
        stack.enter_context(patch.multiple(mx, dequantize=dequantize, default_device=lambda: mx.Device(mx.gpu)))
        stack.enter_context(patch.object(Kernel, "check"))
        yield


def primitives(output):
    graph = io.StringIO()
    mx.export_to_dot(graph, output)
    names = re.findall(r'label ="(\w+)"', graph.getvalue())
    return Counter(re.sub("^Compiled.*", "Compiled", name) for name in names if name not in VIEWS)


def launches(forward):
    """What one more greedy step adds to the graph. The making of the weights is in both graphs, and so cancels."""
    token = forward(mx.zeros(PROMPT, mx.uint32), 0).argmax(axis=-1)
    before = primitives(token)
    return primitives(forward(token, PROMPT).argmax(axis=-1)) - before


def ours(config):
    checkpoint = Checkpoint(Path("config.json"), False, config, {})
    with as_on_a_mac():
        decoder = Blueprint(checkpoint, find_family(checkpoint), MetalOps(mx.bfloat16), quantize=4).build(parts=set())
        cache = decoder.new_cache(length_class=0)
        cache.reserve(0, PROMPT, PROMPT + 1, permit=lambda nbytes: None)
        return launches(lambda tokens, start: decoder(tokens, [Segment(cache, start, tokens.size, 1)]))


def mlx_lm(config):
    from mlx_lm.models.cache import make_prompt_cache

    family = import_module(f"mlx_lm.models.{config['model_type']}")
    with as_on_a_mac():
        model = family.Model(family.ModelArgs.from_dict({"layer_norm_epsilon": 1e-5} | config))
        model.set_dtype(mx.bfloat16)
        nn.quantize(model, bits=4)
        cache = make_prompt_cache(model.eval())
        return launches(lambda tokens, start: model(tokens[None], cache=cache)[:, -1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", type=Path, help="config.json files, in place of the published models")
    parser.add_argument("--detail", action="store_true", help="also list the launches by primitive")
    arguments = parser.parse_args()
    models = {path.stem: json.loads(path.read_bytes()) for path in arguments.configs} or MODELS
    print("| Model | mlx-run | mlx-lm | Ratio |\n|---|--:|--:|--:|")
    for name, config in models.items():
        own, peer = ours(config), mlx_lm(config)
        print(f"| {name} | {own.total()} | {peer.total()} | {own.total() / peer.total():.2f} |")
        if arguments.detail:
            print(f"  mlx-run: {dict(own.most_common())}\n  mlx-lm: {dict(peer.most_common())}")


if __name__ == "__main__":
    main()
