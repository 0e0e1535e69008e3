import jax
import numpy as np

import eaglejax
from eaglejax.decode.state import Models
from tests import oracle
from tests.decode.batches import SMALL_TREE, VOCAB, row_key
from tests.tiny import tiny_head, tiny_layer, windowed_target

NEW, LENGTHS = 48, np.int32([200, 75, 1])


def test_sliding_layers_keep_a_ring_of_pages_however_long_the_prompt(monkeypatch):
    target = windowed_target([14, None], VOCAB)
    head = tiny_head(target, layers=(tiny_layer(window=30),))
    prompts = np.random.default_rng(0).integers(0, VOCAB, (3, 200))
    slots, empty_cache = [], Models.empty_cache

    def poisoned_cache(models, sizes):
        cache = empty_cache(models, sizes)
        slots.extend(len(pool) * sizes.page_size // 3 for pool in cache.pools(models.kv_specs))
        return jax.tree.map(lambda pool: pool + np.nan, cache)

    monkeypatch.setattr(Models, "empty_cache", poisoned_cache)
    key = jax.random.key(1)
    out = jax.device_get(
        eaglejax.generate(
            target, head, prompts, LENGTHS,
            key=key, max_new_tokens=NEW, speculative_config=SMALL_TREE,
        )
    )  # fmt: skip
    assert slots == [32, 272, 48]  # a window and a chunk of 16, with no slot to spare; or all
    for row, length in enumerate(LENGTHS):
        prompt, new = prompts[row, :length].tolist(), out.tokens[row].tolist()
        params = eaglejax.SamplingParams(max_tokens=NEW)
        assert new == oracle.decode(target, prompt, params, 256, row_key(key, row), likely=new)
        forced = oracle.log_softmax(oracle.all_logits(target, prompt + new))[length - 1 :]
        np.testing.assert_allclose(out.logprobs[row], forced[np.arange(NEW), new], atol=2e-5)
    assert out.rounds.max() < 0.7 * NEW
