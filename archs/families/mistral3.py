"""Ministral 3, Devstral 2 and Mistral Small 3: Llama, whose YaRN may come with queries that grow with position."""

from dataclasses import dataclass

from mlx_run.archs.families import llama
from mlx_run.archs.load.gguf_keys import gguf_number
from mlx_run.archs.load.values import Values
from mlx_run.quant.files.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Settings(llama.Settings):
    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        values = super().from_gguf(checkpoint)
        growth = gguf_number(checkpoint, "attention.temperature_scale|rope.scaling_beta", float)
        # llama.cpp keeps only mscale_all_dim.
        scaling = {"mscale": 1.0, "llama_4_scaling_beta": growth} | (values["rope_scaling"] or {})
        return values | {"rope_scaling": scaling}

    def saved(self) -> Values:
        values = super().saved()
        rope = {"rope_type": "default", "llama_4_scaling_beta": 0.0} | (self.rope_scaling or {})
        rope |= {"rope_theta": self.rope_theta} | (values.pop("rope_scaling") or {})
        original = self.original_max_position_embeddings or self.max_position_embeddings
        rope.setdefault("original_max_position_embeddings", original)
        return values | {"model_type": "ministral3", "rope_parameters": rope}


build = llama.build
