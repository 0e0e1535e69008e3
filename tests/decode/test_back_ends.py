import jax
import pytest

import eaglejax
from tests.decode.batches import LENGTHS, NEW, PROMPTS, SMALL_TREE, assert_plain, models


@pytest.mark.parametrize("backend", ["xla", "tpu", "gpu"])
def test_each_attention_back_end_decodes_trees_through_a_window_shorter_than_they_are(backend):
    (target, head), key = models(window=3), jax.random.key(1)
    out = eaglejax.generate(
        target, head, PROMPTS, LENGTHS,
        key=key, max_new_tokens=NEW, speculative_config=SMALL_TREE, attention_backend=backend,
    )  # fmt: skip
    assert_plain(out, target, key)
    assert out.rounds.sum() < 0.7 * 3 * NEW
