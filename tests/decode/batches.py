"""A batch of unequal prompts for `generate`, and the check against plain decoding."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from eaglejax import SamplingParams
from tests import oracle
from tests.tiny import tiny_head, tiny_target

VOCAB, NEW = 8, 20
PROMPTS = np.random.default_rng(0).integers(0, VOCAB, (3, 7)).astype(np.int32)
LENGTHS = np.int32([7, 3, 1])
SMALL_TREE = {"num_speculative_tokens": 3, "eagle_topk": 3, "num_draft_tokens": 10}


@cache
def models(window=None):
    """With so few tokens even an untrained head, narrower than its target, is often right."""
    target = tiny_target(vocab=VOCAB, window=window)
    return target, tiny_head(target, width=16)


def row_key(key, row):
    return jax.random.bits(jax.random.fold_in(key, row), (2,), jnp.uint32).tolist()


def assert_plain(out, target, key, eos=(), pad=0, **sampling):
    out = jax.device_get(out)
    for row, length in enumerate(LENGTHS):
        prompt = PROMPTS[row, :length].tolist()
        params = SamplingParams(max_tokens=NEW, stop_token_ids=eos, **sampling)
        tokens = oracle.decode(
            target,
            prompt,
            params,
            key=row_key(key, row),
            likely=out.tokens[row, : out.lengths[row]].tolist(),
        )
        logprobs = oracle.log_softmax(oracle.all_logits(target, prompt + tokens))
        rated = logprobs[np.arange(len(tokens)) + length - 1, tokens]
        padding = NEW - len(tokens)
        assert out.tokens[row].tolist() == tokens + [pad] * padding
        assert out.lengths[row] == len(tokens)
        np.testing.assert_allclose(out.logprobs[row], np.pad(rated, (0, padding)), atol=2e-5)
