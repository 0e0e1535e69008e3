"""`generation_config.json`: each key is applied as Transformers applies it, or refused."""

import json

import numpy as np
import pytest

import eaglejax
from eaglejax import LLM, SamplingParams
from eaglejax.checkpoint.generation_config import KNOWN_KEYS
from eaglejax.cli.flags import ModelFlags
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from tests.goldens import golden, ids_of, text_of, write_chat_model
from tests.models.folders import VOCAB, llama, refused, write_folder
from tests.models.references import torch, transformers

PROMPT, NEW = ids_of("Hi THERE"), 10
# The keys that cannot change a token: of speed, of the results' form, and of refused searches.
WITHOUT_EFFECT = """
    use_cache cache_config max_cache_len compile_config disable_compile continuous_batching_config
    low_memory prefill_chunk_size use_mtp is_assistant num_assistant_tokens speculation_type
    num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens
    max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    renormalize_logits remove_invalid_values pad_token_id bos_token_id decoder_start_token_id
    early_stopping length_penalty diversity_penalty num_beam_groups
    transformers_version _from_model_config
""".split()  # noqa: SIM905


def transformers_answer(folder, **keys):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    ids = torch.tensor([PROMPT])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), **keys)
    return out[0, len(PROMPT) :].tolist()


def with_keys(folder, **keys):
    write_folder(folder, *llama())
    (folder / "generation_config.json").write_text(json.dumps(keys))
    return folder


@pytest.fixture(scope="module")
def suppressing(tmp_path_factory):
    """A model that bans three tokens of its own greedy answer, and that answer."""
    free = transformers_answer(golden().target_folder, do_sample=False, max_new_tokens=NEW)
    first, second, third = list(dict.fromkeys(free))[:3]
    keys = {"suppress_tokens": [first, second, 1000], "bad_words_ids": [[third], [95]]}
    keys |= {"eos_token_id": 95, "do_sample": False, "temperature": 5.0}
    folder = tmp_path_factory.mktemp("suppressing") / "model"
    return write_chat_model(folder, **keys, max_length=len(PROMPT) + NEW), {first, second, third}


def test_llm_answers_as_transformers_does(suppressing):
    folder, banned = suppressing
    drafting = {"model": golden().folder / "head", "num_speculative_tokens": 3}
    with LLM(folder, drafting, "float32", max_model_len=64, max_num_seqs=1) as llm:

        def answer(params=None, prompt=PROMPT):
            return list(llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0].token_ids)

        assert answer() == transformers_answer(folder)
        # A request's own settings replace the defaults, but lift no ban.
        urged = SamplingParams(seed=0, max_tokens=20, logit_bias=dict.fromkeys(banned, 100))
        assert banned.isdisjoint(answer(urged))
        assert answer(SamplingParams(max_tokens=3, logit_bias={95: 100})) == [95]
        with refused("too long", "max_length", "max_tokens"):
            answer(prompt=PROMPT * 3)
        llm.update_weights(golden().target)  # a trainer's copy, which bans nothing
        assert answer() == transformers_answer(folder)


