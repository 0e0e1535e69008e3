"""No message holds a whole model, or any other huge value."""

import logging

import numpy as np
import pytest

from eaglejax import LLM, EaglejaxError, SamplingParams, generate, load_head, load_target, save
from eaglejax.errors import short_repr
from tests.goldens import golden

PROMPT = np.int32([[1, 2]]), np.int32([2])
MISTAKES = {
    "LLM": lambda case: LLM(case.target),
    "LLM's drafter": lambda case: LLM(case.target_folder, case.head),
    "LLM's head": lambda case: LLM(case.target_folder, {"model": case.head}),
    "LLM's dtype": lambda case: LLM(case.target_folder, dtype=case.head),
    "load_target": lambda case: load_target(case.target),
    "load_head": lambda case: load_head(case.target, case.folder / "head"),
    "save": lambda case: save(case.target, case.head),
    "generate": lambda case: generate(
        case.target, None, *PROMPT, max_new_tokens=1, speculative_config={"model": case.head}
    ),
    "SamplingParams": lambda case: SamplingParams(temperature=case.head),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_model_in_the_wrong_place_is_named_by_its_type(mistake, caplog):
    caplog.set_level(logging.INFO, "eaglejax")
    with pytest.raises(EaglejaxError, match=r"an object of type (Target|EagleHead)") as raised:
        MISTAKES[mistake](golden())
    for line in (str(raised.value), *caplog.messages):
        assert len(line) < 300


def test_a_small_value_is_shown_whole_and_a_long_text_by_its_start():
    assert short_repr({"a": [1, None]}) == "{'a': [1, None]}"
    assert short_repr("x" * 999) == "'" + "x" * 199 + "..."
    assert short_repr(list(range(999))) == "an object of type list"
