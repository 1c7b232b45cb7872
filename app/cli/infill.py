"""`mlx-run infill`: the text between a prefix and a suffix."""

from typing import Annotated

from mlx_run.app.cli.declared import Option
from mlx_run.app.cli.options import Loading, Sampling, StatsOption, with_groups
from mlx_run.app.cli.sharing import Sharing
from mlx_run.app.console.output import progress_bar
from mlx_run.app.console.replies import write_reply
from mlx_run.app.system.plaintext import argument_text
from mlx_run.errors import InputError


@with_groups
def infill(
    *,
    prefix: Annotated[str, Option("--prefix", metavar="TEXT", help="The text before the gap.")] = "",
    suffix: Annotated[str, Option("--suffix", metavar="TEXT", help="The text after the gap.")] = "",
    loading: Loading,
    sharing: Sharing,
    sampling: Sampling,
    stats: StatsOption = False,
) -> None:
    """Fill the gap between a prefix and a suffix, with a code model."""
    if not (prefix or suffix):
        raise InputError("There is nothing round the gap: give --prefix, --suffix or both.")
    before, after = argument_text(prefix, "--prefix"), argument_text(suffix, "--suffix")
    options = sampling.options()
    model = sharing.open(loading)
    with progress_bar() as progress, model.stream_infill(before, after, progress=progress, **options) as stream:
        asked = options.get("max_tokens")
        write_reply(stream, stream.reply, max_tokens=asked, own_limit=model.defaults.max_tokens, stats=stats)
