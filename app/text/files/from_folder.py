"""The tokenizer in a Hugging Face folder: tokenizer.json, the older files that it replaced, or Phi-3-small's own."""

import os
from binascii import a2b_base64
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from mlx_run.app.text.alphabet import to_alphabet
from mlx_run.app.text.files.splits import CL100K
from mlx_run.app.text.files.vocabulary import byte_level, every_split, numbered
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import ModelFileError
from mlx_run.quant.files.checkpoint import read_json

_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
_OLDER_FILES = (("tokenizer.model",), ("vocab.json", "merges.txt"))

_PHI3_SMALL_SIZE = 100352
_PHI3_SMALL_CONTROLS = {
    100257: "endoftext",
    100258: "fim_prefix",
    100259: "fim_middle",
    100260: "fim_suffix",
    100261: "system",
    100262: "user",
    100263: "assistant",
    100266: "end",
    100276: "endofprompt",
}


def tokenizer_from_folder(folder: Path, model_config: Mapping[str, Any]) -> Tokenizer:
    config = _optional_json(folder / "tokenizer_config.json")
    if (folder / "tokenizer.json").is_file():
        backend = _from_json(folder / "tokenizer.json", config)
    elif (folder / "cl100k_base.tiktoken").is_file():
        backend = _from_tiktoken(folder / "cl100k_base.tiktoken")
    elif any(all((folder / name).is_file() for name in names) for names in _OLDER_FILES):
        backend = _through_transformers(folder)
    else:
        raise ModelFileError(f"{folder} has no tokenizer.json. Copy it there from the model's repository.")

    named = _named_tokens(_optional_json(folder / "special_tokens_map.json")) | _named_tokens(config)
    automatic_bos = _post_processor_bos(backend)
    if bos := automatic_bos or _spelling(backend, model_config.get("bos_token_id")):
        named.setdefault("bos_token", bos)
    # Gemma needs its BOS, which some of its folders do not ask for.
    add_bos = str(model_config.get("model_type")).startswith("gemma") or config.get("add_bos_token")
    sources = (model_config, model_config.get("text_config") or {}, _optional_json(folder / "generation_config.json"))
    return Tokenizer(
        backend,
        named_tokens=named,
        add_bos=bool(automatic_bos if add_bos is None else add_bos),
        stop_ids=[token for source in sources for token in _ids(source.get("eos_token_id"))],
        templates=_templates(folder, config),
    )


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _from_json(path: Path, config: Mapping[str, Any]) -> Backend:
    try:
        text = path.read_text("utf-8-sig")
        with _panics_as_errors():
            backend: Backend = Backend.from_str(text)
            backend.no_padding()
            backend.no_truncation()
            backend.encode("A trial: 1 café.\n")  # some faults show only in use
    except Exception:
        read_json(path)  # names the cause, if it is the file and not its meaning
        raise
    # Fine-tunes often list their new tokens only here.
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    for token_id, token in listed:
        if backend.id_to_token(int(token_id)) is None and int(token_id) == backend.get_vocab_size():
            backend.add_tokens([AddedToken(token["content"], **{flag: token.get(flag, False) for flag in _FLAGS})])
    return backend


@contextmanager
def _panics_as_errors() -> Iterator[None]:
    """Rust reports a panic on standard error by itself, and then raises what is no `Exception`."""
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # the class cannot be imported
            raise
        raise ValueError(f"tokenizer.json cannot be used: {error}") from None
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _through_transformers(folder: Path) -> Backend:
    """The older files leave much unsaid that only their tokenizer's class knows. This import takes a second."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    backend: Backend = tokenizer.backend_tokenizer
    return backend


def _from_tiktoken(path: Path) -> Backend:
    fields = path.read_bytes().split()
    if fields[1::2] != [b"%d" % rank for rank in range(len(fields) // 2)] or len(fields) < 512:
        raise ValueError(f"{path.name} is not a list of tokens in order of rank")
    tokens = [to_alphabet(a2b_base64(token)) for token in fields[::2]]
    controls = [
        f"<|{_PHI3_SMALL_CONTROLS.get(token, f'dummy_{token}')}|>" for token in range(len(tokens), _PHI3_SMALL_SIZE)
    ]
    vocabulary = numbered(tokens + controls)
    backend = byte_level(vocabulary, every_split(tokens, vocabulary), CL100K)
    backend.add_special_tokens(controls)
    return backend


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named = {name: config.get(name) for name in _NAMES}
    return {name: token["content"] if isinstance(token, dict) else token for name, token in named.items() if token}


def _post_processor_bos(backend: Backend) -> str | None:
    encoding = backend.encode("a", add_special_tokens=True)
    return _spelling(backend, encoding.ids[0]) if encoding.special_tokens_mask[:2] == [1, 0] else None


def _spelling(backend: Backend, token: object) -> str | None:
    return backend.id_to_token(token) if isinstance(token, int) and token >= 0 else None


def _ids(setting: object) -> list[int]:
    return [token for token in (setting if isinstance(setting, list) else [setting]) if isinstance(token, int)]


def folder_templates(folder: Path) -> dict[str, str]:
    return _templates(folder, _optional_json(folder / "tokenizer_config.json"))


def _templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """As in transformers, template files win over the setting."""
    setting = config.get("chat_template") or _optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(setting, list):
        setting = {entry["name"]: entry["template"] for entry in setting}
    templates: dict[str, Any] = dict(setting) if isinstance(setting, dict) else {"default": setting}
    for name, file in ("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja"):
        if (folder / file).is_file():
            templates[name] = (folder / file).read_text("utf-8-sig")
    return {name: templates[name] for name in ("default", "tool_use") if templates.get(name)}
