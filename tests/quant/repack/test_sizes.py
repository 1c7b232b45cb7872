"""What the weights take against their file, from headers at true size."""

from pathlib import Path

import gguf
import mlx.core as mx
import pytest
from reference.published import PUBLISHED, family_of
from support import tiny
from support.blocks import InMemory, Type

from mlx_run.archs.load.blueprint import plan
from mlx_run.archs.ops.plain import Ops
from mlx_run.quant.files.checkpoint import Checkpoint, open_checkpoint
from mlx_run.quant.files.stored_types import ggml_stored_type
from mlx_run.quant.planes import PLANES

WORKING_SET = 22.9e9


class Tied(Ops):
    """A Mac on which our kernels take as long as MLX's, so that Q4_K and Q5_K are held in the wider form."""

    def slowdown(self, form):
        return 1


def type_in(recipe, name, shape, layers):
    """As llama-quantize mixes them: Q4_K_M gives more bits to the outer eighths of the layers, and to every third."""
    if len(shape) == 1 or "gate_inp" in name:
        return "F32"
    layer = int(name.split(".")[1]) if name.startswith("blk") else 0
    has_more = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    if name == "output.weight" or (recipe == "Q4_K_M" and has_more and ("ffn_down" in name or "attn_v." in name)):
        return "Q6_K"
    return "Q5_0" if shape[-1] % 256 else recipe[:4]


@pytest.mark.parametrize(
    ("name", "recipe", "most"), [("Phi-3.5-MoE", "Q3_K_S", 19e9), ("GLM-4.7-Flash", "Q4_K_M", 20e9)]
)
def test_the_large_models_fit_a_32_gb_mac_with_a_long_context(tmp_path, name, recipe, most):
    config, family = PUBLISHED[name], family_of(PUBLISHED[name])
    settings, shapes = tiny.wanted_tensors(family.module, config, is_gguf=True)
    tiny.finish_gguf(tiny.gguf_writer(tmp_path / "header.gguf", family.architectures[0], settings))
    header, layers = open_checkpoint(tmp_path / "header.gguf"), config["num_hidden_layers"]
    tensors = {
        key: InMemory(ggml_stored_type(Type[type_in(recipe, key, shape, layers)]), shape, None)
        for key, shape in shapes.items()
    }
    blueprint = plan(Checkpoint(Path(name), True, header.metadata, header.tensors | tensors), Tied(mx.bfloat16))
    assert sum(tensor.nbytes for tensor in tensors.values()) == pytest.approx(18.1e9, rel=0.01)
    assert blueprint.weight_bytes <= most
    assert blueprint.weight_bytes + blueprint.cache_bytes(16_000) <= WORKING_SET


@pytest.mark.parametrize("name", PLANES)
def test_planes_are_near_the_size_of_the_file(name):
    block, size = gguf.GGML_QUANT_SIZES[Type[name]]
    most = 4.7 * 32 if name.startswith(("IQ1", "IQ2", "IQ3")) else 1.04 * size * 256 / block
    assert PLANES[name].row_bytes(256, mx.bfloat16) <= most
