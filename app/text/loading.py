"""Finds a checkpoint's tokenizer."""

from mlx_run.app.text.from_folder import folder_templates, tokenizer_from_folder
from mlx_run.app.text.from_gguf import tokenizer_from_gguf
from mlx_run.app.text.reasons import one_line
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import Error, ModelFileError
from mlx_run.quant.files.checkpoint import Checkpoint


def has_template(checkpoint: Checkpoint) -> bool:
    """Without the cost of building the tokenizer."""
    if checkpoint.is_gguf:
        return bool(checkpoint.metadata.get("tokenizer.chat_template"))
    try:
        return "default" in folder_templates(checkpoint.path)
    except (ValueError, TypeError, KeyError, OSError):  # loading the model names the damage
        return False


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
