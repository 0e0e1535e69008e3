"""Stacks of experts and routers' logits, and what they give in NumPy."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from eaglejax.ops.matmul.streaming_stack import StreamingStack, pack_stack
from eaglejax.ops.moe.routing import Rule
from tests.pallas.streaming_cases import random_matrix

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


def random_stack(name, experts, outputs, inputs, is_gated, **changes):
    """The stack, packed unless its format is "bfloat16", and its matrices in float64."""
    each = (random_matrix(name, outputs, inputs, seed, **changes) for seed in range(experts))
    weights, matrices = zip(*each, strict=True)
    stack = jax.tree.map(lambda *parts: np.stack(parts), *weights)
    if name != "bfloat16":
        order = getattr(stack, "order", None)
        unordered = stack if order is None else replace(stack, order=None)
        packed = jax.jit(partial(pack_stack, is_gated=is_gated))(unordered)
        stack = StreamingStack(packed, None, order, 0, "", None, is_gated)
    return stack, np.stack(matrices)


def mlps(x, choices, matrices, activation="silu"):
    """Each chosen expert's result. The choice after the last expert gives zeros."""
    gate_up, down = (np.float64([*stack, 0 * stack[0]])[choices] for stack in matrices)
    gate, up = np.split(np.einsum("th,tcih->tci", np.float64(x), gate_up), 2, -1)
    return np.einsum("tci,tchi->tch", ACTIVATIONS[activation](gate) * up, down)


class Router(NamedTuple):
    rule: Rule
    experts: int
    has_bias: bool


RULES = {
    "softmax": Router(Rule(3, normalise=False), 96, False),
    "sigmoid": Router(Rule(4, scale=1.8), 32, True),
    "groups": Router(Rule(4, scale=2.5, groups=4, chosen_groups=2), 64, True),
}


def routing_inputs(name):
    """Token 0 has ties, among experts and among groups, and token 1 is padding."""
    random, (_, experts, has_bias) = np.random.default_rng(0), RULES[name]
    x, logits = random.normal(size=(5, 128)), random.normal(size=(5, experts))
    logits[0], x[1], x[2, :-1] = logits[0] > 0, 0, 0
    bias = np.float32(random.integers(2, size=experts) / 4 - 1)  # so priorities have both signs
    return np.float32(x), np.float32(logits), bias if has_bias else None


def routed(name):
    """Route `routing_inputs` by stable sorts."""
    (rule, count, _), (x, logits, bias) = RULES[name], routing_inputs(name)
    powers = np.exp(np.float64(logits))
    scores = powers / (powers.sum(1, keepdims=True) if bias is None else 1 + powers)
    grouped = (scores + (0 if bias is None else bias)).reshape(len(x), rule.groups, -1)
    best_first = np.argsort(-np.sort(grouped)[..., -2:].sum(-1), kind="stable")
    np.put_along_axis(grouped, best_first[:, rule.chosen_groups :, None], -np.inf, 1)
    experts = np.argsort(-grouped.reshape(len(x), -1), kind="stable")[:, : rule.chosen]
    weights = np.take_along_axis(scores, experts, 1)
    weights /= weights.sum(1, keepdims=True) if rule.normalise else 1
    return np.where(x.any(1, keepdims=True), experts, count), weights * rule.scale
