"""`/v1/completions`: its forms of prompt, its echo and its log-probabilities."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tokenizers
import transformers
from openai.types import Completion

from eaglejax.engine import request as engine_request
from eaglejax.engine.outputs import CompletionOutput, Logprob
from eaglejax.serve.http.logprobs import CompletionLogprobs, chat_logprobs, echoed_logprobs
from eaglejax.tokenizer.tokenizer import load_tokenizer
from tests import oracle
from tests.goldens import golden
from tests.serve.http_clients import (
    CHARACTERS,
    EOS,
    greedy_text,
    ids_of,
    post,
    served,
    write_json_model,
)
from tests.serve.servers import until


def complete(client, prompt, **fields):
    return post(client, "/v1/completions", prompt=prompt, **{"temperature": 0} | fields)


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


@pytest.mark.parametrize("prompt", ["Once", ["Once"], ids_of("Once"), [ids_of("Once")]])
def test_each_form_of_prompt_gets_16_tokens(openai_client, prompt):
    reply = Completion.model_validate(complete(openai_client, prompt), strict=True)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (greedy_text("Once", 16), "length")


def test_min_tokens_lifts_that_default(openai_client):
    assert complete(openai_client, "Once", min_tokens=20)["usage"]["completion_tokens"] == 20


def test_a_list_longer_than_the_queue_is_served_in_turn(openai_client):
    prompts = [f"Item {number}" for number in range(11)]
    expected = [greedy_text(prompt, 3) for prompt in prompts for _ in range(2)]
    request = {"n": 2, "max_tokens": 3}
    whole = complete(openai_client, prompts, **request)
    assert [choice["index"] for choice in whole["choices"]] == list(range(22))
    assert texts(whole) == expected

    request |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = complete(openai_client, prompts, **request)
    streamed = [""] * 22
    for (piece,) in (chunk["choices"] for chunk in chunks):
        streamed[piece["index"]] += piece["text"]
    assert (streamed, last["choices"]) == (expected, [])
    for usage in (whole["usage"], last["usage"]):
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len("".join(prompts)), 66)


def test_a_long_list_leaves_room_for_others_until_the_queue_is_full(http_server, openai_client):
    (engine := http_server[0]).hold()
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(complete, openai_client, ["Hi"] * 9, max_tokens=1)]
        until(lambda: len(engine.scheduler.requests) == 4)
        replies.append(pool.submit(complete, openai_client, ["Hi"] * 9, max_tokens=1))
        until(lambda: len(engine.scheduler.requests) == 6)
        with pytest.raises(openai.RateLimitError, match="the queue is full"):
            complete(openai_client, "Hi", stream=True)
        engine.release()
    assert [texts(reply.result()) for reply in replies] == [[greedy_text("Hi", 1)] * 9] * 2


@pytest.mark.parametrize("bad", ["", "long " * 200, [10**6], [1.5], [[1]]])
def test_a_bad_prompt_late_in_a_list_is_refused_before_any_is_served(openai_client, bad):
    with pytest.raises(openai.BadRequestError, match="prompt 9: "):
        complete(openai_client, ["Hi"] * 9 + [bad], stream=True)


@pytest.mark.parametrize("max_tokens", [0, 1, 4])
def test_echo_scores_the_prompt_as_the_oracle_does(openai_client, max_tokens):
    """With `max_tokens=1`, this is lm-evaluation-harness's request."""
    prompt = "A kettle boils"
    text = prompt + (greedy_text(prompt, max_tokens) if max_tokens else "")
    rows = oracle.log_softmax(oracle.all_logits(golden().target, ids_of(text)))[:-1]
    request = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 1234, "n": 2}
    reply = complete(openai_client, [ids_of(prompt), prompt], **request)
    assert reply["usage"]["completion_tokens"] == 4 * max_tokens
    assert texts(reply) == [text] * 4
    for scores in (choice["logprobs"] for choice in reply["choices"]):
        assert (scores["tokens"], scores["text_offset"]) == (list(text), list(range(len(text))))
        (first, *own), (first_top, *tops) = scores["token_logprobs"], scores["top_logprobs"]
        assert first is first_top is None
        for row, token, logprob, top in zip(rows, ids_of(text)[1:], own, tops, strict=True):
            expected = {CHARACTERS[each]: row[each] for each in (token, row.argmax())}
            assert top == pytest.approx(expected, abs=1e-4)
            assert (logprob == max(top.values())) == (token == row.argmax())


