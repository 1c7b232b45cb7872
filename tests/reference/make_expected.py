"""Write expected/NAME.npz for the named cases, or for all. Needs the project's `reference` extra.

PYTHONPATH=tests python -m reference.make_expected [NAME...]
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from reference import phi3small_definition
from reference.cases import CASES, EXPECTED, KEPT, seeded_weights, token_ids
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM


def as_transformers_saves(config, folder):
    """The names and shapes of the tensors, and config.json."""
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config))).save_pretrained(folder)
    shapes = {name: values.shape for name, values in load_file(folder / "model.safetensors").items()}
    return shapes, json.loads((folder / "config.json").read_text())


def transformers_logits(config, weights, ids, folder):
    config = copy.deepcopy(config)
    if config["model_type"] == "phimoe" and len(ids) > config["original_max_position_embeddings"]:
        # transformers never takes phimoe's long factors, where Microsoft's code does.
        config["rope_scaling"]["short_factor"] = config["rope_scaling"]["long_factor"]
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model.eval()(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def record(name, folder):
    case = CASES[name]
    is_defined_here = case.config["model_type"] == "phi3small"
    if is_defined_here:
        shapes, resaved = phi3small_definition.tensor_shapes(case.config), case.config
    else:
        shapes, resaved = as_transformers_saves(case.config, folder)
    weights, arrays = seeded_weights(case, shapes), {}
    for length in case.lengths:
        arguments = (case.config, weights, token_ids(length))
        logits = phi3small_definition.logits(*arguments) if is_defined_here else transformers_logits(*arguments, folder)
        arrays[f"logits_{length}"] = logits[KEPT].astype(np.float32)
    texts = {"shapes": json.dumps(shapes, sort_keys=True).encode(), "config": json.dumps(resaved).encode()}
    np.savez_compressed(EXPECTED / f"{name}.npz", **texts, **arrays)


if __name__ == "__main__":
    EXPECTED.mkdir(exist_ok=True)
    for each in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            record(each, Path(temporary))
        print(each)
