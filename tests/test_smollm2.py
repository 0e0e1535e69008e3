"""The real model, downloaded by name, with the bundled head."""

import pytest

from eaglejax import LLM, SamplingParams
from eaglejax.draft.head_config import head_config
from eaglejax.presets import DEFAULT_MODEL, read_config

QUESTIONS = ["What is the capital of France, and what is it known for?", "Write a Python loop."]
NEW = 32


@pytest.fixture(scope="module")
def llm():
    tree = {"num_speculative_tokens": 3, "eagle_topk": 3, "num_draft_tokens": 6}
    return LLM(DEFAULT_MODEL, tree, max_num_seqs=1, max_num_batched_tokens=6, num_blocks=16)


def test_greedy_tokens_equal_transformers_and_the_bundled_head_earns_its_keep(llm):
    torch = pytest.importorskip("torch")
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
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


def test_the_preset_has_the_bundled_heads_shape(llm):
    pair = llm._engine.pair
    assert (
        head_config(read_config("smollm2-135m").shapes["head"], pair.target.config)
        == pair.head.config
    )
