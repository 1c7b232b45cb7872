"""A reply dialect, as data. Its markers are text, whether or not the vocabulary has control tokens for them."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

GAP = "\0"
"""In a marker, this stands for something short that varies, such as a call's id."""

CDATA = ("<![CDATA[", "]]>")

MARK = re.compile(r"<[^<>\s\0]*>|\[[A-Z_/ ]{2,}]|[\0\[\]{},]|[^\s\0][^\s\0<\[\]{},]*")
_KEY = re.compile(r"""["'](\w+)["']:""")

Marks = tuple[str, ...]


@lru_cache(maxsize=1024)
def marks(marker: str) -> Marks:
    """A marker's tags and words. Models vary the whitespace between them."""
    return tuple(MARK.findall(marker))


def is_telling(marker: str | Marks) -> bool:
    """Whether it is more than punctuation, which ordinary text has too."""
    return any(map(str.isalpha, "".join(marker)))


def ends_with(text: str, marker: str) -> bool:
    return "".join(text[-200:].split()).endswith("".join(marker.split()))


class Body(Enum):
    ENVELOPE = auto()
    """{"name": NAME, "arguments": {...}}"""
    OBJECT = auto()
    """NAME {...}"""
    KEYWORDS = auto()
    """NAME(key='value')"""
    TAGS = auto()
    """NAME <key>KEY</key><value>VALUE</value>, where a string stands bare."""


@dataclass(frozen=True)
class Envelope:
    """The JSON round a call's name and arguments."""

    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    after_arguments: str = "}"

    @property
    def keys(self) -> tuple[str, str]:
        """Of the name and of the arguments. Both are empty where the name is itself the key."""
        name, arguments = ("".join(_KEY.findall(text)[-1:]) for text in (self.before_name, self.after_name))
        return name, arguments


@dataclass(frozen=True)
class Tags:
    before_key: str = ""
    before_string: str = ""
    before_other: str = ""
    """Before a value that is no string. Few dialects tell the two apart."""
    after_value: str = ""
    may_wrap: bool = False
    """Whether a string may stand inside CDATA."""


@dataclass(frozen=True)
class CallForm:
    """A run of calls is `opening`, a call, any number of `between` and a call, and `closing`."""

    body: Body
    opening: str
    closing: str = ""
    between: str | None = None
    """None if a run holds one call."""
    after_name: str = ""
    envelope: Envelope = Envelope()
    tags: Tags = Tags()
    quote: str = ""
    """Round a string, in a notation that is not JSON."""
    sorts_keys: bool = False


@dataclass(frozen=True)
class Reasoning:
    start: str
    end: str


THINK = Reasoning("<think>", "\n</think>\n\n")


@dataclass(frozen=True)
class Dialect:
    forms: tuple[CallForm, ...]
    """The first is the one that the template writes or asks for."""
    reasoning: Reasoning = THINK
    reasons: bool = False
    """Whether the template knows of reasoning. If not, the markers are still read."""
    opens_reasoning: bool = False
    """Whether it is the model that writes the start marker, and not the prompt."""
    answer_start: str = ""
    framing: tuple[str, ...] = ()
    """Markers round the answer, which are not part of it."""
