"""Meshes, a tiny pair and its prompts, and a reader of compiled programs."""

import math
import re
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np

import eaglejax
from eaglejax.checkpoint.weights import abstract
from eaglejax.draft.eagle.model import EagleHead, HeadConfig
from eaglejax.models.config import TargetConfig
from eaglejax.models.target import Target
from tests.tiny import tiny_layer

TREE = {"num_speculative_tokens": 3, "eagle_topk": 2, "num_draft_tokens": 6}
VOCAB, NEW = 12, 10
LENGTHS = np.int32([8, 3, 5, 8])
TEMPERATURES = np.float32([0, 0.8, 0, 1])  # greedy and sampled rows share one program


def auto_mesh(**sizes):
    devices = np.array(jax.devices()[: math.prod(sizes.values())])
    return jax.sharding.Mesh(devices.reshape(*sizes.values()), tuple(sizes))


def explicit_mesh(**sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes))


@cache
def pair():
    """A random target and a narrower head. With so few tokens, the head is often right.

    On 4 devices the target has too few KV heads, and the head's attention does not divide.
    On 2, the head's 3 KV heads straddle the devices.
    """
    extras = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias", "qk_norm"), True)
    target = TargetConfig((replace(tiny_layer(), **extras),) * 2, VOCAB, 256, False)
    layer = replace(tiny_layer(16), heads=6, kv_heads=3)
    head = HeadConfig("eagle3", (layer,), (0, 1, 2), 32, VOCAB, VOCAB, own_embedding=True)
    random = np.random.default_rng(0)
    return jax.tree.map(
        lambda weight: np.float32(random.normal(0, 0.3, weight.shape)),
        (abstract(partial(Target, target)), abstract(partial(EagleHead, head))),
    )


def prompts():
    return np.random.default_rng(0).integers(0, VOCAB, (len(LENGTHS), 8)).astype(np.int32)


def rollout(target, head, prompt_ids, config=TREE, **options):
    return eaglejax.generate(
        target, head, prompt_ids, LENGTHS, key=jax.random.key(1), max_new_tokens=NEW,
        temperature=TEMPERATURES, top_k=5, top_p=0.9, speculative_config=config, **options,
    )  # fmt: skip


@cache
def on_one_device():
    out = jax.device_get(rollout(*pair(), prompts()))
    assert (out.lengths - 1 - out.rounds).sum() > 0  # so that acceptance is compared too
    return out


def assert_same(out, expected):
    out = jax.device_get(out)
    for field in ("tokens", "lengths", "rounds"):
        np.testing.assert_array_equal(getattr(out, field), getattr(expected, field))
    np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-4)


def shard_shape(array):
    return array.sharding.shard_shape(array.shape)


def collectives(compiled):
    """The kind and the result's sizes of each, with one entry for each array that it moves."""
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return [
        (kind, tuple(int(size) for size in shape.split(",") if size))
        for result, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
        for shape in re.findall(r"\w\[([\d,]*)\]", result)
    ]
