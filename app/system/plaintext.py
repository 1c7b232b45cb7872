"""Text that a user hands over: piped, in a file or as an argument."""

import codecs
import os
from pathlib import Path
from typing import BinaryIO

from mlx_run.errors import InputError

MAX_TEXT_BYTES = 16 * 2**20
_WIDE_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_NOT_TEXT = {
    "an image": (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*"),
    "a PDF": (b"%PDF-",),
    "an archive or an office document": (b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0"),
}


def read_text(source: BinaryIO, name: str) -> str:
    """UTF-8 without its byte-order mark, and with Unix line ends. `name` says in errors what was read."""
    data = source.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB of text: give a part of it.")
    return _decode(data, name)


def read_text_file(path: str | Path) -> str:
    try:
        with Path(os.path.expanduser(path)).open("rb") as source:  # noqa: PTH111 (Path's raises for an unknown user)
            return read_text(source, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def argument_text(argument: str, name: str) -> str:
    """A command-line argument, by the same rules."""
    return _decode(argument.encode(errors="surrogateescape"), name)


def _decode(data: bytes, name: str) -> str:
    for encoding, marks in _WIDE_MARKS.items():
        if data.startswith(marks):
            raise InputError(f"{name} is {encoding}, not UTF-8: convert it with `iconv -f {encoding} -t UTF-8`.")
    for kind, signatures in _NOT_TEXT.items():
        if data.startswith(signatures):
            raise InputError(f"{name} is {kind}, and mlx-run reads only plain text: copy its text, or export it.")
    if b"\0" in data:
        if encoding := _unmarked_utf16(data):
            raise InputError(f"{name} seems to be UTF-16: convert it with `iconv -f {encoding} -t UTF-8`.")
        raise InputError(f"{name} is not text (it holds NUL bytes), and mlx-run reads only plain text.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name} is not UTF-8 (byte 0x{error.object[error.start]:02X} in line {line}): if it is Latin-1 or "
            "Windows-1252, convert it with `iconv -f WINDOWS-1252 -t UTF-8`."
        ) from None


def _unmarked_utf16(data: bytes) -> str:
    """The byte order in which the start reads as text that is mostly Latin letters, or nothing."""
    for encoding in ("UTF-16LE", "UTF-16BE"):
        text = data[:1024].decode(encoding, "replace")
        if "\0" not in text and 2 * sum(map(str.isascii, text)) > len(text):
            return encoding
    return ""
