"""The calls that a vLLM script makes, besides `generate` itself."""

import asyncio
import inspect
import subprocess
import sys
import tomllib
from dataclasses import fields, replace

import numpy as np
import pytest
from transformers import AutoTokenizer

import eaglejax
from eaglejax import LLM, AsyncLLM, EaglejaxError, SamplingParams
from eaglejax.cli.prompt_files import read_records
from eaglejax.engine.batch import Batch
from eaglejax.metrics import Counter, Gauge, Histogram, Vector
from eaglejax.tokenizer.files import read_template
from tests import oracle
from tests.engine.engines import GREEDY, LIMIT, random_prompt
from tests.goldens import golden, ids_of, text_of, write_chat_model
from tests.grammar.conftest import SIZES
from tests.manual import ROOT

DRAFTS = 7
HI = [{"role": "user", "content": "Hi"}]
REPEATING = replace(GREEDY, allowed_token_ids=ids_of("abc"), max_tokens=40)


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """The shapes are those of tests/grammar/test_bans.py, so nothing more compiles."""
    folder = write_chat_model(tmp_path_factory.mktemp("calls") / "model", eos_token_id=95)
    lookup = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1}
    models = {"model": folder, "speculative_config": lookup, "dtype": "float32"}
    return models | SIZES | {"num_blocks": 20}


@pytest.fixture(scope="module")
def llm(arguments):
    with LLM(**arguments) as llm:
        yield llm


def ids(prompt):
    return {"prompt_token_ids": prompt}


def test_metrics_add_up_to_the_answers_and_results_are_numbered(arguments):
    with LLM(**arguments) as llm:
        results = [*llm.generate(["abcabc", "ab"], REPEATING), *llm.chat(HI, REPEATING)]
        metrics = {metric.name.removeprefix("vllm:"): metric for metric in llm.get_metrics()}
    assert [result.request_id for result in results] == ["0", "1", "2"]
    accepted = np.concatenate([result.outputs[0].accepted for result in results])
    labels = {"model_name": str(arguments["model"])}

    def counted(name):
        assert (type(metrics[name]), metrics[name].labels) == (Counter, labels)
        return metrics[name].value

    assert counted("generation_tokens") == 120
    assert counted("prompt_tokens") == sum(len(result.prompt_token_ids) for result in results)
    assert counted("spec_decode_num_accepted_tokens") == accepted.sum() > 0
    assert (accepted > 0).sum() <= counted("spec_decode_num_drafts") <= len(accepted)
    assert accepted.sum() <= counted("spec_decode_num_draft_tokens") <= DRAFTS * len(accepted)
    name = "spec_decode_num_accepted_tokens_per_pos"
    by_position = [(accepted > position).sum() for position in range(DRAFTS)]
    assert metrics[name] == Vector(f"vllm:{name}", labels, by_position)
    assert metrics["num_requests_running"] == Gauge("vllm:num_requests_running", labels, 0)
    ended, latency = metrics["request_success"], metrics["e2e_request_latency_seconds"]
    assert (ended.labels["finished_reason"], ended.value) == ("length", 3)
    assert (type(latency), latency.count, latency.buckets["+Inf"]) == (Histogram, 3, 3)
    assert metrics["inter_token_latency_seconds"].count == len(accepted)


def test_the_prefix_cache_is_reset_only_when_idle_unless_requests_may_be_preempted(llm):
    def cached():
        return llm.generate(ids(random_prompt(17)), GREEDY)[0].num_cached_tokens

    assert (cached(), cached(), llm.reset_prefix_cache(), cached()) == (0, 15, True, 0)
    stream = llm.stream("ab", REPEATING)
    tokens = next(stream).token_ids + next(stream).token_ids
    assert not llm.reset_prefix_cache()
    assert llm.reset_prefix_cache(reset_running_requests=True)
    tokens += [token for delta in stream for token in delta.token_ids]
    assert cached() == 0
    assert tokens == llm.generate("ab", REPEATING)[0].outputs[0].token_ids
    next(llm.stream("ab", REPEATING))  # which is then dropped, and so cancelled
    assert llm.reset_prefix_cache()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bad_word_stays_banned_across_preemptions_and_the_prompt_is_counted_once(
    llm, temperature
):
    a, b = ids_of("ab")
    params = replace(GREEDY, temperature=temperature, seed=2, max_tokens=16, logit_bias={a: 9})

    def allowed(output):
        return [b] if output[-3:] == [a, a, a] else [a, b]

    def prompt_tokens():
        return next(each.value for each in llm.get_metrics() if each.name == "vllm:prompt_tokens")

    expected = oracle.decode(golden().target, [a] * 6, params, allowed=allowed)
    tokens, before = [], prompt_tokens()
    for delta in llm.stream("a" * 6, replace(params, allowed_token_ids=[a, b], bad_words=["aaaa"])):
        tokens += delta.token_ids
        llm.reset_prefix_cache(reset_running_requests=True)
    assert (tokens, prompt_tokens() - before) == (expected, 6)
    assert "aaab" in text_of(tokens)


