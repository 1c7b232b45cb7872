"""Which module in `families` runs which models."""

from typing import NamedTuple


class Family(NamedTuple):
    module: str
    model_types: tuple[str, ...]
    """As config.json names it."""
    architectures: tuple[str, ...]
    """As GGUF names it."""
    gguf_key: str | None = None
    """One that must be set, to tell it from a later family of the same architecture."""
    fits_float16: bool = True
    """False if trained models' activations pass its range."""


FAMILIES = (
    Family("mixtral", ("mixtral",), ("llama",), "expert_count"),
    Family("llama", ("llama", "mistral", "ministral"), ("llama",)),
    Family("mistral3", ("ministral3",), ("mistral3",)),
    Family("granite", ("granite",), ("granite",)),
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
    Family("glm4moe", ("glm4_moe",), ("glm4moe",)),
    Family("lfm2", ("lfm2",), ("lfm2",)),
)
