"""Short names for the published models of our families."""

from dataclasses import dataclass

from mlx_run.app.system.settings import default_model
from mlx_run.home import home, make_private


@dataclass(frozen=True)
class CatalogModel:
    name: str
    ref: str
    description: str
    download_bytes: int
    needed_bytes: int
    """An estimate: the repacked weights, and the cache of a short chat."""
    chats: bool


def _model(
    name: str, ref: str, description: str, download_gb: float, needed_gb: float, chats: bool = True
) -> CatalogModel:
    return CatalogModel(name, ref, description, round(download_gb * 1e9), round(needed_gb * 1e9), chats)


STARTER = _model("starter", "HuggingFaceTB/SmolLM2-360M-Instruct", "SmolLM2 360M: tiny, for a first try", 0.73, 0.8)
CATALOG = (
    STARTER,
    _model(
        "starcoder",
        "mradermacher/starcoderbase-1b-GGUF/starcoderbase-1b.Q4_K_M.gguf",
        "StarCoderBase 1B: completes and fills in code; no chat",
        0.79,
        1.0,
        chats=False,
    ),
    _model("qwen3-1.7b", "unsloth/Qwen3-1.7B-GGUF/Qwen3-1.7B-Q4_K_M.gguf", "Qwen3 1.7B: quick, reasons", 1.11, 1.6),
    _model("qwen3", "Qwen/Qwen3-4B-GGUF/Qwen3-4B-Q4_K_M.gguf", "Qwen3 4B: reasons and calls tools", 2.50, 3.2),
    _model("qwen3.5-2b", "unsloth/Qwen3.5-2B-GGUF/Qwen3.5-2B-Q4_K_M.gguf", "Qwen3.5 2B: quick", 1.28, 1.5),
    _model(
        "qwen3.5-4b", "unsloth/Qwen3.5-4B-GGUF/Qwen3.5-4B-Q4_K_M.gguf", "Qwen3.5 4B: reasons and calls tools", 2.74, 3.1
    ),
    _model(
        "qwen3.5-9b", "unsloth/Qwen3.5-9B-GGUF/Qwen3.5-9B-Q4_K_M.gguf", "Qwen3.5 9B: reasons and calls tools", 5.68, 6.3
    ),
    _model(
        "qwen3.5-35b",
        "unsloth/Qwen3.5-35B-A3B-GGUF/Qwen3.5-35B-A3B-Q4_K_M.gguf",
        "Qwen3.5 35B (3B active): reasons, codes and calls tools",
        22.0,
        23.7,
    ),
    _model(
        "gemma4-e4b", "unsloth/gemma-4-E4B-it-GGUF/gemma-4-E4B-it-Q4_K_M.gguf", "Gemma 4 E4B: many languages", 4.98, 5.5
    ),
    _model(
        "gemma4-26b",
        "unsloth/gemma-4-26B-A4B-it-GGUF/gemma-4-26B-A4B-it-UD-Q4_K_M.gguf",
        "Gemma 4 26B (4B active): many languages, calls tools",
        16.9,
        18.2,
    ),
    _model(
        "gpt-oss-20b",
        "ggml-org/gpt-oss-20b-GGUF/gpt-oss-20b-MXFP4.gguf",
        "gpt-oss 20B (3.6B active): reasons, codes and calls tools",
        12.1,
        12.4,
    ),
    _model(
        "phi3",
        "bartowski/Phi-3.5-mini-instruct-GGUF/Phi-3.5-mini-instruct-Q4_K_M.gguf",
        "Phi-3.5-mini, 3.8B: general chat",
        2.39,
        3.6,
    ),
    _model("phi3-small", "microsoft/Phi-3-small-8k-instruct", "Phi-3-small, 7B: general chat, unquantised", 14.8, 15.1),
    _model(
        "glm-4.7-flash",
        "unsloth/GLM-4.7-Flash-GGUF/GLM-4.7-Flash-Q4_K_M.gguf",
        "GLM-4.7-Flash, 30B (3B active): reasons, codes and calls tools",
        18.3,
        20.0,
    ),
    _model(
        "phi3.5-moe",
        "bartowski/Phi-3.5-MoE-instruct-GGUF/Phi-3.5-MoE-instruct-Q4_K_M.gguf",
        "Phi-3.5-MoE, 42B (6.6B active): general chat",
        25.3,
        27.5,
    ),
)

_SUGGESTED = ("qwen3.5-35b", "gemma4-26b", "gpt-oss-20b", "qwen3.5-9b", "qwen3.5-4b", "qwen3.5-2b")
_COMFORTABLE_SHARE = 0.8


def catalog_model(name: str) -> CatalogModel | None:
    return next((model for model in CATALOG if model.name == name.lower()), None)


def suggestion() -> CatalogModel | None:
    """The best model for general use that leaves this machine room for a long chat."""
    from mlx_run.app.system.memory import memory_limit

    room = _COMFORTABLE_SHARE * memory_limit()
    return next((model for model in map(catalog_model, _SUGGESTED) if model and model.needed_bytes <= room), None)


def first_run_advice() -> str | None:
    """A line that suggests a better model than the starter. It is given once, and not to one who chose a default."""
    given = home() / "starter-advice-given"
    if given.exists() or default_model() or not (better := suggestion()):
        return None
    try:
        make_private(home())
        given.touch()
    except OSError:
        return None  # It could not be given only once.

    from mlx_run.app.system.memory import format_bytes

    return (
        f"This is the small starter model. {better.name} answers far better and fits this machine: "
        f"`mlx-run default {better.name}` switches to it (a download of {format_bytes(better.download_bytes)})."
    )