def test_a_record_in_a_file_of_prompts_may_ban_and_truncate(llm, tmp_path):
    (path := tmp_path / "prompts.csv").write_text(
        "prompt,bad_words,allowed_token_ids,truncate_prompt_tokens\n"
        f'{"x" * 9999}Hello,["b"],"{ids_of("abc")}",5\n'
    )
    (record,) = read_records(path)
    batch = Batch(llm._engine, [record.prompt(llm._loaded, raw=True)], record.params(GREEDY))
    (result,) = batch.results(show_progress=False)
    assert result.outputs[0].token_ids == oracle.decode(
        golden().target, ids_of("Hello"), GREEDY, allowed=lambda _: ids_of("ac")
    )


def test_using_the_tokenizer_leaves_later_prompts_whole(llm):
    assert llm.get_tokenizer()("Hello", truncation=True, max_length=2).input_ids == ids_of("He")
    assert llm.generate("Hello", GREEDY)[0].prompt_token_ids == ids_of("Hello")


def test_async_llm_has_the_same_calls(arguments):
    async def run():
        async with AsyncLLM(**arguments) as llm:
            assert llm.get_tokenizer().encode("Hi") == ids_of("Hi")
            short = replace(GREEDY, max_tokens=2, truncate_prompt_tokens=3)
            named = [each async for each in llm.generate("a" * 9999, short, "mine")]
            unnamed = [each async for each in llm.generate("Hi", short)]
            assert {each.request_id for each in named} == {"mine"}
            assert len({"", "mine", *(each.request_id for each in unnamed)}) == 3
            counts = {m.name: m.value for m in llm.get_metrics() if isinstance(m, Counter)}
            assert (counts["vllm:prompt_tokens"], counts["vllm:generation_tokens"]) == (5, 4)
            with pytest.raises(EaglejaxError, match="'priority' is not supported by AsyncLLM"):
                llm.generate("Hi", short, priority=1)

    asyncio.run(run())


def test_chat_takes_a_template_and_its_two_switches(llm, arguments):
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    template += "{% if add_generation_prompt %}<{% endif %}"
    turns = [*HI, {"role": "assistant", "content": "So"}]

    def prompt(**options):
        return llm.chat(turns, replace(GREEDY, max_tokens=1), chat_template=template, **options)[0]

    assert prompt().prompt_token_ids == ids_of("<Hi><So><")
    assert prompt(add_generation_prompt=False).prompt == "<Hi><So>"
    assert prompt(continue_final_message=True).prompt == "<Hi><So"
    assert prompt(continue_final_message=True, add_generation_prompt=False).prompt == "<Hi><So"
    theirs = AutoTokenizer.from_pretrained(arguments["model"])
    (result,) = llm.chat(turns, replace(GREEDY, max_tokens=1), continue_final_message=True)
    expected = theirs.apply_chat_template(turns, continue_final_message=True)["input_ids"]
    assert result.prompt_token_ids == expected
    assert type(llm.get_tokenizer()) is type(theirs)
    for options, cause in [
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        ({"chat_template_kwargs": {"chat_template": "other"}}, "given twice"),
        ({"add_generation_prompt": "no"}, "true or false"),
    ]:
        with pytest.raises(EaglejaxError, match=cause):
            prompt(**options)


