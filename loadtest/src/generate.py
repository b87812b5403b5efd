"""The second workload: load GPT-2's weights, and predict one token."""

import json
import struct

import numpy as np

HEADS = 12
LAYERS = 12
COUNTING = [16, 11, 362, 11, 513, 11, 604, 11]  # "1, 2, 3, 4,"

weights: dict[str, np.ndarray] = {}
with open("/model/model.safetensors", "rb") as file:
    table = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
    table.pop("__metadata__", None)
    for name, entry in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
        first, end = entry["data_offsets"]
        weights[name] = np.frombuffer(file.read(end - first), np.float32).reshape(entry["shape"])


def norm(x: np.ndarray, name: str) -> np.ndarray:
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def linear(x: np.ndarray, name: str) -> np.ndarray:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


count = len(COUNTING)
state = weights["wte.weight"][COUNTING] + weights["wpe.weight"][:count]
for block in (f"h.{number}" for number in range(LAYERS)):
    mixed = linear(norm(state, f"{block}.ln_1"), f"{block}.attn.c_attn")
    queries, keys, values = mixed.reshape(count, 3, HEADS, -1).transpose(1, 2, 0, 3)
    scores = np.where(np.tri(count, dtype=bool), queries @ keys.transpose(0, 2, 1) / 8, -np.inf)
    scores = np.exp(scores - scores.max(-1, keepdims=True))
    attended = (scores / scores.sum(-1, keepdims=True)) @ values
    state = state + linear(attended.transpose(1, 0, 2).reshape(count, -1), f"{block}.attn.c_proj")
    wide = linear(norm(state, f"{block}.ln_2"), f"{block}.mlp.c_fc")
    wide = wide / 2 * (1 + np.tanh(0.7978846 * (wide + 0.044715 * wide**3)))
    state = state + linear(wide, f"{block}.mlp.c_proj")
token = int((weights["wte.weight"] @ norm(state, "ln_f")[-1]).argmax())
assert token == 642, token  # " 5"
print("predicted a token")
