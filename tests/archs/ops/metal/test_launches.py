import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]
BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/launches.py"))


@pytest.mark.parametrize("name", BENCHMARK["MODELS"])
def test_launches_meet_their_target_and_the_docs(name):
    config = BENCHMARK["MODELS"][name]
    own, peer = BENCHMARK["ours"](config).total(), BENCHMARK["mlx_lm"](config).total()
    assert own / peer <= (0.75 if config["model_type"] in ("phi3", "gpt_bigcode") else 0.5)
    assert f"| {name} | {own} |" in (ROOT / "docs/metal.md").read_text("utf-8")
