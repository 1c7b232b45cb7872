"""Tensors that a file stores in parts, and files that change under the reader."""

import json
import os

import gguf
import mlx.core as mx
import numpy as np
import pytest
from support.blocks import random_matrix
from support.tiny import finish_gguf, write_tiny

import mlx_run
from mlx_run.quant.files.checkpoint import open_checkpoint
from mlx_run.quant.files.matrices import Matrix
from mlx_run.quant.forms import MLX_FORMS, MXFP4
from mlx_run.quant.products import Products
from mlx_run.quant.repack.filling import Repacker


def weights_file(path):
    return path if path.is_file() else path / "model.safetensors"


def all_values(checkpoint):
    return np.concatenate([Matrix.of(tensor).floats().ravel() for tensor in checkpoint.tensors.values()])


@pytest.mark.parametrize("format", ["gguf", "safetensors"])
def test_a_file_that_takes_the_name_of_an_open_one_is_not_read(tmp_path, format):
    path = write_tiny(tmp_path, format=format)
    wanted, checkpoint = all_values(open_checkpoint(path)), open_checkpoint(path)
    (tmp_path / "new").write_bytes(bytes(weights_file(path).stat().st_size))
    (tmp_path / "new").replace(weights_file(path))
    np.testing.assert_array_equal(all_values(checkpoint), wanted)


@pytest.mark.parametrize("format", ["gguf", "safetensors"])
@pytest.mark.parametrize("share", [1, 2])
def test_a_file_that_is_written_over_while_it_loads_is_refused(tmp_path, format, share):
    file = weights_file(path := write_tiny(tmp_path, format=format))
    os.utime(file, (0, 0))
    with pytest.raises(mlx_run.Error, match="changed while"):
        mlx_run.load(path, progress=lambda *_: file.write_bytes(bytes(file.stat().st_size // share)))


def folder_of(folder, tensors, **config):
    """Tensors are (safetensors' name of the type, array)."""
    header, data = {}, b""
    for name, (dtype, array) in tensors.items():
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return open_checkpoint(folder)


def test_mxfp4_as_hugging_face_and_ollama_store_it(tmp_path):
    matrix, wanted = random_matrix("MXFP4", (2, 6, 96), 0)
    blocks = matrix.runs[0].tensor.data.reshape(2, 6, 3, 17)
    codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
    in_order = codes[..., ::2] | codes[..., 1::2] << 4
    folder = folder_of(tmp_path, {"w_blocks": ("U8", in_order), "w_scales": ("U8", blocks[..., 0])})
    writer = gguf.GGUFWriter(tmp_path / "ollama.gguf", "gptoss")
    data = np.concatenate([blocks[..., :1], in_order], axis=-1).reshape(2, 6, -1)
    writer.add_tensor("w", data, raw_dtype=gguf.GGMLQuantizationType.MXFP4)
    writer.tensors[0]["w"].dtype = 4
    finish_gguf(writer)
    for checkpoint in (folder, open_checkpoint(tmp_path / "ollama.gguf")):
        assert list(checkpoint.tensors) == ["w"]
        odd_rows = Matrix.of(checkpoint.tensors["w"]).take(np.arange(1, 6, 2))
        packed = Repacker(Products(mx.bfloat16)).packed(odd_rows)
        assert packed.form == MXFP4
        np.testing.assert_array_equal(np.array(MXFP4.decode(packed.arrays)), wanted[:, 1::2])
        np.testing.assert_array_equal(odd_rows.floats(), wanted[:, 1::2])


@pytest.mark.parametrize("form", MLX_FORMS[:4], ids=str)
def test_an_mlx_folder_is_copied_as_it_lies_unless_it_holds_nan(tmp_path, form):
    arrays = [np.array(each) for each in form.encode(mx.random.normal((4, 128), key=mx.random.key(0)), mx.float16)]

    def load():
        types = {"uint32": "U32", "uint8": "U8", "float16": "F16"}
        named = zip(("m.weight", "m.scales", "m.biases"), arrays, strict=False)
        checkpoint = folder_of(tmp_path, {n: (types[a.dtype.name], a) for n, a in named}, quantization=form.exported)
        return Repacker(Products(mx.float16)).packed(Matrix.of(checkpoint.tensors["m.weight"]))

    assert all(np.array_equal(*pair) for pair in zip(load().arrays, arrays, strict=True))
    for array in arrays[form.bits != 8 :]:
        before, array.view(np.uint8)[-1, -1] = array.view(np.uint8)[-1, -1], 255
        with pytest.raises(mlx_run.Error, match=r"m\.weight.*not finite"):
            load()
        array.view(np.uint8)[-1, -1] = before


@pytest.mark.parametrize(("scale_shape", "tile"), [((), (130, 192)), ((2, 2), (128, 128)), ((130, 1), (1, 192))])
def test_fp8_with_a_scale_for_the_matrix_or_for_each_tile(tmp_path, scale_shape, tile):
    random = np.random.default_rng(0)
    codes = random.integers(0, 127, (130, 192), np.uint8) | random.integers(0, 2, (130, 192), np.uint8) << 7
    scales = random.uniform(1, 2, scale_shape).astype(np.float32)
    tensors = {"m.weight": ("F8_E4M3", codes), "m.weight_scale_inv": ("F32", scales)}
    checkpoint = folder_of(tmp_path, tensors | {"m.activation_scale": ("F32", np.ones((), np.float32))})
    wanted = np.array(mx.from_fp8(mx.array(codes), mx.float32))
    wanted *= np.kron(np.atleast_2d(scales), np.ones(tile, np.float32))[:130, :192]
    [tensor] = checkpoint.tensors.values()
    np.testing.assert_array_equal(Repacker(Products(mx.float32)).packed(Matrix.of(tensor)).codes, wanted)
    narrow = Repacker(Products(mx.float16)).packed(Matrix.of(tensor).take(range(127, 130)))
    assert np.abs(np.array(narrow.form.decode(narrow.arrays)) - wanted[127:]).max() < np.ptp(wanted) / 200