def test_a_streamed_echo_holds_what_a_whole_one_does(openai_client):
    request = {"echo": True, "logprobs": 0, "max_tokens": 7, "return_token_ids": True}
    (whole,) = complete(openai_client, "Once", **request)["choices"]
    pieces = [c["choices"][0] for c in complete(openai_client, "Once", **request, stream=True)]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    assert [n for piece in pieces for n in piece["logprobs"]["text_offset"]] == list(range(11))
    assert whole["prompt_token_ids"] + whole["token_ids"] == ids_of(whole["text"])


def test_prompt_logprobs_in_vllms_form(openai_client):
    rows = oracle.log_softmax(oracle.all_logits(golden().target, ids_of("Once")))
    (choice,) = complete(openai_client, "Once", prompt_logprobs=0, max_tokens=1)["choices"]
    first, *entries = choice["prompt_logprobs"]
    assert first is None
    for row, token, entry in zip(rows[:-1], ids_of("nce"), entries, strict=True):
        assert entry == {
            str(token): {
                "logprob": pytest.approx(row[token], abs=1e-4),
                "rank": (row >= row[token]).sum(),
                "decoded_token": CHARACTERS[token],
            }
        }


def test_a_prompt_gets_its_bos_as_in_transformers(json_engine, tmp_path):
    path = write_json_model(tmp_path / "model") / "tokenizer.json"
    pipeline = tokenizers.Tokenizer.from_file(str(path))
    bos = [(EOS, CHARACTERS.index(EOS))]
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(f"{EOS} $A", None, bos)
    pipeline.save(str(path))
    expected = transformers.AutoTokenizer.from_pretrained(path.parent)("Once").input_ids
    assert expected == ids_of(f"{EOS}Once")

    with served(json_engine(path.parent)) as (_, client):
        request = {"return_token_ids": True, "echo": True, "logprobs": 0, "max_tokens": 1}
        (choice,) = complete(client, "Once", **request)["choices"]
        (bare,) = complete(client, "Once", **request, add_special_tokens=False)["choices"]
        assert (
            choice["prompt_token_ids"]
            == post(client, "/tokenize", prompt="Once")["tokens"]
            == expected
        )
        tokens = post(client, "/tokenize", prompt="Once", add_special_tokens=False)["tokens"]
        assert bare["prompt_token_ids"] == tokens == expected[1:]
    assert choice["text"] == "Once" + greedy_text(f"{EOS}Once", 1)
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 4]


def test_the_pieces_of_a_character_keep_their_bytes_and_their_scores(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pipeline = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    pipeline.save(str(write_json_model(tmp_path / "model") / "tokenizer.json"))
    tokenizer, ids = load_tokenizer(tmp_path / "model"), pipeline.encode("øl").ids
    other = pipeline.encode("é").ids[1]
    entries = [{i: Logprob(float("-inf"), 9, None), other: Logprob(-1, 1, None)} for i in ids]
    output = CompletionOutput(0, "øl", ids, logprobs=entries)

    assert [bytes(each["bytes"]) for each in chat_logprobs(tokenizer, output, 1)] == [
        b"\xc3",
        b"\xb8",
        b"l",
    ]
    columns = CompletionLogprobs(tokenizer, True).of_answer(output)
    assert columns["top_logprobs"][0] == {r"bytes:\xa9": -1, r"bytes:\xc3": -9999}
    assert columns["text_offset"] == [0, 0, 1]
    unfinished = echoed_logprobs(tokenizer, [ids[2], ids[0]], [None, None], "l\ufffd")
    assert unfinished["text_offset"] == [0, 1]


def test_a_list_of_prompts_has_its_bans_read_once(openai_client, monkeypatch):
    reads, read_bans = [], engine_request.read_bans
    monkeypatch.setattr(engine_request, "read_bans", lambda *a: reads.append(a) or read_bans(*a))
    reply = complete(openai_client, ["a", "b", "c"], allowed_token_ids=ids_of("x"), max_tokens=2)
    assert (texts(reply), len(reads)) == (["xx"] * 3, 1)
