"""Ollama's store, and the layers beside a model's weights that say how Ollama runs it."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_run.app.exchange.options import OPTIONS, read_options
from mlx_run.app.library.files import distinct, expand, files_under, read_object
from mlx_run.errors import Error, UnsupportedError

if TYPE_CHECKING:
    from mlx_run.quant.files.checkpoint import Checkpoint

FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")

_MAX_LAYER_BYTES = 2**20
# Ollama's own, where the model sets none.
_PARAMETERS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0, "repeat_last_n": 64}
_NEUTRAL = {"mirostat": 0, "typical_p": 1, "tfs_z": 1}
# The formats that Ollama has in its code, by the names of its renderers: our template, and a setting for it.
_RENDERERS = {
    "qwen3.5": ("qwen", ""),
    "qwen3-coder": ("qwen", "reasons = false"),
    "gemma4-small": ("gemma4", ""),
    "gemma4-large": ("gemma4", "large = true"),
    "glm-4.7": ("glm", ""),
    "lfm2": ("lfm2", ""),
    "lfm2-thinking": ("lfm2", ""),
}
_GEMMA4_SMALL_WIDTH = 2560
_TEMPLATE = "tokenizer.chat_template"
_PLAIN_TEXT = "{% for message in messages %}{{ message.content ~ '\\n\\n' }}{% endfor %}"


def models() -> Iterator[tuple[str, Path, Path]]:
    """Each one's name, GGUF file and manifest, which is manifests/HOST/NAMESPACE/MODEL/TAG."""
    for root in distinct(expand(root) for root in (os.environ.get("OLLAMA_MODELS"), *FOLDERS) if root):
        for file in files_under(root / "manifests"):
            model, _, tag = file.removeprefix("registry.ollama.ai/").removeprefix("library/").rpartition("/")
            if weights := _layers(manifest := root / "manifests" / file, root / "blobs").get("model"):
                yield f"{model}:{tag}", weights, manifest


def with_layers(checkpoint: "Checkpoint", manifest: Path) -> "Checkpoint":
    """As if the GGUF file had the model's template, messages and parameters among its own keys."""
    layers = _layers(manifest, checkpoint.path.parent)
    try:
        if "adapter" in layers:
            raise UnsupportedError("it has a LoRA adapter")
        texts = {
            kind: _read(layers[kind])
            for kind in layers.keys() & {"config", "template", "prompt", "system", "messages", "params"}
        }
        keys = _templates(texts, checkpoint.metadata) | _parameters(json.loads(texts.get("params", "{}")) or {})
    except (Error, OSError, ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
        cause = str(error).rstrip(".") if isinstance(error, Error) else "one of its layers is missing or damaged"
        raise UnsupportedError(
            f"This model cannot run as it does in Ollama: {cause}. Its weights alone run with -m {checkpoint.path}"
        ) from None
    ollamas = {key: value for key, value in checkpoint.metadata.items() if key != f"{_TEMPLATE}.tool_use"}
    return replace(checkpoint, metadata=_DEFAULTS | ollamas | keys)


def _layers(manifest: Path, blobs: Path) -> dict[str, Path]:
    listed = read_object(manifest)
    layers = listed["layers"] if isinstance(listed.get("layers"), list) else []
    found = {}
    for layer in (listed.get("config"), *layers):
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
                kind = kind.removeprefix("application/vnd.ollama.image.") if layer in layers else "config"
                found[kind] = blobs / digest.replace(":", "-")
    return found


def _read(layer: Path) -> str:
    if layer.stat().st_size > _MAX_LAYER_BYTES:
        raise UnsupportedError(f"one of its layers of text is over {_MAX_LAYER_BYTES >> 20} MiB")
    return layer.read_bytes().decode()


def _templates(texts: dict[str, str], metadata: dict[str, Any]) -> dict[str, str]:
    from mlx_run.app.text.prompts.go_template import jinja_from_go, literal

    go, own = texts.get("template") or texts.get("prompt", ""), metadata.get(_TEMPLATE)
    if renderer := json.loads(texts.get("config", "{}")).get("renderer"):
        templates = {_TEMPLATE: own or _built_in(renderer, metadata)}
    elif re.fullmatch(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*", go):  # what a model without a template is given
        templates = {_TEMPLATE: own}
    else:
        templates = {_TEMPLATE: jinja_from_go(go)}
    if not (renderer is None and ".Tools" in go) and (for_tools := metadata.get(f"{_TEMPLATE}.tool_use") or own):
        templates[f"{_TEMPLATE}.tool_use"] = for_tools

    system = [{"role": "system", "content": texts["system"]}] if texts.get("system") else []
    said = json.loads(texts.get("messages", "[]")) or []
    examples = [{"role": str(each["role"]), "content": str(each["content"])} for each in said]
    if not (system or examples):
        return {key: template for key, template in templates.items() if template}
    # A conversation's own system message replaces the model's.
    opening = (
        f"{{%- set messages = messages[:1] + {literal(examples)} + messages[1:] if messages[0].role == 'system' "
        f"else {literal(system + examples)} + messages %}}"
    )
    return {key: opening + (template or _PLAIN_TEXT) for key, template in templates.items()}


def _built_in(renderer: str, metadata: dict[str, Any]) -> str:
    from mlx_run.app.text.prompts.go_template import template_file

    if renderer == "gemma4":
        renderer += "-large" if metadata.get("gemma4.embedding_length", 0) > _GEMMA4_SMALL_WIDTH else "-small"
    if renderer not in _RENDERERS:
        raise UnsupportedError(f"its chat format is Ollama's built-in renderer {renderer!r:.40}, which mlx-run lacks")
    name, setting = _RENDERERS[renderer]
    return f"{{%- set {setting} -%}}" * bool(setting) + template_file(name)


def _parameters(stated: dict[str, Any]) -> dict[str, Any]:
    """Those that only tune Ollama's runner, such as num_gpu, are passed over."""
    for name, neutral in _NEUTRAL.items():
        if stated.get(name, neutral) != neutral:
            raise UnsupportedError(f"it samples with {name}, which mlx-run lacks")
    limit = stated.get("num_predict", 0)
    options = read_options(stated | {"max_tokens": limit if limit > 0 else None})
    keys = {f"general.sampling.{OPTIONS[name].gguf_key or name}": value for name, value in options.items()}
    return keys | ({"general.default_context": int(stated["num_ctx"])} if "num_ctx" in stated else {})


_DEFAULTS = _parameters(_PARAMETERS)