def test_the_engine_takes_a_template_from_a_file_or_as_text(arguments, tmp_path):
    template = "{% for m in messages %}\n<{{ m.content }}>\n{% endfor %}\n"
    (saved := tmp_path / "notepad.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    assert read_template(template) == read_template(str(saved)) == template
    with LLM(**arguments, chat_template=saved) as llm:
        assert llm.chat(HI, replace(GREEDY, max_tokens=1))[0].prompt == "<Hi>\n"
        saved.write_text("[{{ messages[0].content }}]")
        assert llm.chat(HI, GREEDY, chat_template=str(saved))[0].prompt == "[Hi]"
    saved.write_text("chatml")
    for given, cause in [("chatml", "cannot read"), (saved, "no Jinja"), ("\n{% if %}", "line 2")]:
        with pytest.raises(EaglejaxError, match=f"chat_template: .*{cause}"):
            LLM(**arguments, chat_template=given)


def test_truncation_keeps_the_end_of_a_prompt_of_any_length(llm):
    text, five = "x" * 5000 + "Hello", replace(GREEDY, truncate_prompt_tokens=5)
    fitted = replace(GREEDY, truncate_prompt_tokens=-1)
    cut, most, short = llm.generate([text, text, "Hi"], [five, fitted, five])
    assert cut.outputs[0].token_ids == oracle.decode(llm._loaded.target, ids_of("Hello"), GREEDY)
    assert most.prompt_token_ids == ids_of(text)[GREEDY.max_tokens - LIMIT :]
    assert short.prompt_token_ids == ids_of("Hi")
    assert llm.chat([HI[0] | {"content": text}], five)[0].prompt_token_ids == ids_of("lo\na:")
    with pytest.raises(EaglejaxError, match="prompt 1: the prompt is too long"):
        llm.generate([text, text], [five, GREEDY])
    for count in (0, -2, 1.5):
        with pytest.raises(EaglejaxError, match="truncate_prompt_tokens"):
            SamplingParams(truncate_prompt_tokens=count)


@pytest.mark.parametrize("length", [1, 17, LIMIT - 1])
def test_a_cached_prompt_is_scored_as_an_evaluation_harness_needs(llm, length):
    """It calls a token greedy if its logprob equals the best alternative's."""
    prompt = random_prompt(1)
    prompt += oracle.decode(golden().target, prompt, replace(GREEDY, max_tokens=8))
    prompt = (prompt + random_prompt(LIMIT))[:length]
    scored = replace(GREEDY, max_tokens=1, logprobs=1, prompt_logprobs=1)
    llm.generate(ids(prompt), GREEDY)
    (result,) = llm.generate(ids(prompt), scored)
    first, *entries = result.prompt_logprobs + result.outputs[0].logprobs
    expected = oracle.log_softmax(oracle.all_logits(golden().target, prompt))
    assert first is None
    tokens = prompt[1:] + result.outputs[0].token_ids
    for token, entry, row in zip(tokens, entries, expected, strict=True):
        assert entry[token].logprob == pytest.approx(row[token], abs=1e-4)
        is_greedy = entry[token].logprob == max(each.logprob for each in entry.values())
        assert is_greedy == (token == row.argmax())


@pytest.mark.parametrize(
    ("call", "name", "advice"),
    [
        ("LLM", "num_gpu_blocks_override", "use num_blocks"),
        ("LLM", "max_model_length", "did you mean 'max_model_len'"),
        ("LLM", "kv_transfer_config", "it takes attention_backend, block_size"),
        ("AsyncLLM", "enable_lora", "give it as the model"),
        ("SamplingParams", "guided_decoding", "structured_outputs"),
        ("SamplingParams", "temprature", "did you mean 'temperature'"),
        ("StructuredOutputsParams", "structural_tag", "use grammar"),
        ("LLM.generate", "lora_request", "give it as the model"),
        ("LLM.chat", "mm_processor_kwargs", "text or token ids"),
        ("LLM.stream", "chat_template", "chat_template_kwargs"),
    ],
)
def test_any_other_argument_is_refused_by_name(llm, call, name, advice):
    function = getattr(llm if "." in call else eaglejax, call.removeprefix("LLM."))
    with pytest.raises(EaglejaxError, match=f"'{name}' is not supported by {call}: .*{advice}"):
        function(**{name: 1})


def test_signatures_name_every_argument_and_no_other():
    assert [*inspect.signature(SamplingParams).parameters] == [
        field.name for field in fields(SamplingParams)
    ]
    assert [*inspect.signature(LLM.generate).parameters][1:] == [
        *("prompts", "sampling_params", "use_tqdm")
    ]


def test_the_version_and_the_metrics_classes_need_no_jax():
    code = "import sys, eaglejax.metrics; print(eaglejax.__version__, 'jax' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert printed.split() == [project["version"], "False"]
