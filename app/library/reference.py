"""The ways to write the name of a model on the Hugging Face hub."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

MAIN = "main"

_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://", re.IGNORECASE)
_NAME = r"\w[\w.-]{0,95}"
_REFERENCE = re.compile(rf"(?P<repo>{_NAME}/{_NAME})(?::(?P<tag>[\w.-]+)|/(?P<path>.+))?", re.ASCII)
_PAGE = re.compile(r"(?:blob|resolve|raw|tree)/(?P<revision>refs/pr/\d+|refs%2Fpr%2F\d+|\w[\w.-]*)(?:/(?P<path>.+))?")


@dataclass(frozen=True)
class HubReference:
    repo: str
    tag: str = ""
    """A quantisation, such as Q4_K_M."""
    path: str = ""
    """A file or folder in the repository."""
    revision: str = MAIN

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else f"{self.repo}/{self.path}".rstrip("/")


def parse_reference(text: str) -> HubReference | None:
    """`owner/repo`, `owner/repo:TAG`, `owner/repo/PATH` or the address of any of them; otherwise None."""
    site = _SITE.match(text)
    query = ""
    if site:
        text, _, query = text[site.end() :].partition("#")[0].partition("?")
    match = _REFERENCE.fullmatch(text.rstrip("/"))
    if not match or ".." in match["repo"] or "--" in match["repo"]:
        return None
    tag, path, revision = match["tag"] or "", match["path"] or "", MAIN
    if site:
        if page := _PAGE.fullmatch(path):
            path, revision = page["path"] or "", unquote(page["revision"])
        path = parse_qs(query).get("show_file_info", [unquote(path)])[0]
    if path and not stays_inside(path):
        return None
    return HubReference(match["repo"], "" if tag.lower() == "latest" else tag, path, revision)


def stays_inside(path: str) -> bool:
    """Whether a relative path is plain, and so cannot lead out of the folder that it is joined to."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))
