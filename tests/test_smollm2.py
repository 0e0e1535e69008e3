"""The real model, downloaded by name, with the bundled head."""

import numpy as np
import pytest

from benchmarks.structured import is_valid, schema_of
from eaglejax import LLM, SamplingParams, StructuredOutputsParams
from eaglejax.draft.eagle.checkpoint import head_config
from eaglejax.grammar.params import WHITESPACE
from eaglejax.presets import DEFAULT_MODEL, read_config

pytestmark = [pytest.mark.hub, pytest.mark.cpu_only]  # elsewhere "auto" is not float32

QUESTIONS = ["What is the capital of France, and what is it known for?", "Write a Python loop."]
NEW = 32


@pytest.fixture(scope="module")
def llm():
    tree = {"num_speculative_tokens": 3, "eagle_topk": 3, "num_draft_tokens": 6}
    return LLM(DEFAULT_MODEL, tree, max_num_seqs=1, max_num_batched_tokens=6, num_blocks=16)


@pytest.fixture(scope="module")
def reference():
    torch = pytest.importorskip("torch")
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    return tokenizer, model


def test_greedy_tokens_equal_transformers_and_the_bundled_head_earns_its_keep(llm, reference):
    tokenizer, model = reference
    accepted = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=NEW)[0].tolist()
        (result,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=NEW))
        out = result.outputs[0]
        assert result.prompt_token_ids + out.token_ids == expected
        assert out.text == tokenizer.decode(out.token_ids, skip_special_tokens=True)
        accepted += out.accepted
    assert sum(accepted) / len(accepted) > 0.5


def test_json_equals_transformers_under_a_fresh_matcher_and_its_punctuation_is_drafted(
    llm, reference
):
    import llguidance.hf
    import torch

    tokenizer, model = reference
    schema = schema_of({"river_name": "string", "length_km": "integer", "is_navigable": "boolean"})
    params = SamplingParams(
        temperature=0, max_tokens=64, structured_outputs=StructuredOutputsParams(json=schema)
    )
    (result,) = llm.chat([{"role": "user", "content": "Describe the Nile in JSON."}], params)
    out, prompt = result.outputs[0], result.prompt_token_ids
    assert out.finish_reason == "stop"
    assert is_valid(out.text, schema)

    grammar = llguidance.LLMatcher.grammar_from_json_schema(
        schema, defaults={"whitespace_pattern": WHITESPACE}
    )
    matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer), grammar)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + out.token_ids])).logits[0, len(prompt) - 1 : -1]
    for token, row in zip(out.token_ids, logits.numpy(), strict=True):
        is_legal = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
        assert token == np.where(is_legal, row, -np.inf).argmax()
        matcher.consume_token(token)
    assert sum(out.accepted) / len(out.accepted) > 1.5


def test_the_preset_has_the_bundled_heads_shape(llm):
    pair = llm._engine.loaded
    assert (
        head_config(read_config("smollm2-135m").shapes["head"], pair.target.config)
        == pair.head.config
    )
