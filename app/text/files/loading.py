"""Finds a checkpoint's tokenizer."""

from functools import lru_cache

from mlx_run.app.text.files.from_folder import folder_templates, tokenizer_from_folder
from mlx_run.app.text.files.from_gguf import gguf_templates, tokenizer_from_gguf
from mlx_run.app.text.prompts.chat_template import ChatTemplate
from mlx_run.app.text.reasons import one_line
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import Error, ModelFileError
from mlx_run.quant.files.checkpoint import Checkpoint


def templates_of(checkpoint: Checkpoint) -> dict[str, str]:
    """Without the cost of building the tokenizer."""
    try:
        templates = gguf_templates(checkpoint.metadata) if checkpoint.is_gguf else folder_templates(checkpoint.path)
    except (ValueError, TypeError, KeyError, OSError):  # loading the model names the damage
        return {}
    return templates if "default" in templates else {}


@lru_cache(64)
def abilities(*templates: tuple[str, str]) -> tuple[bool, bool]:
    """Whether a model with these templates takes tools, and whether it reasons."""
    template = ChatTemplate(dict(templates))
    try:
        return (template.takes_tools, template.dialect.reasons) if templates else (False, False)
    except Error:
        return False, False


def tokenizer_for(checkpoint: Checkpoint) -> Tokenizer:
    try:
        if checkpoint.is_gguf:
            return tokenizer_from_gguf(checkpoint.metadata)
        return tokenizer_from_folder(checkpoint.path, checkpoint.metadata)
    except Error:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(str(error))
        raise ModelFileError(f"The tokenizer of {checkpoint.path} is damaged ({cause}). Download it again.") from error
