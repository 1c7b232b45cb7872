"""Binding the embeddings for each layer."""

from dataclasses import replace

from mlx_run.archs.layers.layer_inputs import LayerInputs, OwnInput
from mlx_run.archs.layers.mlp import Linear
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.settings import Config
from mlx_run.quant.packed import Packed


def own_input(binder: Binder, norm: Norms, width: int) -> OwnInput:
    hidden, index = norm.size, binder.layer_index or 0
    return OwnInput(
        slice(index * width, (index + 1) * width),
        assembly.linear(binder, assembly.projection(binder, Name("per_layer_input_gate", "inp_gate"), width, hidden)),
        assembly.linear(binder, assembly.projection(binder, Name("per_layer_projection", "proj"), hidden, width)),
        norm(binder, Name("post_per_layer_input_norm", "post_norm")),
    )


def layer_inputs(binder: Binder, config: Config, norm: Norms, width: int) -> LayerInputs:
    model, hidden = binder.within("model"), config.hidden_size

    def scaled(name: Name, shape: tuple[int, int], factor: float) -> Packed:
        packed = model.planner.packed(model.bind(name, shape))
        return replace(packed, factor=packed.factor * factor)

    total = config.num_hidden_layers * width
    return LayerInputs(
        scaled(Name("embed_tokens_per_layer", "per_layer_token_embd"), (config.vocab_size, total), width**0.5),
        Linear((scaled(Name("per_layer_model_projection", "per_layer_model_proj"), (total, hidden), hidden**-0.5),)),
        Norms(width, norm.eps)(model, Name("per_layer_projection_norm", "per_layer_proj_norm")),
    )
