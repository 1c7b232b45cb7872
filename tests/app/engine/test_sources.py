"""Drafts from a small model and from a multi-token head leave a reply as it was, and shorten it in passes."""

import json

import numpy as np
import pytest
from support.drafts import always_right, untimed
from support.tiny import write_tiny

import mlx_run
from mlx_run.app.engine.drafting.models import HeadSource, ModelSource
from mlx_run.errors import InputError, MemoryLimitError

SEEDED = {"seed": 2, "max_tokens": 30, "ignore_eos": True}
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 30}


def blurred(tensors):
    random = np.random.default_rng(1)
    for values in tensors.values():
        values *= 1 + random.standard_normal(values.shape, np.float32) / 50


@pytest.fixture(params=["", "mlx"])
def pair(request, tmp_path, monkeypatch):
    """A model whose draft model is a blurred copy of it."""
    monkeypatch.setenv("MLX_RUN_KERNELS", request.param)

    def pair(family="llama", **settings):
        small = write_tiny(tmp_path / "small", family, edit=blurred, **settings)
        return untimed(mlx_run.load(write_tiny(tmp_path / "large", family), "float32", draft_model=small))

    return pair


@pytest.mark.parametrize("family", ["phi3", "qwen35", "gemma4"])
def test_a_draft_model_guesses_as_it_would_afresh_and_changes_no_token(pair, prompt, tmp_path, monkeypatch, family):
    model, ids, asked, extend = pair(family), prompt[:45], [], ModelSource.extend

    def recording(source, drafts):
        extend(source, drafts)
        asked.append(drafts[0].job.tokens + drafts[0].guesses)

    monkeypatch.setattr(ModelSource, "extend", recording)
    for temperature in (1, 0):
        asked.clear()
        reply = model.generate(ids, temperature=temperature, **SEEDED)
        assert reply.tokens == model.generate(ids, draft=False, temperature=temperature, **SEEDED).tokens
        ids = ids + reply.tokens[:20] + prompt[100:110]
    small = mlx_run.load(tmp_path / "small", "float32")
    assert [small.logits(each[:-1])[-1].argmax().item() for each in asked[::5]] == [each[-1] for each in asked[::5]]
    assert asked


def test_a_few_replies_draft_together(pair, prompt):
    model, prompts = pair(), [prompt[:5], prompt[10:40], prompt[50:60]]
    options = SEEDED | {"repetition_penalty": 1.2}
    replies = [stream.finish() for stream in [model.stream(ids, **options) for ids in prompts]]
    assert [each.tokens for each in replies] == [model.generate(ids, draft=False, **options).tokens for ids in prompts]
    assert min(each.stats.drafted_tokens for each in replies) >= 5


def test_drafts_keep_to_a_schema(pair):
    model, options = pair(), {"schema": SCHEMA, "seed": 1, "max_tokens": 40}
    reply = model.generate("colours:", **options)
    assert reply.tokens == model.generate("colours:", draft=False, **options).tokens
    assert reply.stats.drafted_tokens >= 20


def test_drafts_keep_to_a_strict_tool(pair):
    parameters = {"type": "object", "properties": {"colours": SCHEMA}, "required": ["colours"]}
    tools = [{"type": "function", "function": {"name": "paint", "strict": True, "parameters": parameters}}]
    model, options = pair(), {"tools": tools, "tool_choice": "required", "seed": 1, "max_tokens": 60}
    drafted, plain = (model.chat([{"role": "user", "content": "Go"}], draft=on, **options) for on in (True, False))
    assert drafted.tokens == plain.tokens
    assert drafted.stats.drafted_tokens >= 10


@pytest.mark.parametrize("settings", [{"vocab_size": 288}, {"max_position_embeddings": 20}])
def test_a_draft_model_may_pad_its_vocabulary_or_have_a_shorter_context(pair, prompt, settings):
    model = pair(**settings)
    assert model.generate(prompt[:9], **SEEDED).tokens == model.generate(prompt[:9], draft=False, **SEEDED).tokens


def test_a_reply_does_without_a_draft_model_whose_cache_does_not_fit(pair, prompt, monkeypatch):
    def refuse(source, job):
        raise MemoryLimitError

    monkeypatch.setattr(ModelSource, "catch_up", refuse)
    assert len(pair().generate(prompt[:20], **SEEDED).tokens) == 30


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    file = write_tiny(tmp_path / "small") / "tokenizer.json"
    content = json.loads(file.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {token: 261 + 6 - id for token, id in vocabulary.items() if 6 <= id <= 261}
    file.write_text(json.dumps(content))
    with pytest.raises(InputError, match="vocabulary differs"):
        mlx_run.load(write_tiny(tmp_path / "large"), draft_model=file.parent)


@pytest.mark.parametrize("family", ["qwen35", "glm"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_head_that_is_right_gives_two_tokens_a_pass_or_more(load, prompt, family, temperature):
    model, options = load(family, head=True, edit=always_right), SEEDED | {"temperature": temperature}
    stream, passes = model.stream(prompt[:20], **options), 0
    while not stream.reply.finish_reason:
        model.step()
        passes += 1
    assert passes <= 30 / 2
    assert stream.reply.tokens == model.generate(prompt[:20], draft=False, **options).tokens


@pytest.mark.parametrize("family", ["qwen35moe", "glm4moe"])
def test_a_random_head_changes_no_token_and_is_soon_left_alone(load, prompt, monkeypatch, family):
    model, asked, extend = untimed(load(family, head=True)), [], HeadSource.extend
    monkeypatch.setattr(HeadSource, "extend", lambda *arguments: asked.append(extend(*arguments)))
    options = SEEDED | {"max_tokens": 60, "temperature": 0, "presence_penalty": 9}
    assert model.generate(prompt[:20], **options).tokens == model.generate(prompt[:20], draft=False, **options).tokens
    assert 0 < len(asked) * HeadSource.cost < 0.03 * 60
