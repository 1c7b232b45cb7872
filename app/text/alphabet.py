"""How vocabularies spell bytes and spaces."""

SPACE_MARK = "▁"

# GPT-2's alphabet: a printable byte stands for itself, and the others take the code points from 256 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_ALPHABET = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}
_FROM_ALPHABET = {letter: byte for byte, letter in _TO_ALPHABET.items()}


def to_alphabet(data: bytes) -> str:
    return data.decode("latin-1").translate(_TO_ALPHABET)


def from_alphabet(token: str) -> bytes:
    try:
        return token.translate(_FROM_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:  # a token that was added as plain text
        return token.encode()
