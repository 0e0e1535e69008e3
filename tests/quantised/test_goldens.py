"""Checkpoints that the formats' own tools wrote, against Transformers' tokens."""

import json
from functools import partial

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.quantised.scheme import with_quantised_shapes
from eaglejax.checkpoint.weights import abstract
from eaglejax.models.target import Target
from eaglejax.utils.json_config import JsonConfig
from tests.goldens import GOLDEN
from tests.quantised.packers import unpacked, weights_of

CASES = ["fp8-block", "fp8-tensor", "ct-fp8", "ct-int8", "ct-int4", "awq", "gptq"]
HEADS = {
    "ct-fp8": ["eagle3-speculators", "eagle3-specforge"],
    "ct-int4": ["eagle3-speculators", "eagle3-specforge"],
    "ct-int8": ["eagle1-bias"],
    "awq": ["eagle3-original", "eagle3-narrow"],
    "gptq": ["eagle3-original", "eagle3-narrow"],
}


def expected(case):
    return json.loads((GOLDEN / "quantised" / case / "expected.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_each_has_the_layout_that_its_config_foretells_and_is_near_its_source(case):
    folder = GOLDEN / "quantised" / case
    target, scheme = (
        eaglejax.load_target(folder),
        read_scheme(JsonConfig.read(folder / "config.json")),
    )
    shaped = with_quantised_shapes(abstract(partial(Target, target.config)), scheme)
    found, foretold = (jax.tree.map(np.shape, weights_of(each)) for each in (target, shaped))
    assert found == foretold
    if source := expected(case).get("quantised_from"):
        weights = weights_of(target)
        for name, weight in weights_of(eaglejax.load_target(GOLDEN / "targets" / source)).items():
            error = np.linalg.norm(unpacked(weights[name]) - np.asarray(weight))
            assert error < 0.25 * np.linalg.norm(weight), name


@pytest.mark.parametrize("case", CASES)
def test_one_pass_gives_the_tokens(case):
    target, prompt = eaglejax.load_target(GOLDEN / "quantised" / case), expected(case)["prompts"][0]
    text = np.int32([prompt["prompt_token_ids"] + prompt["token_ids"]])
    logits = np.asarray(jax.jit(Target.__call__)(target, text))
    assert logits[0, -33:-1].argmax(-1).tolist() == prompt["token_ids"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("case", "head"), [(case, head) for case in CASES for head in [None, *HEADS.get(case, ())]]
)
@pytest.mark.cpu_only  # where "auto" computes in float32
def test_the_engine_gives_the_tokens_plain_and_with_each_head(case, head):
    prompts = expected(case)["prompts"]
    drafting = head and {"model": str(GOLDEN / head / "head"), "num_speculative_tokens": 3}
    options = {"max_model_len": 96, "max_num_seqs": 4, "dtype": "auto" if head else "float32"}
    with eaglejax.LLM(GOLDEN / "quantised" / case, speculative_config=drafting, **options) as llm:
        results = llm.generate(
            [{"prompt_token_ids": prompt["prompt_token_ids"]} for prompt in prompts],
            eaglejax.SamplingParams(temperature=0, max_tokens=32),
        )
    outputs = [result.outputs[0] for result in results]
    assert [list(out.token_ids) for out in outputs] == [each["token_ids"] for each in prompts]
    assert (sum(sum(out.accepted) for out in outputs) > 0) == bool(head)
