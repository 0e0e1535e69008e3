"""MTP layers, an assistant and heads that draft in one pass on a mesh, against one device."""

from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import pytest

from eaglejax import EaglejaxError, SamplingParams
from eaglejax.checkpoint.weights import abstract
from eaglejax.config import SpeculativeConfig
from eaglejax.draft.assistant.model import AssistantConfig
from eaglejax.draft.block.model import BlockConfig
from eaglejax.draft.eagle.model import HeadConfig
from eaglejax.draft.mtp.model import MtpConfig
from eaglejax.draft.registry import build_head
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.models.config import TargetConfig
from eaglejax.models.sharding import place
from eaglejax.models.target import Target
from tests.engine.engines import outputs
from tests.sharding.meshes import (
    TREE,
    VOCAB,
    auto_mesh,
    prompts,
    rollout,
)
from tests.tiny import tiny_layer

WINDOWS = 4, None
READERS = tuple(replace(tiny_layer(16, window), shares_kv=True) for window in WINDOWS)
BLOCK = BlockConfig(
    tuple(tiny_layer(window=each) for each in WINDOWS),
    (True, False),
    (0, 2),
    32,
    VOCAB,
    VOCAB,
    5,
    1,
)
HEADS = {
    "layers": MtpConfig((tiny_layer(),) * 2, VOCAB),
    "assistant": AssistantConfig(READERS, 32, VOCAB, clusters=4, chosen_clusters=3),
    "dspark": replace(BLOCK, markov_rank=8, own_output=True),
    "dflash2": replace(
        BLOCK, conv_kernel_size=2, conv_group_size=8, selector_rank=8, selector_top_k=20
    ),
    "peagle": HeadConfig("eagle3", (tiny_layer(),), (0, 2), 32, VOCAB, VOCAB, mask_token_id=1),
}
OPTIONS = EngineArgs(
    max_model_len=48, max_num_seqs=1, max_num_batched_tokens=6, block_size=4, num_blocks=16
)


@cache
def pair(name):
    """On 4 devices, the 2 KV heads are each kept twice."""
    target = TargetConfig(tuple(tiny_layer(window=each) for each in WINDOWS), VOCAB, 256, False)
    random = np.random.default_rng(0)

    def fill(weight):
        is_order = weight.dtype == np.int32
        values = random.permutation(VOCAB) if is_order else random.normal(0, 0.5, weight.shape)
        return values.astype(weight.dtype)

    builds = partial(Target, target), partial(build_head, HEADS[name])
    return jax.tree.map(fill, tuple(map(abstract, builds)))


def answer(models):
    engine = Engine(LoadedModels(*models, SpeculativeConfig(**TREE)), OPTIONS)
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=40)
    (out,) = outputs(engine, [prompts()[0, :6].tolist()], params)
    return out.token_ids, out.accepted


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in ("layers", "dspark")))
        for name in HEADS
    ],
)
def test_four_devices_accept_the_same_drafts_as_one(name):
    tokens, accepted = answer(pair(name))
    assert len(set(accepted)) > 2
    assert answer(place(pair(name), auto_mesh(model=4))) == (tokens, accepted)


def test_a_head_that_reads_the_targets_kv_must_be_split_as_that_is():
    target, head = place(pair("assistant"), auto_mesh(model=2))
    with pytest.raises(EaglejaxError, match="must be 2, not 1: this head reads the target's KV"):
        rollout(target, head, prompts(), TREE | {"draft_tensor_parallel_size": 1})
    with pytest.raises(EaglejaxError, match="does not divide the head's 4 attention heads"):
        rollout(*place(pair("assistant"), auto_mesh(model=8)), prompts())
