"""Names that the user has given to models."""

from typing import Any, NamedTuple

from mlx_run.app.system.settings import Setting


class Alias(NamedTuple):
    """Each is an absolute path, or a name from `mlx-run models`."""

    model: str
    draft_model: str | None = None


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(each, dict)
        and each.keys() <= set(Alias._fields)
        and isinstance(each.get("model"), str)
        and isinstance(each.get("draft_model"), str | None)
        for each in value.values()
    )


_ALIASES: Setting[dict[str, Any]] = Setting("aliases", {}, _is_table)


def aliases() -> dict[str, Alias]:
    return {name: Alias(**each) for name, each in _ALIASES.get().items()}


def set_alias(name: str, alias: Alias | None) -> None:
    """None removes it. Case does not matter in a name."""
    added = {name: alias._asdict()} if alias else {}
    _ALIASES.update(lambda old: {key: old[key] for key in old if key.casefold() != name.casefold()} | added)
