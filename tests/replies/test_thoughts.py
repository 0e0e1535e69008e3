"""Thoughts: whether the prompt leaves one open, and where it ends."""

import random
from dataclasses import replace

import pytest

from tests.replies.models import MODELS, PLAIN, QWEN, SPELT, USER, chat_of

OPEN, CLOSED = replace(QWEN, cue="<think>\n"), replace(QWEN, cue="<think>\n\n</think>\n\n")
THOUGHT = "<think>\nSix.\n\nSevens.\n</think>\n\n  42\n"


def read(model, said, params=None, **plan):
    chat = chat_of(model)
    plan, params = chat.plan(**plan), params or {}
    reply = chat.read(plan, said, **params)
    assert all(chat.read(plan, said, random.Random(seed), **params) == reply for seed in range(5))
    return reply


@pytest.mark.parametrize(
    ("model", "said", "reasoning", "content"),
    [
        (QWEN, THOUGHT, "Six.\n\nSevens.", "  42\n"),
        (QWEN, "\n<think></think>A</think><think>", "", "A</think><think>"),
        (QWEN, "\n A <think>B</think>", "", "\n A <think>B</think>"),
        (QWEN, f"<{SPELT}think>A</think>", "", "<think>A</think>"),
        (QWEN, f"<think>A</{SPELT}think>B</think>C", "A</think>B", "C"),
        (QWEN, "<think>\nUnfinished\n", "Unfinished\n", ""),
        (QWEN, "\n\n", "", "\n\n"),
        (OPEN, "A<|turn|>\n</think>\n\nB<|turn|>", "A", "B"),
        (OPEN, THOUGHT, "Six.\n\nSevens.", "  42\n"),
        (CLOSED, THOUGHT, "", THOUGHT),
        (replace(QWEN, cue="</think>"), THOUGHT, "", THOUGHT),
        (PLAIN, THOUGHT, "", THOUGHT),
        (MODELS["qwen-in-text"], THOUGHT, "Six.\n\nSevens.", "  42\n"),
        (MODELS["qwen-in-text"], "<thin", "", "<thin"),
        (replace(OPEN, markers=()), "A</thin</think>B", "A</thin", "B"),
        (MODELS["gemma4"], "<|channel>thought\nA\n<channel|>B<channel|>", "A", "B"),
        (replace(MODELS["gemma4"], cue="<|channel>thought\n"), "A<channel|>B", "A", "B"),
    ],
    ids=range(17),
)
def test_the_thought_is_split_from_the_answer(model, said, reasoning, content):
    reply = read(model, said)
    assert (reply.reasoning, reply.content) == (reasoning, content)


def test_tags_in_earlier_turns_do_not_count():
    earlier = {"role": "assistant", "content": "A", "reasoning_content": "B"}
    for text in ("Say <think>", "Say </think>"):
        messages = [USER, earlier, {"role": "user", "content": text}]
        assert read(QWEN, "C", messages=messages).content == "C"
        assert read(QWEN, "<think>C</think>", messages=messages).reasoning == "C"


@pytest.mark.parametrize(
    ("begun", "reasoning", "content"),
    [
        ("<think>\nLet me", "\n\nA", "B"),
        ("<think>\n\n</think>\n\n<think>\nLet me", "\n\nA", "B"),
        ("<think>", "A", "B"),
        ("<think>Hm.</think>It is", "", "\n\nA</think>B"),
        ("The tag <think> is", "", "\n\nA</think>B"),
    ],
    ids=range(5),
)
def test_a_continued_message_says_whether_its_thought_is_open(begun, reasoning, content):
    messages = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": begun}]
    options = {"continue_final_message": True}
    reply = read(QWEN, "\n\nA</think>B", messages=messages, options=options)
    assert (reply.reasoning, reply.content) == (reasoning, content)


def test_a_stop_string_cuts_the_text_where_the_engine_does():
    def cut(stop):
        reply = read(QWEN, "<think>one two</think>three four", {"stop": [stop]})
        return reply.reasoning, reply.content

    assert cut("two") == ("one ", "")
    assert cut("nk>thr") == ("one two</thi", "")
    assert cut("e f") == ("one two", "thre")
    assert cut("two</think>three!") == ("one two", "three four")


def test_the_thoughts_tokens_are_counted_and_it_can_be_left_in_the_content():
    assert read(QWEN, "<think>abc</think>de").reasoning_tokens == 5
    assert read(OPEN, "abc</think>de").reasoning_tokens == 4
    assert read(QWEN, "abc").reasoning_tokens == 0
    reply = read(QWEN, THOUGHT, separate=False)
    assert (reply.reasoning, reply.content) == ("", THOUGHT)


def test_with_nothing_to_look_for_no_token_is_decoded():
    def tokens():
        raise AssertionError("the tokens were read")
        yield

    assert chat_of(CLOSED).plan().parser().feed("A", tokens(), None, None).content == "A"
    chat = chat_of(OPEN)
    parser = chat.plan().parser()
    parser.feed("A</think>B", chat.ids_of("A</think>B"), None, None)
    assert parser.feed("C", tokens(), None, None).content == "C"
