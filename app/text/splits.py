"""How each byte-level vocabulary cuts text into words, by its GGUF name (`tokenizer.ggml.pre`)."""

from dataclasses import dataclass

from mlx_run.errors import UnsupportedError

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"  # not tiktoken's possessive form, which matches any run of digits here
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Applied in order; each cuts the pieces that the one before left."""
    ignore_merges: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    add_bos: bool = False
    """For a file that does not say."""
    composes: bool = False
    """Text is put into Unicode's NFC first."""


CL100K = Splitting((_words(_THREE_DIGITS),), ignore_merges=True)

_SPLITTINGS = {
    "default": Splitting((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2 phi-2 mpt olmo jais mellum": Splitting((_GPT2,)),
    "starcoder refact smollm command-r codeshell exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": Splitting(CL100K.patterns, ignore_merges=True, add_bos=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting(CL100K.patterns),
    "glm4": CL100K,
    "qwen2 deepseek-r1-qwen": Splitting((_words(_DIGIT),), composes=True),
    "stablelm2 megrez": Splitting((_words(_DIGIT),)),
    "gpt-4o llama4": Splitting((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "tekken pixtral": Splitting((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True),
}


def splitting_named(name: str) -> Splitting:
    for names, splitting in _SPLITTINGS.items():
        if name in names.split():
            return splitting
    raise UnsupportedError(
        f"This file's pre-tokenizer, {name!r:.60}, is not one that mlx-run knows. Use the model's safetensors form."
    )
