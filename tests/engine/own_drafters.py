"""Checks against Transformers for the families with an MTP layer, on one device or several."""

import jax
import numpy as np

import eaglejax
from eaglejax import SamplingParams
from tests.models.references import (
    LENGTHS,
    NEW,
    PROMPTS,
    TOKENS,
    TREE,
    assert_decoded_as,
    reference_logits,
)

LOOKUP = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
WAYS = {"plain": None, "lookup": LOOKUP, "chain": {"num_speculative_tokens": 3}, "tree": TREE}
# Two sizes of step are all that compile, and two answers do not fit side by side.
SMALL = {"max_model_len": 44, "max_num_batched_tokens": 8, "max_num_seqs": 2}
SMALL |= {"block_size": 4, "num_blocks": 13, "dtype": "float32"}
FIRST, OTHER = TOKENS[0, :20].tolist(), TOKENS[1, :20].tolist()


def ask(llm, case, *prompts):
    """Each greedy answer must be Transformers', in its tokens and their log-probabilities."""
    params = SamplingParams(temperature=0, max_tokens=10, logprobs=0)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    for prompt, result in zip(prompts, results, strict=True):
        out = result.outputs[0]
        logits = reference_logits(case.their_target, [prompt + out.token_ids])[0, -11:-1]
        expected = logits.log_softmax(-1).numpy()
        assert out.token_ids == expected.argmax(-1).tolist()
        found = [rated.logprob for entry in out.logprobs for rated in entry.values()]
        np.testing.assert_allclose(found, expected.max(-1), atol=3e-4)
    return results


def assert_cold_and_warm(llm, case):
    """A repeat resumes in the prompt's last page, and the next turn in the answer's."""
    (cold,) = ask(llm, case, FIRST)
    next_turn = FIRST + cold.outputs[0].token_ids + OTHER[:2]
    warm = ask(llm, case, next_turn) + ask(llm, case, FIRST)
    assert [result.num_cached_tokens for result in (cold, *warm)] == [0, 27, 19]


def assert_generates(case, way, mesh=None):
    """One greedy row, and one so hot that even a random head, which shares its noise, is right."""
    target = eaglejax.load_target(case.target_folder, "float32", mesh)
    head = None if way in ("plain", "lookup") else eaglejax.load_head(case.head_folder, target)

    @jax.jit
    def decode(target, head, prompts):
        return eaglejax.generate(
            target, head, prompts, LENGTHS, key=jax.random.key(0), max_new_tokens=NEW,
            temperature=np.float32([0, 3]), speculative_config=WAYS[way],
        )  # fmt: skip

    assert_decoded_as(case.their_target, decode(target, head, PROMPTS), "tree" if head else way)
