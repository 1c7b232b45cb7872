"""`mlx-run perplexity`: how well a model predicts a text."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from mlx_run.app.cli.options import JsonOption, Loading, with_groups
from mlx_run.app.console.output import print_json, progress_bar
from mlx_run.app.system.plaintext import read_text_file

CHUNK_SIZE = 512


@with_groups
def perplexity(
    *,
    file: Annotated[str, Argument(metavar="FILE", help="A UTF-8 text.")],
    loading: Loading,
    chunks: Annotated[int | None, Option("--chunks", min=1, metavar="N", help="Score only the first N chunks.")] = None,
    json: JsonOption = False,
) -> None:
    """Measure how well a model predicts a text.

    By llama-perplexity's method: the second half of each chunk is scored. --ctx-size is the chunk's size, 512 unless
    given. Lower is better.
    """
    from mlx_run.app.measure.perplexity import measure

    text, model = read_text_file(file), loading.load()
    size = model.context_length if loading.context is not None else min(CHUNK_SIZE, model.context_length)
    with progress_bar() as progress:
        result = measure(model, text, chunk_size=size, chunks=chunks, progress=progress)
    if json:
        print_json(asdict(result))
    else:
        print(
            f"Perplexity {result.perplexity:.4f} ± {result.standard_error:.4f} "
            f"({result.scored_tokens:,} tokens scored, chunks: {result.chunks:,} of {result.chunk_size:,} tokens)"
        )
