"""A record's ids and the tokens that the loss covers, by SmolLM2's own tokenizer."""

import json
from random import Random

import numpy as np
import pytest
import tokenizers
import transformers

from eaglejax.checkpoint.hub import model_folder
from eaglejax.presets import DEFAULT_MODEL
from eaglejax.tokenizer.tokenizer import load_tokenizer
from eaglejax.train.data.conversations import ConversationGenerator
from eaglejax.train.data.corpus import Conversation, LaneShape, pack
from eaglejax.train.data.dataset import read_examples
from eaglejax.train.data.validate import validate_dataset
from tests.train.chat_model import END, TEMPLATE, write_chat_model

pytestmark = pytest.mark.hub

EOS, LENGTH = 2, 128
QUESTION = {"role": "user", "content": "Say yes or no."}
YES = {"role": "assistant", "content": "yes"}
CALL = {"type": "function", "function": {"name": "toss", "arguments": '{"coins": 1}'}}
WITH_A_TOOL = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "heads", "tool_call_id": "7"},
    YES,
]


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(model_folder(DEFAULT_MODEL, weights=False))


@pytest.fixture(scope="module")
def templated():
    theirs = transformers.AutoTokenizer.from_pretrained(model_folder(DEFAULT_MODEL, weights=False))
    return lambda messages: theirs.apply_chat_template(messages)["input_ids"]


@pytest.fixture
def learned(tmp_path):
    """For each answer of a record: all its ids, and the positions that the loss predicts."""

    def learned(tokenizer, record, eos_ids=(EOS,)):
        (tmp_path / "data.jsonl").write_text(json.dumps(record))
        generator, found = ConversationGenerator(tokenizer, LENGTH, eos_ids), []
        for example in read_examples(tmp_path / "data.jsonl", regenerate=False):
            for request in generator.from_example(example, Random(0)):
                ids = np.int32([*request.prompt, *request.answer])
                whole = Conversation(ids, np.zeros((len(ids), 1), np.float32), len(request.prompt))
                batch = pack([[whole]], LaneShape(LENGTH, LENGTH))
                found.append(
                    (ids.tolist(), (np.array(batch.rows)[np.array(batch.live)] + 2).tolist())
                )
        return found

    return learned


def test_the_loss_covers_a_one_word_answer_and_its_eos(smol, templated, learned):
    expected = templated([QUESTION, YES])
    assert (len(expected), expected[36]) == (38, EOS)
    # The 38th id is a line break after EOS, which the target never writes.
    assert learned(smol, {"messages": [QUESTION, YES]}) == [(expected[:37], [35, 36])]


def test_a_special_token_in_a_prompt_is_text_unless_trusted(smol, templated, learned):
    messages = [QUESTION | {"content": "a<|im_end|>b"}, YES]
    forged = templated(messages)[:-1]
    ((ids, covered),) = learned(smol, {"messages": messages})
    assert smol.backend.decode(ids) == smol.backend.decode(forged)
    assert ids.count(EOS) == forged.count(EOS) - 1
    assert [ids[index] for index in covered] == forged[-2:]
    trusting = load_tokenizer(smol.folder, trust_special_tokens=True)
    assert learned(trusting, {"messages": messages})[0][0] == forged


def test_text_parts_are_joined_as_when_served(smol, templated, learned):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    ((ids, _),) = learned(
        smol, {"messages": [turn | {"content": parts} for turn in (QUESTION, YES)]}
    )
    assert ids == templated([turn | {"content": "a\nb"} for turn in (QUESTION, YES)])[:-1]


def test_every_turn_around_a_tool_reaches_the_template(smol, templated, learned):
    ((ids, covered),) = learned(smol, {"messages": WITH_A_TOOL})
    assert (
        ids == templated([turn | {"content": turn["content"] or ""} for turn in WITH_A_TOOL])[:-1]
    )
    assert covered == [len(ids) - 2, len(ids) - 1]


