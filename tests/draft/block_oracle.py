"""The equations of DFlash, DSpark, DFlash 2 and P-EAGLE in NumPy, on raw tensors.

Each function returns `rate(path)`: the logits of the token after `text` and a drafted `path`.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from tests.draft.block_folders import MASK
from tests.draft.head_oracle import HEAD_SIZE, Variant, Weights, head_outputs, rotate, target_states

FINAL = "final"


@dataclass(frozen=True)
class Block:
    """What no tensor reveals."""

    taps: tuple = (1, 2)
    size: int = 5
    shifted: bool = False
    causal: tuple = (False, False)
    windows: tuple = (None, None)
    fixed_window: bool = False
    top_k: int = 0
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0


def draft_ids(head, vocab):
    return np.arange(len(head["d2t"])) + head["d2t"] if "d2t" in head else np.arange(vocab)


def block_rater(target_tensors, head_tensors, block, text):
    target, head, n = Weights(target_tensors), Weights(head_tensors), len(text) - 1
    states, final = target_states(target, text[:-1])
    features = np.hstack([final if tap == FINAL else states[tap] for tap in block.taps])
    context = head.norm("hidden_norm", head.linear("fc", features))
    table = head.get("embed_tokens.weight", target["embed_tokens.weight"])
    u = table[[text[-1]] + [MASK] * (block.size - 1)].astype(float) * block.embedding_scale
    for index in range(head.depth):
        name, visible = f"layers.{index}", _visible(block, index, n)
        z, finish = _convolved(
            head, f"{name}.attention_conv", head.norm(f"{name}.input_layernorm", u)
        )
        u = u + finish(_attention(head, f"{name}.self_attn", np.vstack([context, z]), visible))
        z = head.norm(f"{name}.post_attention_layernorm", u)
        z, finish = _convolved(head, f"{name}.mlp_conv", z)
        gate, up = (head.linear(f"{name}.mlp.{part}_proj", z) for part in ("gate", "up"))
        u = u + finish(head.linear(f"{name}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up))
    y, ids = head.norm("norm", u)[0 if block.shifted else 1 :], draft_ids(head, len(table))
    logits = y @ head.get("lm_head.weight", target["lm_head.weight"][ids]).T * block.logit_scale
    if block.logit_cap:
        logits = np.tanh(logits / block.logit_cap) * block.logit_cap

    def rate(path):
        previous, own = [text[-1], *path][-1], logits[len(path)]
        if "markov_head.markov_w1.weight" in head:
            return own + head.linear(
                "markov_head.markov_w2", head["markov_head.markov_w1.weight"][previous]
            )
        if block.top_k:
            wanted = head["candidate_selector.predecessor_codebook"][previous]
            wanted = wanted * head.linear("candidate_selector.hidden_projection", y[len(path)])
            rescored = own + head["candidate_selector.successor_codebook"][ids] @ wanted
            return np.where(own >= np.sort(own)[-block.top_k], rescored, -np.inf)
        return own

    return rate


def parallel_eagle_rater(target_tensors, head_tensors, variant, text, depth):
    target, head = Weights(target_tensors), Weights(head_tensors)
    states, _ = target_states(target, text[:-1])
    masks = np.tile(head["mask_hidden"].reshape(len(variant.aux_layers), 1, -1), (1, depth - 1, 1))
    parts = [
        np.vstack([states[n], mask]) for n, mask in zip(variant.aux_layers, masks, strict=True)
    ]
    g = head.linear("fc", np.hstack([head.norm(f"fc_norm.{i}", x) for i, x in enumerate(parts)]))
    table = head.get("embed_tokens.weight", target["embed_tokens.weight"])
    y = head_outputs(head, variant, table[text[1:] + [MASK] * (depth - 1)], g, len(g))
    logits = head.linear("lm_head", head.norm("norm", y[-depth:]))
    return lambda path: logits[len(path)]


def _visible(block, layer, n):
    row, column = n + np.arange(block.size)[:, None], np.arange(n + block.size)
    visible = (column <= row) | (not block.causal[layer])
    if (window := block.windows[layer]) is None:
        return visible
    return visible & (
        (column >= n - window) if block.fixed_window else (abs(row - column) < window)
    )


def _attention(head, name, rows, visible):
    q, k, v = (
        head.linear(f"{name}.{n}_proj", rows).reshape(len(rows), -1, HEAD_SIZE) for n in "qkv"
    )
    q = rotate(head.norm(f"{name}.q_norm", q), Variant())[-len(visible) :]
    k = rotate(head.norm(f"{name}.k_norm", k), Variant())
    k, v = (np.repeat(each, q.shape[1] // each.shape[1], axis=1) for each in (k, v))
    scores = np.where(visible, np.einsum("qhd,khd->hqk", q, k) / np.sqrt(HEAD_SIZE), -np.inf)
    attended = np.einsum("hqk,khd->qhd", softmax(scores, -1), v)
    return head.linear(f"{name}.o_proj", attended.reshape(len(q), -1))


def _convolved(head, name, z):
    if f"{name}.base_kernel" not in head:
        return z, lambda output: output
    base = head[f"{name}.base_kernel"]
    own = head.linear(f"{name}.kernel_projection", z).reshape(len(z), 2, base.shape[1], -1)
    groups = np.arange(z.shape[1]) * own.shape[-1] // z.shape[1]

    def convolve(side, x):
        return np.stack(
            [
                sum(
                    (base[side, o] + own[j, side, o, groups]) * x[j - o]
                    for o in range(min(j + 1, base.shape[1]))
                )
                for j in range(len(x))
            ]
        )

    return convolve(0, z), lambda output: convolve(1, output)
