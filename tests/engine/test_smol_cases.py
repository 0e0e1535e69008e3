"""Prompt ids, EOS sets and stop strings with SmolLM2's files. Figures are Transformers' or vLLM's.

The quick tests hand the engine's requests the known answer. The exhaustive ones run the model.
"""

from dataclasses import replace
from itertools import pairwise

import pytest

from eaglejax import LLM, EaglejaxError, SamplingParams
from eaglejax.checkpoint.load import read_target_config
from eaglejax.engine.bans import read_bans
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.prompts import read_chat, read_prompt
from eaglejax.engine.request import RequestRules
from eaglejax.engine.scheduler_output import SampledToken
from eaglejax.tokenizer.tokenizer import load_tokenizer
from tests.engine import smol
from tests.engine.smol import ANSWER, EOS_FILES, FRANCE, HI, HI_IN_PARTS, STOPS, TEXT

pytestmark = pytest.mark.hub

GREEDY = SamplingParams(temperature=0, max_tokens=40, logprobs=0)
SMALL = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 8, "num_blocks": 16}
PADDING_ID, PADDED_SIZE = 49_200, 49_216


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return LoadedModels(
        None, tokenizer=load_tokenizer(smol.with_bos(tmp_path_factory.mktemp("bos")))
    )


def answered(pair, tokens, params=GREEDY, each_round=8, eos=(2,)):
    """The output and the stream's text, if every draft is accepted."""
    rules = RequestRules(PADDED_SIZE, eos, 100, 100, pair.tokenizer)
    (request,), deltas = rules.samples(read_chat(pair, FRANCE).token_ids, params), []
    request.on_round = deltas.append
    later = [tokens[start : start + each_round] for start in range(1, len(tokens), each_round)]
    for emitted in [tokens[:1], *later]:
        if not request.finished:
            drafts = len(emitted) - 1
            request.add_round([SampledToken(token, 0, 1, ()) for token in emitted], drafts, drafts)
    return request.output, "".join(delta.text for delta in deltas)


def test_a_first_token_is_added_to_text_but_not_again_to_a_chat(pair):
    chat = read_chat(pair, HI).token_ids
    assert (len(chat), chat[:2]) == (31, [1, 9690])
    assert read_chat(pair, HI_IN_PARTS).token_ids == chat
    assert read_prompt(pair, "Hi").token_ids == [1, 26843]


def test_text_is_split_as_autotokenizer_splits_it_where_tokenizer_json_differs(pair):
    assert read_prompt(pair, "x =\n    12").token_ids == [1, 104, 446, 472, 216, 33, 34]


@pytest.mark.parametrize("files", EOS_FILES)
def test_eos_comes_from_any_of_three_files(pair, tmp_path, files):
    eos = read_target_config(smol.with_eos(tmp_path, *files), "float32")[0].eos_token_ids
    out, _ = answered(pair, [*ANSWER, 198], eos=eos)
    assert (out.token_ids, out.text, out.finish_reason) == (ANSWER, TEXT, "stop")


def test_an_id_that_the_tokenizer_lacks_has_no_text(pair):
    out, streamed = answered(pair, [504, PADDING_ID, 3575], replace(GREEDY, max_tokens=3))
    assert out.text == streamed == "The capital"
    assert out.logprobs[1][PADDING_ID].decoded_token == ""


@pytest.mark.parametrize(("settings", "text", "count"), STOPS)
def test_stop_strings_end_an_answer_as_if_tokens_came_one_at_a_time(pair, settings, text, count):
    for each_round in range(1, 8):
        out, streamed = answered(pair, ANSWER, replace(GREEDY, **settings), each_round)
        assert (out.text, streamed, out.token_ids) == (text, text, ANSWER[:count])
        assert len(out.logprobs) == count
        drafts = [i for i in range(1, 7) if i % each_round]  # the target adds each round's last
        assert sum(out.accepted) == sum(i < count for i in drafts)


@pytest.mark.exhaustive
def test_the_model_with_a_first_token(tmp_path):
    with LLM(smol.with_bos(tmp_path), None, **SMALL) as llm:
        for result in llm.chat([HI, HI_IN_PARTS], replace(GREEDY, max_tokens=1)):
            assert result.outputs[0].token_ids == [19556]
            assert result.outputs[0].cumulative_logprob == pytest.approx(-0.114, abs=1e-3)
        assert llm.generate(["Hi"], replace(GREEDY, max_tokens=1))[0].outputs[0].token_ids == [198]


