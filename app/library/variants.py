"""Which models a repository's files make, and which one a reference means. Works on names alone."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlx_run.app.library.reference import HubReference
from mlx_run.quant.files.names import is_companion, part_names

PREFERRED_TAG = "Q4_K_M"
CONFIG = "config.json"
INDEX = "model.safetensors.index.json"

_TEMPLATES = "additional_chat_templates"
_SETTINGS = re.compile(
    r"(generation_config|tokenizer_config|special_tokens_map|added_tokens)\.json|chat_template\.j\w+"
)
_VOCABULARY = re.compile(r"tokenizer\.json|.+\.tiktoken")
_OLDER_VOCABULARY = re.compile(r"(tokenizer|tiktoken)\.model|vocab\.json|merges\.txt")
_TAG = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|MXFP4|BF16|FP?16|FP?32)(?:_[A-Z0-9]{1,3})*(?![A-Z0-9])")


@dataclass(frozen=True)
class Variant:
    """One model in a repository. Paths are relative to the repository."""

    path: str
    """What to open: the first part of a GGUF, or a folder ("" is the top)."""
    weights: tuple[str, ...]
    support: tuple[str, ...] = ()
    """A folder's tokenizer files, then its config.json."""

    @property
    def is_gguf(self) -> bool:
        return not self.support

    @property
    def tag(self) -> str:
        """The quantisation that a GGUF's name states."""
        return ["", *_TAG.findall(self.path.upper())][-1] if self.is_gguf else ""

    @property
    def has_vocabulary(self) -> bool:
        names = [posixpath.basename(file) for file in self.support]
        return self.is_gguf or any(_VOCABULARY.fullmatch(name) or _OLDER_VOCABULARY.fullmatch(name) for name in names)

    def files(self, *, weights: bool = True) -> tuple[str, ...]:
        """In the order to fetch them, by which a cut download never looks whole: see `stores._is_whole`."""
        return self.support + self.weights if weights or self.is_gguf else self.support


def is_quantisation(tag: str) -> bool:
    return bool(_TAG.fullmatch(tag.upper()))


def find_variants(files: Iterable[str]) -> list[Variant]:
    """Only files that mlx-run reads belong to a variant: never code or pickles."""
    folders: dict[str, list[str]] = {}
    for file in sorted(files):
        folder, name = posixpath.split(file)
        folders.setdefault(folder, []).append(name)
    found = []
    for folder, names in folders.items():
        if CONFIG in names:
            more = [f"{_TEMPLATES}/{name}" for name in folders.get(posixpath.join(folder, _TEMPLATES), ())]
            support = [*(name for name in more if name.endswith(".jinja")), *_support(names)]
            checkpoint = Variant(folder, _join(folder, _safetensors(names)), _join(folder, support))
            if checkpoint.has_vocabulary or not folder:
                found.append(checkpoint)
        found += [Variant(posixpath.join(folder, parts[0]), _join(folder, parts)) for parts in _ggufs(names)]
    return found


def matching(variants: Sequence[Variant], reference: HubReference) -> list[Variant]:
    """The variants that a reference may mean. It is clear when there is exactly one."""
    if reference.path:
        return _at_path(variants, reference.path)
    if reference.tag:
        return _tagged(variants, reference.tag)
    top = [variant for variant in variants if not variant.path]
    with_weights = [variant for variant in variants if variant.weights]
    if top and top[0].weights:
        return top
    return _tagged(variants, PREFERRED_TAG) or with_weights or top


def name_of(repo: str, variant: Variant, variants: Sequence[Variant]) -> str:
    """The shortest reference that means `variant`, whatever else is downloaded later."""
    if variant.tag and _tagged(variants, variant.tag) == [variant]:
        return str(HubReference(repo, tag=variant.tag))
    return str(HubReference(repo, path=variant.path))


def _tagged(variants: Sequence[Variant], tag: str) -> list[Variant]:
    within = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    exact = [variant for variant in variants if variant.tag == tag.upper()]
    return exact or [variant for variant in variants if variant.is_gguf and within.search(variant.path)]


def _at_path(variants: Sequence[Variant], path: str) -> list[Variant]:
    path = path.casefold()
    holding = [each for each in variants if path in map(str.casefold, (each.path, *each.files()))]
    return holding or [each for each in variants if each.path.casefold().startswith(path + "/")]


def _join(folder: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(posixpath.join(folder, name) for name in names)


def _support(names: Sequence[str]) -> list[str]:
    vocabulary = [*filter(_VOCABULARY.fullmatch, names)] or [*filter(_OLDER_VOCABULARY.fullmatch, names)]
    return [*filter(_SETTINGS.fullmatch, names), *vocabulary, CONFIG]


def _safetensors(names: Sequence[str]) -> list[str]:
    """Mistral's repositories hold their weights a second time, as consolidated.safetensors."""
    found = [name for name in names if name.endswith(".safetensors") and not name.startswith((".", "adapter"))]
    found = [name for name in found if name.startswith("model")] or found
    return [INDEX, *found] if found and INDEX in names else found


def _ggufs(names: Sequence[str]) -> list[tuple[str, ...]]:
    """The parts of each GGUF model, those that are missing included."""
    models = (name for name in names if name.lower().endswith(".gguf") and not is_companion(name))
    return list(dict.fromkeys(map(part_names, models)))
