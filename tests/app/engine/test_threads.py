"""MLX evaluates a lazy array only on the thread that made it, so no step may leave one behind."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.drafts import always_right
from support.tiny import write_tiny

import mlx_run


def on_new_thread(work, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *arguments, **options).result()


@pytest.mark.parametrize(
    ("family", "extras"), [("lfm2", {}), ("gemma4", {}), ("qwen35", {"head": True, "edit": always_right})]
)
def test_every_step_may_come_from_another_thread(monkeypatch, tmp_path, family, extras):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    model = on_new_thread(mlx_run.load, write_tiny(tmp_path, family, **extras), "float32")
    prompts, options = ([7, 8, 9], list(range(10, 50))), {"max_tokens": 8, "seed": 0, "ignore_eos": True}
    want = [model.generate(prompt, **options).tokens for prompt in prompts]
    engine, step = model._engine, model._engine.step
    engine.forget()
    engine.chunk = 16
    monkeypatch.setattr(engine, "step", lambda: on_new_thread(step))
    streams = [model.stream(prompt, **options) for prompt in prompts]
    assert [stream.finish().tokens for stream in streams] == want
    assert model.generate(prompts[1] + want[1][:3], **options | {"draft": False}).tokens