@pytest.mark.exhaustive
@pytest.mark.parametrize("files", EOS_FILES)
def test_the_model_with_each_eos(tmp_path, files):
    with LLM(smol.with_eos(tmp_path, *files), None, **SMALL) as llm:
        (out,) = llm.chat(FRANCE, GREEDY)[0].outputs
    assert (out.token_ids, out.finish_reason) == (ANSWER, "stop")


@pytest.mark.exhaustive
def test_the_model_with_more_rows_than_tokens(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    file = smol.linked(tmp_path) / "model.safetensors"
    tensors, name = load_file(file), "model.embed_tokens.weight"
    tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, 64))
    file.unlink()
    save_file(tensors, file)
    smol.edit(tmp_path / "config.json", vocab_size=PADDED_SIZE)
    params = replace(GREEDY, logit_bias={PADDING_ID: 100}, max_tokens=3, logprobs=1)
    with LLM(tmp_path, None, **SMALL) as llm:
        (result,) = llm.chat(FRANCE, params)
        assert (result.outputs[0].token_ids, result.outputs[0].text) == ([PADDING_ID] * 3, "")
        assert [delta.text for delta in llm.stream(FRANCE, params)] == [""] * 3
        llm.generate({"prompt_token_ids": [*result.prompt_token_ids, PADDING_ID]}, params)
        with pytest.raises(EaglejaxError, match="outside the vocabulary"):
            llm.generate({"prompt_token_ids": [PADDED_SIZE]}, params)


@pytest.mark.exhaustive
@pytest.mark.parametrize("drafter", [None, {"method": "eagle3"}, {"method": "ngram"}])
def test_the_model_with_stop_strings_and_extreme_numbers(drafter):
    config = drafter and drafter | {"num_speculative_tokens": 3}
    with LLM(smol.smol_folder(), config, **SMALL) as llm:
        for settings, text, count in STOPS:
            (out,) = llm.chat(FRANCE, replace(GREEDY, **settings))[0].outputs
            assert (out.text, out.token_ids, len(out.logprobs)) == (text, ANSWER[:count], count)
            assert "".join(d.text for d in llm.stream(FRANCE, replace(GREEDY, **settings))) == text
        cold = [SamplingParams(temperature=t, max_tokens=1, seed=0) for t in (1e-38, 1e-40)]
        for result in llm.generate(["My favourite animal is the"] * 2, cold):
            assert result.outputs[0].token_ids == [17032]


@pytest.mark.parametrize("each_round", [1, 8])
@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"stop": ["ran"], "include_stop_str_in_output": True}, "The capital of Fran"),
        ({"stop": ["of Fr"], "include_stop_str_in_output": True}, "The capital of Fr"),
        ({"stop_token_ids": [282], "include_stop_str_in_output": True}, "The capital of"),
        ({"include_stop_str_in_output": True}, smol.TEXT),
        ({"skip_special_tokens": False}, smol.TEXT),
        ({"skip_special_tokens": False, "ignore_eos": True}, smol.TEXT + "<|im_end|>"),
        ({"skip_special_tokens": False, "ignore_eos": True, "stop": "_end"}, smol.TEXT + "<|im"),
        (
            {"skip_special_tokens": False, "include_stop_str_in_output": True},
            smol.TEXT + "<|im_end|>",
        ),
    ],
)
def test_stops_and_special_tokens_are_shown_on_request(pair, settings, text, each_round):
    params = replace(GREEDY, max_tokens=len(smol.ANSWER), **settings)
    output, streamed = answered(pair, smol.ANSWER, params, each_round)
    assert (output.text, streamed) == (text, text)


def test_a_bad_word_is_spelt_with_and_without_a_space_and_with_no_first_token(pair):
    words = [" Paris", "Eiffel Tower", "\n"]
    bans = read_bans(replace(GREEDY, bad_words=words), PADDED_SIZE, pair.tokenizer)
    ends = [place + 1 for place, distance in enumerate(bans.distances) if distance == 0]
    spelt = [bans.word_tokens[start:end] for start, end in pairwise([0, *ends])]
    assert pair.tokenizer.backend.batch_decode(spelt) == [
        *("Paris", " Paris", "Eiffel Tower", " Eiffel Tower", "\n", " \n")
    ]
