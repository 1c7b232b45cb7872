"""Writes the reference in docs/cli.md from the commands themselves: `python tests/support/cli_reference.py`."""

from dataclasses import fields
from pathlib import Path

from typer.core import TyperGroup, TyperOption

from mlx_run.app.cli import COMMANDS
from mlx_run.app.cli.dispatch import PROGRAM, command_group
from mlx_run.app.cli.options import Loading, Sampling

PAGE = Path(__file__).parents[2] / "docs/cli.md"
MARK = "<!-- The rest of this page is written by `python tests/support/cli_reference.py`. -->\n"
GROUPS = {"Model options": Loading, "Sampling options": Sampling}


def fresh_page():
    group = command_group()
    sections = [
        section for name in COMMANDS for section in _sections(f"{PROGRAM} {name}", group.get_command(None, name))
    ]
    shared = {parameter.name: parameter for parameter in group.get_command(None, "prompt").params}
    for title, options in GROUPS.items():
        sections += [f"### {title}", options.__doc__, _table(shared[field.name] for field in fields(options))]
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + "\n\n".join(sections) + "\n"


def _sections(title, command):
    own = {parameter.name: parameter for parameter in command.params if not parameter.hidden}
    links = []
    for name, options in GROUPS.items():
        if all(field.name in own for field in fields(options)):
            links.append(f"[{name.lower()}](#{name.lower().replace(' ', '-')})")
            own = {key: parameter for key, parameter in own.items() if key not in options.__dataclass_fields__}
    yield f"### {title}"
    yield " ".join(command.help.split() + ([f"Takes the {' and the '.join(links)}."] if links else []))
    if own:
        yield _table(own.values())
    if isinstance(command, TyperGroup):
        for name, inner in command.commands.items():
            yield from _sections(f"{title} {name}", inner)


def _table(parameters):
    rows = ["| Argument or option | Meaning |", "|---|---|"]
    for parameter in parameters:
        value = parameter.metavar or parameter.name.upper()
        if isinstance(parameter, TyperOption):
            spelling = ", ".join(parameter.opts + parameter.secondary_opts) + ("" if parameter.is_flag else f" {value}")
        else:
            spelling = value
        default = f" Default: {parameter.default}." if parameter.default else ""
        cells = (f"`{spelling}`", (parameter.help or "").replace("\\", "\\\\") + default)
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(rows)


if __name__ == "__main__":
    PAGE.write_text(fresh_page(), encoding="utf-8")
