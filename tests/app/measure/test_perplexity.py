"""Perplexity against the method written out one token at a time."""

import json
import math

import numpy as np
import pytest
from support.tiny import write_tiny

import mlx_run
from mlx_run.app.cli import run
from mlx_run.app.measure.perplexity import measure

TEXT = "".join(f"Line {number} of the text, with <|im_end|> as plain words.\n" for number in range(45))


def tiny_model(folder, bos):
    write_tiny(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"bos_token": "<|endoftext|>", "add_bos_token": bos})
    )
    return mlx_run.load(folder, "float32")


def surprisals(model, size, bos):
    ids = [0] * bos + model.tokenizer.encode(TEXT[:-1])
    for start in range(0, len(ids) - size + 1, size):
        chunk = ids[start : start + size]
        logits = np.array(model.logits([0, *chunk[1:]] if bos else chunk)).astype(np.float64)
        for position in range(size // 2, size - 1):
            yield -math.log(np.exp(logits[position, chunk[position + 1]]) / np.exp(logits[position]).sum())


@pytest.mark.parametrize(("size", "bos"), [(64, False), (33, True), (1025, True), (1200, False)])
def test_scores_the_second_half_of_each_whole_chunk(tmp_path, size, bos):
    model = tiny_model(tmp_path, bos)
    wanted, result = list(surprisals(model, size, bos)), measure(model, TEXT, chunk_size=size)
    assert result.scored_tokens == len(wanted) == result.chunks * (size - size // 2 - 1)
    assert result.perplexity == pytest.approx(math.exp(np.mean(wanted)), rel=1e-5)
    error_of_mean = np.std(wanted, ddof=1) / math.sqrt(len(wanted))
    assert result.standard_error == pytest.approx(result.perplexity * error_of_mean, rel=1e-4)


def test_logits_that_are_not_finite_are_an_error(tmp_path):
    model = mlx_run.load(write_tiny(tmp_path, edit=lambda tensors: tensors["model.norm.weight"].fill(3e38)))
    with pytest.raises(mlx_run.Error, match="not finite"):
        measure(model, TEXT, chunks=1)


def test_the_command(tmp_path, capsys):
    folder, file = write_tiny(tmp_path / "model"), tmp_path / "text.txt"
    file.write_text(TEXT)
    command = ["perplexity", "-m", str(folder), str(file)]
    assert run([*command, "--chunks", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["chunks"], result["chunk_size"], result["scored_tokens"]) == (2, 512, 510)
    assert run([*command, "--chunks", "2"]) == 0
    assert f"{result['perplexity']:.4f}" in capsys.readouterr().out
    assert run([*command, "-c", "100", "--chunks", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scored_tokens"] == 49

    assert run([*command, "-c", "4"]) == 1
    assert "--ctx-size" in capsys.readouterr().err
    file.write_text("abc")
    assert run(command) == 1
    assert "has 3 tokens, and a chunk needs 512" in capsys.readouterr().err
