"""Write expected/NAME.npz for the named cases, or for all. Needs the project's `reference` extra.

PYTHONPATH=tests python -m reference.make_expected [NAME...]
"""

import copy
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from reference import phi3small_definition
from reference.cases import CASES, EXPECTED, KEPT, seeded_weights, token_ids
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

HEAD_NAMES = {
    "mtp.layers.0": ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"],
    "model.layers.2": [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")],
}


def with_one_window(config):
    """transformers has no list of windows; `load` gives each layer its mask."""
    return copy.deepcopy(config) | ({"sliding_window": 1} if isinstance(config.get("sliding_window"), list) else {})


def as_transformers_saves(config, folder):
    """The names and shapes of the tensors, and config.json."""
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**with_one_window(config))).save_pretrained(folder)
    shapes = {name: values.shape for name, values in load_file(folder / "model.safetensors").items()}
    return shapes, json.loads((folder / "config.json").read_text())


def transformers_logits(config, weights, ids, folder):
    config = copy.deepcopy(config)
    if config["model_type"] == "phimoe" and len(ids) > config["original_max_position_embeddings"]:
        # transformers never takes phimoe's long factors, where Microsoft's code does.
        config["rope_scaling"]["short_factor"] = config["rope_scaling"]["long_factor"]
    return load(config, weights, folder)(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def load(config, weights, folder):
    (folder / "config.json").write_text(json.dumps(with_one_window(config)))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    if isinstance(windows := config.get("sliding_window"), list):
        for layer, window in zip(model.model.layers, windows, strict=True):
            layer.self_attn.register_forward_pre_hook(partial(with_mask, window), with_kwargs=True)
    return model.eval().requires_grad_(False)


def with_mask(window, module, arguments, keywords):
    places = torch.arange(keywords["hidden_states"].shape[1])
    back = places[:, None] - places
    return arguments, keywords | {"attention_mask": torch.where((back >= 0) & (back < window), 0, -1e30)[None, None]}


def head_shapes(case, shapes):
    """Its layer is like the model's second."""
    hidden, second = case.config["hidden_size"], "model.layers.1."
    own = zip(HEAD_NAMES[case.head], [(hidden,), (hidden,), (hidden, 2 * hidden), (hidden,)], strict=True)
    layer = {name.replace(second, f"{case.head}."): shape for name, shape in shapes.items() if second in name}
    return layer | {f"{name}.weight": shape for name, shape in own}


def head_logits(case, weights, trunk, ids, folder):
    """The head is the second layer and the last norm of a model that has its weights there."""
    model, ids = load(case.config, trunk, folder).model, torch.tensor([ids])
    *norms, projection, last = (weights[f"{name}.weight"] for name in HEAD_NAMES[case.head])
    parts = [model.embed_tokens(ids[:, 1:]), model(ids, use_cache=False).last_hidden_state[:, :-1]]
    for index, weight in enumerate(norms):
        model.norm.weight.copy_(torch.tensor(weight))
        parts[index] = model.norm(parts[index])
    joined = torch.cat(parts, -1) @ torch.tensor(projection).float().T
    moved = {name: weights[name.replace("model.layers.1", case.head)] for name in trunk}
    head = load(case.config, moved | {"model.norm.weight": last}, folder)
    head.model.layers[0].register_forward_hook(lambda *_: joined)
    return head(ids[:, 1:], use_cache=False).logits[0].numpy()


def record(name, folder):
    case = CASES[name]
    is_defined_here = case.config["model_type"] == "phi3small"
    if is_defined_here:
        shapes, resaved = phi3small_definition.tensor_shapes(case.config), case.config
    else:
        shapes, resaved = as_transformers_saves(case.config, folder)
    weights, arrays = seeded_weights(case, shapes), {}
    if case.head:
        shapes |= head_shapes(case, shapes)
        arrays["drafts"] = head_logits(case, seeded_weights(case, shapes), weights, token_ids(48), folder)[KEPT]
    for length in case.lengths:
        arguments = (case.config, weights, token_ids(length))
        logits = phi3small_definition.logits(*arguments) if is_defined_here else transformers_logits(*arguments, folder)
        arrays[f"logits_{length}"] = logits[KEPT].astype(np.float32)
    resaved |= {"sliding_window": windows} if isinstance(windows := case.config.get("sliding_window"), list) else {}
    texts = {"shapes": json.dumps(shapes, sort_keys=True).encode(), "config": json.dumps(resaved).encode()}
    np.savez_compressed(EXPECTED / f"{name}.npz", **texts, **arrays)


if __name__ == "__main__":
    EXPECTED.mkdir(exist_ok=True)
    for each in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            record(each, Path(temporary))
        print(each)
