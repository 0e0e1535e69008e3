"""Each family through the paged cache, and through all else that takes a target."""

from functools import cache

import jax
import numpy as np
import pytest
from flax import nnx

import eaglejax
from eaglejax.checkpoint.weights import named_variables
from tests.models.references import (
    NEW,
    PROMPTS,
    TOKENS,
    TREE,
    assert_decoded_as,
    decode,
    decodings,
    random_model,
    reference_logits,
    torch,
)
from tests.tiny import tiny_head


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    @cache
    def load(case):
        model, folder = random_model(case), tmp_path_factory.mktemp(case)
        model.save_pretrained(folder)
        return model, eaglejax.load_target(folder, "float32"), folder

    return load


@pytest.mark.parametrize(
    ("case", "way"), decodings("mistral plain", "gemma3 plain", "glm tree", "gemma4-shared tree")
)
def test_decoding_matches_far_past_the_window(case, way, loaded):
    model, target, _ = loaded(case)
    assert_decoded_as(model, decode(target, tiny_head(target) if way == "tree" else None), way)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["glm", "gemma4-shared"])
def test_the_engine_matches_with_a_prompt_in_chunks(case, loaded):
    model, target, folder = loaded(case)
    eaglejax.save(tiny_head(target), folder / "head")
    llm = eaglejax.LLM(
        folder, TREE | {"model": folder / "head"}, dtype="float32",
        max_num_seqs=1, max_num_batched_tokens=8, block_size=4,
    )  # fmt: skip
    prompt, params = PROMPTS[0].tolist(), eaglejax.SamplingParams(temperature=0, max_tokens=NEW)
    tokens = list(llm.generate([{"prompt_token_ids": prompt}], params)[0].outputs[0].token_ids)
    assert (
        tokens == reference_logits(model, [prompt + tokens])[0, -NEW - 1 : -1].argmax(-1).tolist()
    )


@pytest.mark.parametrize(
    "case",
    [
        "gemma4-moe",
        *(pytest.param(case, marks=pytest.mark.exhaustive) for case in ("glm", "gemma4-shared")),
    ],
)
def test_scores_and_their_gradients_match(case, loaded):
    target, model = loaded(case)[1], random_model(case).requires_grad_(True)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # or torch would zero that row's gradient
    logprobs = reference_logits(model)[:, :-1].log_softmax(-1)
    expected = logprobs.gather(-1, torch.tensor(TOKENS[:, 1:, None])).mean()
    expected.backward()

    def mean_score(target):
        return eaglejax.score(target, TOKENS, [48, 48])[:, 1:].mean()

    found, gradient = jax.jit(jax.value_and_grad(mean_score))(target)
    assert found == pytest.approx(expected.item(), abs=1e-4)
    ours = named_variables(gradient)
    for name, weight in model.named_parameters():
        found = ours[name.removeprefix("model.")][...]
        np.testing.assert_allclose(found, weight.grad, atol=1e-4, rtol=1e-3, err_msg=name)
    assert not any(each.any() for each in jax.tree.leaves(nnx.state(gradient, nnx.Not(nnx.Param))))


@pytest.mark.parametrize("case", ["glm", "gemma4-shared"])
def test_a_saved_target_loads_as_it_was(case, loaded, tmp_path):
    target = loaded(case)[1]
    eaglejax.save(target, tmp_path)
    again = eaglejax.load_target(tmp_path, "float32")
    assert again.config == target.config
    jax.tree.map(np.testing.assert_array_equal, again, target)
