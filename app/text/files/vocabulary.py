"""Builds the two kinds of BPE, byte-level and SentencePiece, from bare lists of tokens."""

from collections.abc import Iterable

from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

from mlx_run.app.text.alphabet import SPACE_MARK
from mlx_run.app.text.files.splits import Splitting

Merges = list[tuple[str, str]]


def numbered(tokens: list[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens)), strict=True))


def every_split(wholes: Iterable[str], vocabulary: dict[str, int]) -> Merges:
    """The merges of a vocabulary that stores only ranks: each way to make each of `wholes`, in their order."""
    return [
        (left, right)
        for whole in wholes
        for cut in range(1, len(whole))
        if (left := whole[:cut]) in vocabulary and (right := whole[cut:]) in vocabulary
    ]


def byte_level(vocabulary: dict[str, int], merges: Merges, splitting: Splitting) -> Backend:
    backend = Backend(models.BPE(vocabulary, merges, ignore_merges=splitting.ignore_merges))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(vocabulary: dict[str, int], merges: Merges, *, unknown: str | None, add_space: bool) -> Backend:
    backend = Backend(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE_MARK)] if add_space else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
    unprefix = [decoders.Strip(" ", 1, 0)] if add_space else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), *unprefix]
    )
    return backend
