"""The language model of a checkpoint that also sees or hears."""

import re
from dataclasses import replace

from mlx_run.quant.files.checkpoint import Checkpoint

WRAPPERS = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified", "mistral3")
# Ollama's files keep transformers' names for the parts of a tower that its converter does not know.
_TOWER = re.compile(
    r"(model\.)?(v|a|mm|visual|(vision|audio)_(tower|embedder)|embed_(vision|audio)|multi_modal_projector)\."
)
_TEXT_PREFIX = re.compile(r"^(?:(model\.)language_model\.|language_model\.)")


def text_model(checkpoint: Checkpoint) -> Checkpoint:
    """Without the towers, and with the names and settings that it would have alone."""
    metadata, tensors = checkpoint.metadata, checkpoint.tensors.items()
    kept = {_TEXT_PREFIX.sub(r"\1", name): each for name, each in tensors if not _TOWER.match(name)}
    if metadata.get("model_type") in WRAPPERS and isinstance(text := metadata.get("text_config"), dict):
        metadata = {name: value for name, value in metadata.items() if name not in ("text_config", "architectures")}
        metadata |= text
        if kept:  # the two levels may disagree, and each has its own default
            metadata["tie_word_embeddings"] = "lm_head.weight" not in kept
    return replace(checkpoint, metadata=metadata, tensors=kept)
