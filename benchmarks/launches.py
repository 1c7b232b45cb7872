"""GPU launches per decoded token, ours against mlx-lm's: `python benchmarks/launches.py [--detail] [CONFIG.json ...]`.

Builds the graph that a Mac would, at true width and depth, with 4-bit weights and with two mixtures of GGUF's types.
Nothing is evaluated. docs/metal.md says what counts as a launch.
"""

import argparse
import io
import json
import re
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import mac_graph
import mlx.core as mx
from sizes import MODELS

RECIPES = ("Q4_K_M", "Q3_K_S")
VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "StopGradient", "Transpose"}
VIEWS |= {"AsStrided", "Unflatten"}


def one_launch(inputs, shapes, dtypes):
    """Stands for a kernel that only a GPU has: one node, `Depends`, between its inputs and its outputs."""
    blanks = [mx.broadcast_to(mx.array(0, dtype), shape) for shape, dtype in zip(shapes, dtypes, strict=True)]
    return mx.depends(blanks, [value for value in inputs if isinstance(value, mx.array)])


def custom_kernel(**_):
    return lambda inputs, output_shapes, output_dtypes, **_: one_launch(inputs, output_shapes, output_dtypes)


@contextmanager
def as_on_a_mac():
    with (
        mac_graph.as_on_a_mac(lambda inputs, shape, dtype: one_launch(inputs, [shape], [dtype])[0]),
        patch.object(mx.fast, "metal_kernel", custom_kernel),
    ):
        yield


def primitives(output):
    graph = io.StringIO()
    mx.export_to_dot(graph, output)
    names = re.findall(r'label ="(\w+)"', graph.getvalue())
    return Counter(re.sub("^Compiled.*", "Compiled", name) for name in names if name not in VIEWS)


def launches(step):
    """What a greedy step adds to the graph, once steps are replayed. All else is in both graphs, and so cancels."""
    token = step(mx.zeros(mac_graph.PROMPT, mx.uint32), 0).argmax(axis=-1)
    token = step(token, mac_graph.PROMPT).argmax(axis=-1)
    before = primitives(token)
    return primitives(step(token, mac_graph.PROMPT + 1).argmax(axis=-1)) - before


def ours(config, recipe=None):
    with as_on_a_mac():
        return launches(mac_graph.ours(config, recipe)())


def mlx_lm(config):
    with as_on_a_mac():
        return launches(mac_graph.mlx_lm(config)())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", type=Path, help="config.json files, in place of the published models")
    parser.add_argument("--detail", action="store_true", help="also list the launches by primitive")
    arguments = parser.parse_args()
    models = {path.stem: json.loads(path.read_bytes()) for path in arguments.configs} or MODELS
    print(f"| Model | mlx-run | mlx-lm | Ratio | {' | '.join(RECIPES)} |\n|---|--:|--:|--:|--:|--:|")
    for name, config in models.items():
        own, peer, mixed = ours(config), mlx_lm(config), [ours(config, recipe) for recipe in RECIPES]
        counts = " | ".join(str(each.total()) for each in mixed)
        print(f"| {name} | {own.total()} | {peer.total()} | {own.total() / peer.total():.2f} | {counts} |")
        if arguments.detail:
            for side, count in zip(("mlx-run", "mlx-lm", *RECIPES), (own, peer, *mixed), strict=True):
                print(f"  {side}: {dict(count.most_common())}")


if __name__ == "__main__":
    main()
