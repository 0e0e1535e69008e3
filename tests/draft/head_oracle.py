"""EAGLE's equations in NumPy, on raw tensors. It shares no code with eaglejax."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

HEAD_SIZE, EPS = 8, 1e-6
RENAMES = {"midlayer.": "layers.0.", "transformer.": "layers.0.", "fusion_fc.": "fc."}


@dataclass(frozen=True)
class Variant:
    """What no tensor reveals. A norm or bias is applied wherever its tensor exists."""

    aux_layers: tuple[int, ...] = ()  # none: the target's final state
    norm_before_residual: bool = False
    norm_output: bool = False
    windows: tuple[int | None, ...] = (None, None)
    theta: float = 10_000.0
    position_scale: float = 1.0


class Weights(dict):
    def __init__(self, tensors):
        for name, tensor in tensors.items():
            for theirs, ours in RENAMES.items():
                name = name.replace(theirs, ours)
            self[name.removeprefix("model.")] = tensor

    @property
    def depth(self):
        return sum(name.endswith("q_proj.weight") for name in self)

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T.astype(float) + self.get(f"{name}.bias", 0)

    def norm(self, name, x):
        if f"{name}.weight" not in self:
            return x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * self[f"{name}.weight"]

    def block(self, index, residual, x, visible, variant):
        """One layer over all rows, whose positions count from 0."""
        attn, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
        q, k, v = (self.linear(f"{attn}.{n}_proj", x).reshape(len(x), -1, HEAD_SIZE) for n in "qkv")
        q = rotate(self.norm(f"{attn}.q_norm", q), variant)
        k = rotate(self.norm(f"{attn}.k_norm", k), variant)
        k, v = (np.repeat(each, q.shape[1] // each.shape[1], axis=1) for each in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(HEAD_SIZE)
        attended = np.einsum("hqk,khd->qhd", softmax(np.where(visible, scores, -np.inf), -1), v)
        a = residual + self.linear(f"{attn}.o_proj", attended.reshape(len(x), -1))
        normed = self.norm(f"layers.{index}.post_attention_layernorm", a)
        gate, up = (self.linear(f"{mlp}.{name}_proj", normed) for name in ("gate", "up"))
        return a + self.linear(f"{mlp}.down_proj", gate / (1 + np.exp(-gate)) * up)

    def ordinary_block(self, index, x, visible, variant):
        normed = self.norm(f"layers.{index}.input_layernorm", x)
        return self.block(index, x, normed, visible, variant)


def rotate(x, variant):
    half = HEAD_SIZE // 2
    positions = np.arange(len(x))[:, None, None] * variant.position_scale
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(
        1j * positions * variant.theta ** (-np.arange(half) / half)
    )
    return np.concatenate([turned.real, turned.imag], -1)


def visibility(rows, prompt_rows, window):
    """Causal. A window stays where the prompt's last row had it."""
    row, column = np.ogrid[:rows, :rows]
    return (column <= row) & (column > np.minimum(row, prompt_rows - 1) - (window or rows))


def target_states(target, prompt):
    """The input of each layer and the last one's output, then the normed final state."""
    states = [target["embed_tokens.weight"][prompt].astype(float)]
    for index in range(target.depth):
        states.append(target.ordinary_block(index, states[-1], np.tri(len(prompt)), Variant()))
    return states, target.norm("norm", states[-1])


def head_outputs(head, variant, embedded, g, prompt_rows):
    visible = [visibility(len(g), prompt_rows, window) for window in variant.windows]
    if "layers.0.hidden_norm.weight" in head:
        normed = head.norm("layers.0.hidden_norm", g)
        z = np.hstack([head.norm("layers.0.input_layernorm", embedded), normed])
        y = head.block(0, normed if variant.norm_before_residual else g, z, visible[0], variant)
    else:
        u = head.linear("fc", np.hstack([head.norm("embedding_layernorm", embedded), g]))
        y = head.ordinary_block(0, u, visible[0], variant)
    for index in range(1, head.depth):
        y = head.ordinary_block(index, y, visible[index], variant)
    return y


def draft_chain(target_tensors, head_tensors, variant, prompt, depth):
    """The target's first token, then `depth` greedy drafts and their logits."""
    target, head = Weights(target_tensors), Weights(head_tensors)
    states, g = target_states(target, prompt)
    tokens = [*prompt[1:], int(target.linear("lm_head", g[-1]).argmax())]
    if variant.aux_layers:
        parts = [head.norm(f"fc_norm.{i}", states[n]) for i, n in enumerate(variant.aux_layers)]
        g = head.linear("fc", head.norm("input_norm", np.hstack(parts)))
    embedding = head.get("embed_tokens.weight", target["embed_tokens.weight"])
    ids = np.arange(len(head["d2t"])) + head["d2t"] if "d2t" in head else np.arange(len(embedding))
    output = head.get("lm_head.weight", target["lm_head.weight"][ids])
    logits = []
    for _ in range(depth):
        y = head_outputs(head, variant, embedding[tokens], g, len(prompt))[-1]
        normed = head.norm("pre_lm_head_layernorm", head.norm("norm", y))
        logits.append(output @ normed)
        tokens.append(int(ids[logits[-1].argmax()]))
        g = np.vstack([g, normed if variant.norm_output else y])
    return tokens[-depth - 1], tokens[-depth:], np.stack(logits)
