"""Round for round against the upstream implementations, through the real round."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.drafting import Stepper, chain
from tests.goldens import CASES, PARALLEL_CASES, golden


@pytest.mark.parametrize("name", CASES + PARALLEL_CASES)
def test_tokens_drafts_acceptance_and_logits(name):
    case = golden(name)
    first_logits = load_file(case.folder / "logits.safetensors")
    for index, expected in enumerate(case.prompts):
        prompt = expected["prompt_token_ids"]
        stepper = Stepper(case.target, case.head, prompt, chain(case.depth))
        drafts, accepted, logits = [], [], []
        while len(stepper.tokens) < len(prompt) + 48:
            tree, levels = stepper.propose()
            drafts.append(tree.tokens[0, 1:].tolist())
            logits.append(
                np.concatenate([level for level in levels if level.shape == levels[0].shape])
            )
            accepted.append(stepper.verify(tree))
        rounds = len(expected["accepted"])
        assert stepper.tokens[len(prompt) :][:48] == expected["token_ids"]
        assert drafts[:rounds] == expected["drafts"]
        assert accepted[:rounds] == expected["accepted"]
        np.testing.assert_allclose(logits[0], first_logits[f"prompt_{index}"], atol=5e-5)
