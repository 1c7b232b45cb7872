import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

ROOT = Path(__file__).parents[4]
with patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
    BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/launches.py"))
TARGETS = {"phi3": 0.75, "gpt_bigcode": 0.75, "llama": 0.75, "qwen3_5": 0.7}


@pytest.mark.parametrize("name", BENCHMARK["MODELS"])
def test_launches_meet_their_target_and_the_docs(name):
    config = BENCHMARK["MODELS"][name]
    own, peer = BENCHMARK["ours"](config).total(), BENCHMARK["mlx_lm"](config).total()
    assert own / peer <= TARGETS.get(config["model_type"], 0.5)
    assert f"| {name} | {own} |" in (ROOT / "docs/metal.md").read_text("utf-8")


@pytest.mark.parametrize("name", ["Llama-3-8B", "GLM-4.7-Flash"])
def test_a_mixture_of_types_adds_few_launches(name):
    uniform, *mixed = (BENCHMARK["ours"](BENCHMARK["MODELS"][name], each) for each in (None, *BENCHMARK["RECIPES"]))
    assert max(count.total() for count in mixed) <= 1.1 * uniform.total()