def test_generate_suppresses_tokens_and_score_does_not(suppressing):
    folder, banned = suppressing
    target, expected = eaglejax.load_target(folder, "float32"), transformers_answer(folder)
    out = eaglejax.generate(
        target, golden().head, [PROMPT], [len(PROMPT)], temperature=0, max_new_tokens=NEW
    )
    assert out.tokens[0, : out.lengths[0]].tolist() == expected

    text = [PROMPT + expected + sorted(banned)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    rows = model(torch.tensor(text)).logits[0].log_softmax(-1).detach().numpy()
    raw = rows[np.arange(len(rows) - 1), text[0][1:]]
    np.testing.assert_allclose(eaglejax.score(target, text, [len(rows)])[0, 1:], raw, atol=1e-3)
    generated = raw[len(PROMPT) - 1 :][: len(expected)]
    np.testing.assert_allclose(out.logprobs[0, : len(expected)], generated, atol=1e-3)


def test_a_save_keeps_the_suppressed_tokens(tmp_path):
    target = eaglejax.load_target(with_keys(tmp_path / "model", suppress_tokens=[7, 3]))
    eaglejax.save(target, tmp_path / "saved")
    assert eaglejax.load_target(tmp_path / "saved").config.suppressed_ids == (3, 7)


def test_every_key_of_transformers_has_been_considered():
    assert vars(transformers.GenerationConfig()).keys() - {*KNOWN_KEYS, *WITHOUT_EFFECT} == set()


@pytest.mark.parametrize(
    ("keys", "defaults"),
    [
        (transformers.GenerationConfig._get_default_generation_params(), None),
        ({"do_sample": True, "penalty_alpha": 0.6, "chat_format": "chatml"}, {}),
        ({"do_sample": False, "typical_p": 0.5}, {"temperature": 0}),
        ({"max_length": 9, "max_new_tokens": 4}, {"max_tokens": 4}),
        ({"min_length": 9, "min_new_tokens": 2}, {"min_tokens": 2}),
        ({"stop_strings": text_of([1, 2])}, {"stop": text_of([1, 2])}),
        ({"cache_implementation": "hybrid", "begin_suppress_tokens": []}, {}),
    ],
)
def test_keys_become_the_default_params(tmp_path, keys, defaults):
    expected = {"temperature": 0, "top_k": 50} if defaults is None else defaults
    assert load_models(
        EngineArgs(with_keys(tmp_path, **keys), None)
    ).default_params == SamplingParams(**expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("num_return_sequences", 2),
        ("penalty_alpha", 0.6),
        ("typical_p", 0.9),
        ("no_repeat_ngram_size", 3),
        ("min_length", 30),
        ("bad_words_ids", [[3], [4, 5]]),
        ("begin_suppress_tokens", [3]),
        ("sequence_bias", [[[3], 2.0]]),
        ("forced_eos_token_id", 0),
        ("watermarking_config", {}),
        ("cache_implementation", "quantized"),
    ],
)
def test_an_unsupported_key_is_refused_until_it_is_overridden(tmp_path, key, value):
    with_keys(tmp_path, **{key: value}, top_k=5)
    with refused(repr(key), "generation_config.json", "override_generation_config"):
        load_models(EngineArgs(tmp_path))
    pair = load_models(EngineArgs(tmp_path, override_generation_config={key: None}))
    assert pair.default_params == SamplingParams(top_k=5)


def test_the_flag_overrides_suppression_and_greedy_decoding(tmp_path):
    with_keys(tmp_path, suppress_tokens=[3], do_sample=False)
    text = '{"suppress_tokens": null, "temperature": 0.5}'
    pair, _ = ModelFlags(str(tmp_path), override_generation_config=text).load()
    assert (pair.target.config.suppressed_ids, pair.default_params.temperature) == ((), 0.5)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ([("top_k", 1)], "must be a dict"),
        ({"num_beams": 2}, "as overridden: 'num_beams'"),
        ({"suppress_tokens": ["<image>"]}, "token ids"),
        ({"bad_words_ids": "darn"}, "lists of token ids"),
        ({"suppress_tokens": list(range(VOCAB))}, "every token"),
    ],
)
def test_bad_values_are_named(tmp_path, overrides, cause):
    with refused(cause):
        load_models(EngineArgs(with_keys(tmp_path), override_generation_config=overrides))


@pytest.mark.parametrize("text", ["", " \n"])
def test_an_empty_file_counts_as_absent_and_a_damaged_one_does_not(tmp_path, text):
    config, tensors = llama()
    write_folder(tmp_path, config | {"eos_token_id": 7}, tensors)
    (tmp_path / "generation_config.json").write_text(text)
    pair = load_models(EngineArgs(tmp_path))
    assert (pair.target.config.eos_token_ids, pair.sampling_defaults) == ((7,), {})
    (tmp_path / "generation_config.json").write_text(text + '{"top_k": ')
    with refused("generation_config.json is not valid JSON"):
        load_models(EngineArgs(tmp_path))