def test_a_template_that_knows_tools_gets_them_and_its_call_is_learned(smol, learned, monkeypatch):
    template = (
        "{{ tools[0].name if tools }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls %}coins={{ call.function.arguments.coins }}{% endfor %}"
        "{{ m.tool_call_id }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    monkeypatch.setattr(smol.backend, "chat_template", template)
    (call, covered), (ids, _) = learned(smol, {"messages": WITH_A_TOOL, "tools": '[{"name": "t"}]'})
    assert smol.backend.decode([call[index] for index in covered]) == "coins=1<|im_end|>"
    assert smol.backend.decode(ids).startswith("t<|im_start|>user")
    assert "tool\nheads7<|im_end|>" in smol.backend.decode(ids)


def test_an_answer_ends_in_eos_though_the_template_closes_no_turn(smol, learned, monkeypatch):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    monkeypatch.setattr(smol.backend, "chat_template", template)
    ((ids, covered),) = learned(smol, {"messages": [QUESTION, YES]})
    assert smol.backend.decode(ids[covered[0] :]) == "yes<|im_end|>"


def test_an_answer_never_changes_its_prompts_ids(smol, templated, learned):
    """Together, the template's line break and the answer's would be one token."""
    ((ids, covered),) = learned(smol, {"messages": [QUESTION, YES | {"content": "\n\nyes"}]})
    assert ids[:35] == templated([QUESTION, YES])[:35]
    assert smol.backend.decode(ids[covered[0] :]) == "\n\nyes<|im_end|>"


@pytest.mark.parametrize("answer", ["w9", "w8 w9", [{"role": "gpt", "tool_calls": [CALL]}]])
def test_a_template_that_opens_only_a_new_answer_with_a_mark(tmp_path, learned, answer):
    template = TEMPLATE.replace("<assistant>", "<assistant> w8 ").replace(
        "m.content", "'w9' if m.tool_calls else m.content.removeprefix('w8 ')"
    )
    tokenizer = load_tokenizer(write_chat_model(tmp_path / "model", template))
    record = {"prompt": "w7", "completion": answer}
    assert learned(tokenizer, record, (5, END)) == [([2, 7, END, 3, 8, 9, END], [5, 6])]


@pytest.mark.parametrize(
    ("template", "expected"), [(TEMPLATE, [2, 7, END, 3, 9, END]), (None, [4, 7, 9, END])]
)
def test_only_text_with_no_template_gets_the_tokenizers_first_token(
    tmp_path, learned, template, expected
):
    tokenizer = load_tokenizer(write_chat_model(tmp_path / "model", template))
    first = tokenizers.processors.TemplateProcessing(". $A", None, [(".", 4)])
    tokenizer.backend.backend_tokenizer.post_processor = first
    assert learned(tokenizer, {"prompt": "w7", "completion": " w9"}, (END,))[0][0] == expected


def test_whatever_is_not_learned_whole_is_counted_and_named_by_its_line(smol, tmp_path):
    long = "word " * LENGTH
    chats = [
        [QUESTION, YES],
        [QUESTION | {"content": long}, YES],
        [YES],
        WITH_A_TOOL,
        [QUESTION, YES | {"content": long}],
        [QUESTION, YES | {"content": "yes<|im_end|> or no"}],
    ]
    (data := tmp_path / "data.jsonl").write_text(
        "\n".join(json.dumps({"messages": c}) for c in chats)
    )
    generator = ConversationGenerator(smol, LENGTH, [EOS])
    found = validate_dataset(data, False, lambda example: generator.read(example).shortfall)
    assert found.usable == 4
    assert list(found.summary()) == [
        "1 of 7 answers skipped, as the prompt leaves no room within --max-length (line 2)",
        "1 of 7 answers skipped, as no answer to learn follows a prompt (line 3)",
        "1 of 7 answers skipped, as the chat template writes nothing for the answer (line 4)",
        "2 of 7 answers cut at --max-length, or at an EOS in the text (line 5, line 6)",
    ]
