"""How each byte-level vocabulary cuts text into words, by its GGUF name (`tokenizer.ggml.pre`)."""

from collections.abc import Mapping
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
_PUNCTUATION = r"\p{P}\$\+<=>\^~\|"
_DIGIT_TRIPLES = "[0-9][0-9][0-9]"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"  # noqa: RUF001
_DEEPSEEK_EASTERN = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# DeepSeek lists its letters one by one. They are the cased ones, but for these blocks.
_DEEPSEEK_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10C7}-\x{10FF}\x{1C89}\x{1C8A}\x{2CF4}-\x{A63F}\x{A78F}-\x{AB6F}"
    r"\x{104FC}-\x{10C7F}\x{10CF3}-\x{1189F}\x{118E0}-\x{1E8FF}]]"
)
_DEEPSEEK_SIGN = r"[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]"
_DEEPSEEK_3 = (
    _THREE_DIGITS,
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _words(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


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
    "default": Splitting((f"[{_PUNCTUATION}]+", _GPT2, r"\p{N}+", _DIGIT_TRIPLES)),
    "falcon": Splitting((f"[{_PUNCTUATION}`]+", _GPT2, _DIGIT_TRIPLES)),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_EASTERN, _DIGIT)),
    "deepseek-llm": Splitting(
        (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTER}+", rf"\s?{_DEEPSEEK_SIGN}+", r"\s+$", _DEEPSEEK_EASTERN, r"\p{N}+")
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK_3),
    "seed-coder": Splitting((_words(_DIGIT).replace(r"+[\r\n]*|", "+|"),), composes=True),
    "bailingmoe bailingmoe2": Splitting((_words(_DIGIT).replace(r"\s*[\r\n]+", r"\s*[\r\n]"),)),
    "gpt-2 phi-2 mpt olmo jais mellum gigachat a.x-4.0 trillion granite-docling": Splitting((_GPT2,)),
    "starcoder refact smollm command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting(
        CL100K.patterns, ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting(CL100K.patterns),
    "glm4": CL100K,
    "qwen2 deepseek-r1-qwen kormo": Splitting((_words(_DIGIT),), composes=True),
    "qwen35": Splitting((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "stablelm2 megrez hunyuan solar-open": Splitting((_words(_DIGIT),)),
    "gpt-4o llama4 minimax-m2": Splitting((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "tekken pixtral": Splitting((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True),
}

# Early files name no pre-tokenizer, and Ollama's say "default". A token that only one maker has at that id tells which
# it is, or else the architecture does.
_TELLING_TOKENS = {
    ("<|begin_of_text|>", 128000): "llama-bpe",
    ("<|endoftext|>", 151643): "qwen2",
    ("<\uff5cbegin▁of▁sentence\uff5c>", 32013): "deepseek-coder",
    ("<\uff5cbegin▁of▁sentence\uff5c>", 100000): "deepseek-llm",
    (">>TITLE<<", 0): "falcon",
    ("[INST]", 3): "tekken",
}
_BY_ARCHITECTURE = {
    "starcoder starcoder2": "starcoder",
    "gptoss gpt-oss": "gpt-4o",
    "mistral3": "tekken",
    "qwen2 qwen2moe qwen3 qwen3moe qwen3next": "qwen2",
    "qwen35 qwen35moe": "qwen35",
    "glm4moe glm4moelite": "glm4",
    "lfm2": "lfm2",
}


def unnamed_splitting(vocabulary: Mapping[str, int], architecture: object) -> str:
    told = [name for (token, place), name in _TELLING_TOKENS.items() if vocabulary.get(token) == place]
    told += [name for architectures, name in _BY_ARCHITECTURE.items() if architecture in architectures.split()]
    return told[0] if told else "default"


def splitting_named(name: str) -> Splitting:
    for names, splitting in _SPLITTINGS.items():
        if name in names.split():
            return splitting
    raise UnsupportedError(
        f"This file's pre-tokenizer, {name!r:.60}, is not one that mlx-run knows. Use the model's safetensors form."
    )
