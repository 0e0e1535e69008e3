"""`bad_words` and `allowed_token_ids` against plain decoding in NumPy, alone and with grammars."""

from dataclasses import replace

import numpy as np
import pytest

from eaglejax import LLM, EaglejaxError, SamplingParams, StructuredOutputsParams
from eaglejax.errors import AnswerError
from tests import oracle
from tests.goldens import golden, ids_of, text_of
from tests.grammar.languages import EOS, LANGUAGES

GREEDY = SamplingParams(temperature=0, max_tokens=24)
SETTINGS = [
    GREEDY,
    replace(GREEDY, temperature=0.4, seed=1, top_k=5),
    replace(GREEDY, min_tokens=10, logit_bias={EOS: 100, 7: 2}, repetition_penalty=1.2),
]
PROMPTS = [each["prompt_token_ids"] for each in golden().prompts]
ASCII = 91  # the ids below it are whole characters


def generate(llm, prompts, params):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    return [result.outputs[0] for result in results]


def plain(llm, prompt, params, language=None, likely=()):
    """Every token is one byte, so a word's spelling after a space bans nothing more."""
    words = [ids_of(word.lstrip() or word) for word in params.bad_words or ()]

    def allowed(output):
        legal = language.allowed(output) if language else range(EOS + 1)
        left = [
            token
            for token in legal
            if token in (params.allowed_token_ids or legal)
            and not any([*output, token][-len(word) :] == word for word in words)
        ]
        return left or [EOS]

    target = llm._engine.loaded.target
    return oracle.decode(target, prompt, params, limit=64, likely=likely, allowed=allowed)


def banning_what_it_would_say(llm, prompt, params):
    """Bans a run of each length from the answer, which the earlier bans have changed."""
    for start, length in [(2, 4), (6, 2), (9, 3), (12, 1)]:
        word = generate(llm, [prompt], params)[0].token_ids[start : start + length]
        if word and max(word) < ASCII:
            params = replace(params, bad_words=[*(params.bad_words or ()), text_of(word)])
    return params


def check_a_mixed_batch(llm, prompts):
    cases = []
    for prompt in prompts:
        for params in SETTINGS:
            banning = banning_what_it_would_say(llm, prompt, params)
            few = replace(banning, allowed_token_ids=[*range(0, EOS, 3), EOS])
            cases += [(prompt, params), (prompt, banning), (prompt, few)]
    outputs = generate(llm, *zip(*cases, strict=True))
    for (prompt, params), out in zip(cases, outputs, strict=True):
        assert out.token_ids == plain(llm, prompt, params, likely=out.token_ids)
    free, banned = outputs[0::3], outputs[1::3]
    assert sum(a.token_ids != b.token_ids for a, b in zip(free, banned, strict=True)) > 2
    assert max(max(out.accepted) for out in banned) > 1


def test_a_heads_trees_give_plain_decodings_tokens_and_nothing_compiles(llm):
    llm.warm_up()
    programs = llm._engine.stats().programs
    check_a_mixed_batch(llm, PROMPTS[:2])
    assert llm._engine.stats().programs == programs


def test_so_do_lookups_drafts_which_spell_a_bad_word_from_the_prompt(formal_settings):
    lookup = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 1}
    a, b, c = ids_of("abc")
    # Without the last word, it would repeat the prompt: each letter bans all but its successor.
    cycle = replace(GREEDY, allowed_token_ids=[a, b, c], bad_words=["aa", "ac", "ba", "bb", "cc"])
    cycle = replace(cycle, logit_bias={a: 50})
    with LLM(**formal_settings | {"speculative_config": lookup}) as llm:
        for word in ("cabca", "bcabcabca", "abcabcabcabca"):
            params = replace(cycle, bad_words=[*cycle.bad_words, word])
            (out,) = generate(llm, [prompt := ids_of("abc" * 5)], params)
            assert out.token_ids == plain(llm, prompt, params)
            assert word[:-1] in out.text
            assert word not in out.text
            assert max(out.accepted) > 2


def test_a_word_cannot_begin_in_the_prompt(llm):
    prompt, (b,) = ids_of("aaa"), ids_of("b")
    params = replace(GREEDY, max_tokens=3, logit_bias={b: 100}, bad_words=["ab", "bbb"])
    (out,) = generate(llm, [prompt], params)
    assert out.text.startswith("bb")
    assert out.text != "bbb"


@pytest.mark.usefixtures("patient")
def test_a_grammar_and_bans_both_hold_and_a_complete_grammar_ends(llm):
    language = LANGUAGES["regex"]
    some = ids_of("abcd/0123 onf")  # without EOS
    cases = [
        replace(params, structured_outputs=language.form, bad_words=["aa", "/0", " of"], **more)
        for params in SETTINGS
        for more in ({}, {"allowed_token_ids": some})
    ]
    for params, out in zip(cases, generate(llm, PROMPTS[:1] * 6, cases), strict=True):
        assert out.token_ids == plain(llm, PROMPTS[0], params, language)
        assert (out.finish_reason, out.text in language.texts) == ("stop", True)


def test_with_no_token_left_an_answer_ends_or_else_fails_alone(llm):
    once = replace(GREEDY, allowed_token_ids=ids_of("a"), bad_words=["aa"], min_tokens=5)
    (out,) = generate(llm, PROMPTS[:1], once)
    assert (out.text, out.token_ids[-1], out.finish_reason) == ("a", EOS, "stop")
    form = StructuredOutputsParams(choice=["ab"])
    for changes in ({"ignore_eos": True}, {"structured_outputs": form, "temperature": 1}):
        with pytest.raises(AnswerError, match="left no token for prompt 0") as failure:
            generate(llm, PROMPTS[:2], [replace(once, **changes), GREEDY])
        assert failure.value.results[1].outputs[0].token_ids == plain(llm, PROMPTS[1], GREEDY)


def test_logprobs_stay_raw_and_the_whole_vocabulary_may_be_allowed(llm):
    prompt, scored = PROMPTS[0], replace(GREEDY, max_tokens=6, logprobs=1)
    params = [replace(scored, allowed_token_ids=ids) for ids in ([5], np.arange(EOS + 1))]
    forced, free = generate(llm, [prompt] * 2, params)
    assert (forced.token_ids, free.token_ids) == ([5] * 6, plain(llm, prompt, scored))
    logits = oracle.all_logits(golden().target, prompt + [5] * 5)[len(prompt) - 1 :]
    found = [entry[5].logprob for entry in forced.logprobs]
    assert found == pytest.approx(oracle.log_softmax(logits)[:, 5], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"allowed_token_ids": []}, "at least one token id"),
        ({"allowed_token_ids": "12"}, "at least one token id"),
        ({"allowed_token_ids": [3, 96]}, "allowed_token_ids holds token id 96"),
        ({"allowed_token_ids": range(2**40)}, "allowed_token_ids holds token id 96"),
        ({"allowed_token_ids": [1.0]}, "not a token id"),
        ({"bad_words": "word"}, "list of non-empty strings"),
        ({"bad_words": [""]}, "list of non-empty strings"),
        ({"bad_words": ["a" * 2048]}, "at most 4096 tokens.* have 4097"),
        ({"bad_words": ["a" * 10**6]}, "65536 characters"),
        ({"bad_words": ["\ud800"]}, "bad_words.*not valid Unicode"),
        ({"bad_words": ["a"], "allowed_token_ids": ids_of("a")}, "bans every token"),
    ],
)
def test_a_bad_ban_is_refused(llm, settings, cause):
    with pytest.raises(EaglejaxError, match=cause):
        generate(llm, PROMPTS[:1], SamplingParams(**settings))
