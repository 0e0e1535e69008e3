from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import eaglejax
from eaglejax.models.config import TargetConfig
from eaglejax.models.target import Target
from tests import oracle
from tests.decode.batches import LENGTHS, NEW, PROMPTS, SMALL_TREE, VOCAB, assert_plain, models
from tests.pallas.cases import MOSAIC_RUNS
from tests.tiny import tiny_head, tiny_layer


@pytest.mark.parametrize(
    "backend", [pytest.param("xla", marks=pytest.mark.exhaustive), "tpu", "gpu"]
)
def test_each_attention_back_end_decodes_trees_through_a_window_shorter_than_they_are(backend):
    if backend == jax.default_backend():
        pytest.skip("only the interpreter takes such small heads")
    (target, head), key = models(window=3), jax.random.key(1)
    out = eaglejax.generate(
        target, head, PROMPTS, LENGTHS,
        key=key, max_new_tokens=NEW, speculative_config=SMALL_TREE, attention_backend=backend,
    )  # fmt: skip
    assert_plain(out, target, key)
    assert out.rounds.sum() < 0.7 * 3 * NEW


if MOSAIC_RUNS:

    def test_mosaic_rates_the_tokens_of_its_trees_as_dense_attention_does():
        """In bfloat16 a near tie may go either way, so this compares no tokens."""
        layer, new = replace(tiny_layer(window=3), head_size=64), 6
        config = TargetConfig((layer,) * 2, VOCAB, 256, tied_embeddings=False, dtype="bfloat16")
        target = Target(config, nnx.Rngs(0))
        out = eaglejax.generate(
            target, tiny_head(target, layers=(layer,)), PROMPTS[:1], LENGTHS[:1],
            key=jax.random.key(1), max_new_tokens=new, speculative_config=SMALL_TREE,
            attention_backend="mosaic",
        )  # fmt: skip
        tokens = out.tokens[0].tolist()
        logprobs = oracle.log_softmax(oracle.all_logits(target, PROMPTS[0].tolist() + tokens))
        rated = logprobs[np.arange(new) + LENGTHS[0] - 1, tokens]
        np.testing.assert_allclose(out.logprobs[0], rated, atol=0.05)
