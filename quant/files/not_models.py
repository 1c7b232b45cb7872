"""Files that people mistake for models."""

from pathlib import Path

from mlx_run.errors import ModelFileError

_OLD_GGML = "is in the old GGML format, which GGUF replaced; get a GGUF file of the model"
_WEB_PAGE = "is an HTML page, not a model; download it again from the file's direct link"
_PICKLE = "is a PyTorch pickle or a zip archive, which mlx-run never opens; get the model as safetensors or GGUF"
_DIAGNOSES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
    b"<!doctype": _WEB_PAGE,
    b"<html": _WEB_PAGE,
    b"pk\x03\x04": _PICKLE,
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg", b"algg"), _OLD_GGML),
}


def refuse_impostor(path: Path) -> None:
    """Raise if a file that could not be parsed is something else that we can name."""
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        raise ModelFileError(f"{path.name} is empty; download it again.")
    for magic, diagnosis in _DIAGNOSES.items():
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(magic):
            raise ModelFileError(f"{path.name} {diagnosis}.")
