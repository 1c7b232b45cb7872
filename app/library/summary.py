"""What a model is and what it needs, from its headers alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from mlx_run.app.exchange.options import default_context
from mlx_run.app.library.resolve import Ref, resolve
from mlx_run.app.system import memory
from mlx_run.app.system.planning import fitted
from mlx_run.app.text.files.loading import abilities, templates_of
from mlx_run.archs.load.blueprint import Blueprint, family_name, fits_float16, plan
from mlx_run.archs.load.towers import text_model
from mlx_run.archs.ops.devices import choose_ops, dtype_name
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.tensors import Tensor
from mlx_run.quant.forms import DENSE
from mlx_run.quant.repack.filling import Planner

# GGUF's `general.file_type`, for the recipes that mix types. Any other file is named after its main type.
MIXED_RECIPES = {11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M"}
MIXED_RECIPES |= {10: "Q2_K", 21: "Q2_K_S", 22: "IQ3_XS", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M"}


@dataclass(frozen=True)
class TensorType:
    kind: str
    count: int
    file_bytes: int
    form: str
    packed_bytes: int


@dataclass(frozen=True)
class Summary:
    family: str
    quantisation: str
    templates: dict[str, str]
    parameters: int
    file_bytes: int
    weight_bytes: int
    context_length: int
    default_context: int
    settings: dict[str, Any]
    tensor_types: list[TensorType]
    cache_bytes: Callable[[int], int]

    @property
    def chats(self) -> bool:
        return bool(self.templates)

    @property
    def takes_tools(self) -> bool:
        return abilities(*self.templates.items())[0]

    @property
    def reasons(self) -> bool:
        return abilities(*self.templates.items())[1]

    @property
    def needed_bytes(self) -> int:
        return memory.needed_bytes(self.weight_bytes, self.cache_bytes, self.context_length)


def summarise(ref: Ref, *, dtype: str | None = None, quantize: int | None = None, may_race: bool = False) -> Summary:
    checkpoint = resolve(ref, download=False).open()
    ops = choose_ops(dtype, fits_float16(checkpoint), may_race)
    blueprint = plan(checkpoint, ops, quantize)
    blueprint = fitted(blueprint, memory.memory_limit(), blueprint.context_length)
    settings = asdict(blueprint.config) if isinstance(blueprint, Blueprint) else checkpoint.metadata
    text = text_model(checkpoint)
    return Summary(
        family=family_name(checkpoint),
        quantisation=_quantisation(text),
        templates=templates_of(checkpoint),
        parameters=blueprint.parameters,
        file_bytes=sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        weight_bytes=blueprint.weight_bytes,
        context_length=blueprint.context_length,
        default_context=default_context(checkpoint, blueprint.context_length),
        settings={name: value for name, value in settings.items() if value is not None},
        tensor_types=_tensor_types(
            text, Planner(ops, quantize, isinstance(blueprint, Blueprint) and blueprint.compact)
        ),
        cache_bytes=blueprint.cache_bytes,
    )


def _quantisation(checkpoint: Checkpoint) -> str:
    weights: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        weights[tensor.type.name] += math.prod(tensor.shape)
    file_type = checkpoint.metadata.get("general.file_type")
    return (isinstance(file_type, int) and MIXED_RECIPES.get(file_type)) or weights.most_common(1)[0][0]


def _tensor_types(checkpoint: Checkpoint, planner: Planner) -> list[TensorType]:
    groups: dict[tuple[str, str, float], list[Tensor]] = defaultdict(list)
    for tensor in checkpoint.tensors.values():
        groups[tensor.type.name, *_destination(tensor, planner)].append(tensor)
    types = [
        TensorType(
            kind,
            len(tensors),
            sum(tensor.nbytes for tensor in tensors),
            form,
            int(sum(math.prod(tensor.shape) for tensor in tensors) * bits / 8),
        )
        for (kind, form, bits), tensors in groups.items()
    ]
    return sorted(types, key=lambda each: -each.file_bytes)


def _destination(tensor: Tensor, planner: Planner) -> tuple[str, float]:
    """What a tensor is repacked to, and its bits per weight there."""
    if len(tensor.shape) < 2 or tensor.type.form is None:
        return "float32", 32
    form, dtype = planner.form_of(tensor.type, tensor.columns), planner.products.dtype
    if form == DENSE:
        return dtype_name(dtype), 8 * dtype.size
    return str(form), 8 * form.row_bytes(tensor.columns, dtype) / tensor.columns
