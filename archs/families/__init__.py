"""One module a family. Each has a `Settings` class and `build(settings, binder)`."""

from typing import NamedTuple


class Family(NamedTuple):
    module: str
    model_types: tuple[str, ...]
    """As config.json names it."""
    architectures: tuple[str, ...]
    """As GGUF names it."""


FAMILIES = (
    Family("llama", ("llama", "mistral"), ("llama",)),
    Family("granitemoe", ("granitemoe",), ("granitemoe",)),
    Family("phi3", ("phi3",), ("phi3",)),
    Family("phimoe", ("phimoe",), ("phimoe",)),
    Family("phi3small", ("phi3small",), ()),
    Family("starcoder", ("gpt_bigcode",), ("starcoder",)),
    Family("glm", ("glm4_moe_lite",), ("deepseek2", "glm4moelite")),
    Family("qwen2", ("qwen2",), ("qwen2",)),
    Family("qwen3", ("qwen3",), ("qwen3",)),
    Family("qwen3moe", ("qwen3_moe",), ("qwen3moe",)),
)
