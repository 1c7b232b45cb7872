"""Phi-3-small in float64, as plainly as it can be written. transformers does not have this architecture."""

import numpy as np


def tensor_shapes(config):
    hidden, width = config["hidden_size"], config["ff_intermediate_size"]
    size = hidden // config["num_attention_heads"]
    modules = {"model.final_layernorm": (hidden,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.query_key_value": (hidden + 2 * config["num_key_value_heads"] * size, hidden),
            "self_attn.dense": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.up_proj": (2 * width, hidden),
            "mlp.down_proj": (hidden, width),
        }
        modules |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        shapes[f"model.layers.{index}.self_attn.rotary_emb.inv_freq"] = (size // 2,)  # saved by accident, never read
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def logits(config, weights, ids):
    weights = {name: values.astype(np.float64) for name, values in weights.items()}

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    table, limit = weights["model.embed_tokens.weight"], config["gegelu_limit"] or np.inf
    x = table[ids] * (config["mup_embedding_multiplier"] or 1)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        qkv = linear(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.query_key_value")
        x = x + linear(attention(config, index, qkv), f"{layer}.self_attn.dense")
        up = linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.up_proj")
        gate, value = np.minimum(up[:, 0::2], limit), np.clip(up[:, 1::2], -limit, limit)
        x = x + linear(gate / (1 + np.exp(-1.702 * gate)) * (value + 1), f"{layer}.mlp.down_proj")
    return norm(x, "model.final_layernorm") @ table.T / config["mup_width_multiplier"]


def attention(config, index, qkv):
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, group = config["hidden_size"] // heads, heads // kv_heads
    qkv = qkv.reshape(len(qkv), kv_heads, group + 2, size)
    scale = config["mup_attn_multiplier"] / size if config["mup_use_scaling"] else size**-0.5
    outputs = []
    for head in range(heads):
        query, key, value = (qkv[:, head // group, slot] for slot in (head % group, group, group + 1))
        scores = rotate(config, query) @ rotate(config, key).T * scale
        shares = np.exp(scores - scores.max(-1, keepdims=True)) * visible(config, index, head, len(qkv))
        outputs.append(shares / shares.sum(-1, keepdims=True) @ value)
    return np.concatenate(outputs, -1)


def visible(config, index, head, length):
    i, j = np.indices((length, length))
    if (period := config["dense_attention_every_n_layers"]) and (index + 1) % period == 0:
        return j <= i
    block, stride = config["blocksparse_block_size"], config["blocksparse_vert_stride"]
    step = 0 if config["blocksparse_homo_head_pattern"] else max(1, stride // config["num_attention_heads"])
    local = i // block - j // block < config["blocksparse_num_local_blocks"]
    return (j <= i) & (local | ((j // block + head * step + 1) % stride == 0))


def rotate(config, x):
    length, size = x.shape
    angles = np.arange(length)[:, None] * config["rope_embedding_base"] ** (-np.arange(0, size, 2) / size)
    if scaling := config.get("rope_scaling"):
        original = config["original_max_position_embeddings"]
        regime = "long" if length > original else "short"
        stretched = np.sqrt(1 + np.log(config["max_position_embeddings"] / original) / np.log(original))
        magnitude = scaling.get(f"{regime}_mscale", stretched if regime == "long" else 1)
        angles = angles / scaling[f"{regime}_factor"]
    else:
        angles, magnitude = angles * config["rope_position_scale"], 1
    first, second = np.split(x, 2, -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return magnitude * np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
