import gc
import json
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.vocabularies import byte_level_keys, from_gguf

from mlx_run.app.text.constraint import Constraint
from mlx_run.errors import InputError, UnsupportedError

SCHEMA = {
    "type": "object",
    "properties": {
        "the name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["🙂", "<|im_end|>"]},
    },
    "required": ["the name", "age", "mood"],
    "additionalProperties": False,
}


def constrain(tokenizer, schema, **options):
    return Constraint(tokenizer, schema, **{"logit_count": tokenizer.size + 45, "in_reasoning": False} | options)


def wander(tokenizer, constraint, seed=0):
    """The text of a model that picks any allowed token."""
    random, data = np.random.default_rng(seed), b""
    while (allowed := set(np.flatnonzero(constraint.allowed()).tolist())) != tokenizer.stop_ids:
        assert max(allowed) < tokenizer.size
        assert not allowed & tokenizer.control_ids
        token = int(random.choice(sorted(allowed)))
        constraint.advance(token)
        data += tokenizer.token_bytes(token)
        assert len(data) < 1000
    return data.decode()


@given(st.integers(0, 10**6))
def test_any_allowed_path_fits_the_schema_and_then_must_stop(tokenizer, seed):
    value = json.loads(wander(tokenizer, constrain(tokenizer, SCHEMA), seed))
    assert list(value) == SCHEMA["required"]
    assert len(value["the name"]) <= 5
    assert value["age"] in range(121)
    assert value["mood"] in ("🙂", "<|im_end|>")


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_ordinary_json_is_allowed(tokenizer, indent):
    constraint = constrain(tokenizer, {"type": "object"})
    text = json.dumps({"a": [1.5, None, {"b": "naïve <think>"}], "c": {}}, indent=indent, ensure_ascii=False)
    for token in tokenizer.encode_continuation(text):
        assert constraint.allowed()[token]
        constraint.advance(token)
    assert wander(tokenizer, constraint) == ""


def test_whitespace_is_bounded(chatml):
    constraint, (line, space) = constrain(chatml, {"type": "object"}), (chatml.encode(blank)[0] for blank in "\n ")
    for token in [*chatml.encode("{"), line, *[space] * 40]:
        constraint.advance(token)
    assert not constraint.allowed()[[line, space]].any()


def test_reasoning_is_free_but_cannot_end_the_reply(tokenizer):
    constraint = constrain(tokenizer, {"const": [1]}, in_reasoning=True)
    for token in tokenizer.encode("any {thing</think>"):
        assert set(np.flatnonzero(~constraint.allowed()).tolist()) == tokenizer.stop_ids
        constraint.advance(token)
    assert json.loads(wander(tokenizer, constraint)) == [1]


def test_forced_text_that_the_tokenizer_would_normalise(tmp_path):
    tokenizer = from_gguf(tmp_path, byte_level_keys(), pre="qwen2")
    assert json.loads(wander(tokenizer, constrain(tokenizer, {"const": "e\u0301 e\u0301"}))) == "e\u0301 e\u0301"


@pytest.mark.parametrize("extra", [-3, 0, 45])
def test_one_flag_for_each_logit(chatml, extra):
    allowed = constrain(chatml, {}, logit_count=chatml.size + extra).allowed()
    assert (allowed.shape, allowed.dtype) == ((chatml.size + extra,), bool)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "klingon"},
        {"type": "string", "pattern": "("},
        {"$ref": "#/missing"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "array", "uniqueItems": True},
        {"const": object()},
        {"const": "\ud800"},
        [1],
    ],
)
def test_a_bad_schema_gives_one_line(chatml, schema):
    with pytest.raises(InputError, match=r"\AThe JSON schema cannot be used: .*\Z"):
        constrain(chatml, schema)


def test_a_model_without_a_stop_token(tmp_path):
    with pytest.raises(UnsupportedError, match="no stop token"):
        constrain(from_gguf(tmp_path, byte_level_keys({})), {})


def test_an_unloaded_tokenizer_is_freed(tmp_path):
    tokenizer = from_gguf(tmp_path, byte_level_keys())
    constrain(tokenizer, {})
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None
