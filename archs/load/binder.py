"""Matching the tensors that a family asks for with those that a checkpoint has."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mlx_run.archs.load.gguf_keys import ROPE_TENSORS
from mlx_run.archs.ops.plain import Ops
from mlx_run.errors import ModelFileError
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.matrices import Matrix, Rows
from mlx_run.quant.files.stored_types import F16
from mlx_run.quant.files.tensors import Bytes, Tensor
from mlx_run.quant.repack.filling import Planner

NAMES_SHOWN = 6

_STRAY = re.compile(r".*\.rotary_emb\.inv_freq|" + "|".join(map(re.escape, ROPE_TENSORS)))


class Name(NamedTuple):
    """A module's name in safetensors and in GGUF. `a|b` gives alternatives; the first is the one that MLX saves."""

    safetensors: str
    gguf: str = ""

    def numbered(self, number: int) -> "Name":
        return Name(self.safetensors.format(number), self.gguf.format(number))


class Layout(NamedTuple):
    """What is particular about a parameter in an MLX folder."""

    unquantised: bool = False
    float32: bool = False
    shape: tuple[int, ...] | None = None
    """Set for a small matrix that is never quantised, and may have axes of length 1."""
    column_blocks: Rows | None = None
    """If its columns lie in equal blocks that are saved in another order: the place of each in the source."""


@dataclass
class Ledger:
    """What a family asked for."""

    bound: dict[str, Matrix] = field(default_factory=dict)
    """Every parameter, under the name and in the layout that an MLX folder gives it."""
    layouts: dict[Matrix, Layout] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    missing: dict[str, tuple[int, ...]] = field(default_factory=dict)
    misshapen: list[str] = field(default_factory=list)
    draft_head: "Ledger | None" = None
    """Apart, because a model runs without it."""

    def check(self, checkpoint: Checkpoint) -> None:
        unused = [name for name in checkpoint.tensors if name not in self.used and not _STRAY.fullmatch(name)]
        faults = {"missing": list(self.missing), "misshapen": self.misshapen, "unused": [repr(n)[1:-1] for n in unused]}
        if report := "; ".join(f"{len(names)} {fault} ({_some(names)})" for fault, names in faults.items() if names):
            raise ModelFileError(f"The tensors of {checkpoint.path.name} do not match its settings: {report}.")


@dataclass(frozen=True)
class Binder:
    """Looks names up under a prefix. A fault is noted and a stand-in returned, so that one load finds them all."""

    checkpoint: Checkpoint
    ops: Ops
    planner_for: Callable[[int | None], Planner]
    """Who packs each layer's weights, and (None) those outside the layers."""
    ledger: Ledger = field(default_factory=Ledger)
    prefix: Name = field(default=Name("", ""))
    layer_index: int | None = None

    @property
    def planner(self) -> Planner:
        return self.planner_for(self.layer_index)

    def layers(self, count: int, name: str = "model.layers") -> list["Binder"]:
        return [replace(self, prefix=Name(f"{name}.{i}.", f"blk.{i}."), layer_index=i) for i in range(count)]

    def draft_head(self, index: int) -> "Binder":
        """For the multi-token head, which counts as the layer after the last."""
        self.ledger.draft_head = Ledger(layouts=self.ledger.layouts)
        return replace(self, ledger=self.ledger.draft_head, layer_index=index)

    def within(self, module: str, gguf: str = "") -> "Binder":
        prefix = Name(f"{self.prefix.safetensors}{module}.", self.prefix.gguf + (gguf and f"{gguf}."))
        return replace(self, prefix=prefix)

    def stored(self, name: Name, suffix: str = ".weight") -> str | None:
        """The tensor's full name in the checkpoint, if it is there."""
        endings = (suffix, "") if suffix == ".weight" else (suffix,)
        names = (module + ending for module in self._modules(name) for ending in endings)
        return next((full for full in names if full in self.checkpoint.tensors), None)

    def find(self, name: Name, shape: Sequence[int], suffix: str = ".weight") -> Matrix:
        """A tensor as it is stored. Pass what is made of it to `keep`."""
        shape = tuple(shape)
        if (stored := self.stored(name, suffix)) is None:
            self.ledger.missing[self._modules(name)[0] + suffix] = shape
            return Matrix.of(_StandIn(F16, shape))
        self.ledger.used.add(stored)
        tensor = self.checkpoint.tensors[stored]
        if tensor.type.block == 1 and _long_axes(tensor.shape) == _long_axes(shape):
            tensor = replace(tensor, shape=shape)
        if tensor.shape != shape:
            self.ledger.misshapen.append(f"{stored} is {list(tensor.shape)}, not {list(shape)}")
            return Matrix.of(_StandIn(F16, shape))
        self.planner.form_of(tensor.type, tensor.columns)  # refuses a type that is not a number
        return Matrix.of(tensor)

    def keep(self, name: Name, matrix: Matrix, suffix: str = ".weight") -> Matrix:
        self.ledger.bound[self.prefix.safetensors + name.safetensors.partition("|")[0] + suffix] = matrix
        return matrix

    def bind(self, name: Name, shape: Sequence[int], suffix: str = ".weight") -> Matrix:
        return self.keep(name, self.find(name, shape, suffix), suffix)

    def saved_as(self, matrix: Matrix, layout: Layout) -> Matrix:
        self.ledger.layouts[matrix] = layout
        return matrix

    def ignore(self, name: Name) -> None:
        """Whatever lies under this name is known not to be needed."""
        starts = tuple(f"{module}." for module in self._modules(name))
        self.ledger.used.update(full for full in self.checkpoint.tensors if f"{full}.".startswith(starts))

    def _modules(self, name: Name) -> list[str]:
        side = int(self.checkpoint.is_gguf)
        return [self.prefix[side] + alternative for alternative in name[side].split("|")]


class _StandIn(Tensor):
    def read(self, start: int, stop: int) -> Bytes:
        raise AssertionError("a checkpoint with faults is never read")


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + (", ..." if len(names) > NAMES_SHOWN else "")
