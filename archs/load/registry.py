"""Which module in `families` runs which models."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from mlx_run.archs.load.gguf_keys import gguf_number
from mlx_run.quant.files.checkpoint import Checkpoint


class Family(NamedTuple):
    module: str
    model_types: tuple[str, ...]
    """As config.json names it."""
    architectures: tuple[str, ...]
    """As GGUF names it."""
    takes: Callable[[Checkpoint], bool] = lambda checkpoint: True
    """Of the models with those names. The others go to a later family, or to mlx-lm."""
    fits_float16: bool = True
    """False if trained models' activations pass its range."""

    @property
    def code(self) -> ModuleType:
        return import_module(f"mlx_run.archs.families.{self.module}")


def _has_experts(checkpoint: Checkpoint) -> bool:
    return not checkpoint.is_gguf or gguf_number(checkpoint, "expert_count") > 0


def _has_one_group(checkpoint: Checkpoint) -> bool:
    """Of experts, as in every published model. mlx-lm runs a folder that has more."""
    return checkpoint.metadata.get("n_group") in (None, 0, 1)


def _is_dense_granite(checkpoint: Checkpoint) -> bool:
    """Granite 4 has one type for its plain models and for those with Mamba layers or experts."""
    settings = checkpoint.metadata
    kinds = str(settings.get("layer_types") or "mamba")
    is_plain = "mamba" not in kinds and "linear" not in kinds and settings.get("position_embedding_type") == "rope"
    return settings.get("model_type") != "granitemoehybrid" or (is_plain and not settings.get("num_local_experts"))


FAMILIES = (
    Family("mixtral", ("mixtral",), ("llama",), _has_experts),
    Family("llama", ("llama", "mistral", "ministral"), ("llama",)),
    Family("mistral3", ("ministral3",), ("mistral3",)),
    Family("granite", ("granite", "granitemoehybrid"), ("granite",), _is_dense_granite),
    Family("granitemoe", ("granitemoe",), ("granitemoe",)),
    Family("phi3", ("phi3",), ("phi3",)),
    Family("phimoe", ("phimoe",), ("phimoe",)),
    Family("phi3small", ("phi3small",), ()),
    Family("starcoder", ("gpt_bigcode",), ("starcoder",)),
    Family("glm", ("glm4_moe_lite",), ("deepseek2", "glm4moelite")),
    Family("qwen2", ("qwen2",), ("qwen2",)),
    Family("qwen3", ("qwen3",), ("qwen3",)),
    Family("qwen3moe", ("qwen3_moe",), ("qwen3moe",)),
    Family("qwen35", ("qwen3_5", "qwen3_5_text"), ("qwen35",)),
    Family("qwen35moe", ("qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), ("qwen35moe", "qwen3next")),
    Family("gemma3", ("gemma3_text", "gemma3"), ("gemma3",), fits_float16=False),
    Family("gemma4", ("gemma4_text", "gemma4", "gemma4_unified_text"), ("gemma4",), fits_float16=False),
    Family("gptoss", ("gpt_oss",), ("gpt-oss", "gptoss"), fits_float16=False),
    Family("glm4moe", ("glm4_moe",), ("glm4moe",), _has_one_group),
    Family("lfm2", ("lfm2",), ("lfm2",), lambda checkpoint: not checkpoint.metadata.get("conv_bias")),
)
