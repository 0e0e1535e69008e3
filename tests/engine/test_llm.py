"""`LLM` as a user meets it."""

import gc
import json
import logging
from dataclasses import replace
from functools import partial
from types import MappingProxyType, SimpleNamespace

import jax
import numpy as np
import pytest
import transformers

import eaglejax
from eaglejax import LLM, EaglejaxError, SamplingParams
from eaglejax.cli.flags import ModelFlags
from eaglejax.compile.cache import CompileCache
from eaglejax.config import PLAIN
from eaglejax.decode.setup import ACCELERATOR, device_defaults
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import LoadedModels, load_models
from eaglejax.engine.memory import Hardware, fit_capacity
from eaglejax.engine.prompts import read_chat
from eaglejax.engine.steps import VERIFY
from tests import oracle
from tests.engine.engines import GREEDY, OPTIONS
from tests.goldens import GOLDEN, golden, ids_of, text_of, write_chat_model
from tests.tiny import tiny_head, tiny_target

SIZES = "max_model_len", "max_num_seqs", "block_size", "num_blocks"
SMALL = {name: getattr(OPTIONS, name) for name in SIZES}
SMALL |= {"max_num_batched_tokens": 6, "dtype": "float32"}
HEAD = str(GOLDEN / "eagle3-original/head")
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "model"
    return write_chat_model(path, temperature=0, max_new_tokens=9, eos_token_id=[95])


@pytest.fixture(scope="module")
def llm(folder):
    """No shape is stated, so the engine chooses, and lookup joins the head."""
    return LLM(folder, {"model": HEAD}, **SMALL)


def plain(text, params=GREEDY):
    return oracle.decode(golden().target, ids_of(text), replace(params, stop_token_ids=[95]), 64)


def test_text_ids_and_chats_give_plain_decodings_text(llm):
    prompt = "u:Hi\na:"
    results = [
        *llm.generate([prompt, {"prompt_token_ids": ids_of(prompt)}], GREEDY),
        *llm.generate(prompt, [GREEDY]),
        *llm.chat(HI, GREEDY),
        *llm.chat([HI, HI], GREEDY),
    ]
    assert len(results) == 6
    for result in results:
        assert result.prompt_token_ids == ids_of(prompt)
        assert result.outputs[0].token_ids == plain(prompt)
        assert result.outputs[0].text == text_of(t for t in plain(prompt) if t != 95)
    assert llm.chat(HI, GREEDY, {"mark": "!"})[0].prompt == "u:Hi\na!"
    assert llm.generate([]) == []


def test_a_stream_adds_up_to_the_answer_and_a_character_is_never_split(llm):
    first, second = ids_of("é")
    params = replace(GREEDY, logit_bias={first: 100, second: 100}, frequency_penalty=2)
    for own in (GREEDY, params):
        deltas, (whole,) = list(llm.stream(HI, own)), llm.chat(HI, own)[0].outputs
        assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
        assert "".join(delta.text for delta in deltas) == whole.text
        assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [
            whole.finish_reason
        ]
    assert "é" in whole.text


def test_leaving_a_stream_cancels_it(llm):
    for _ in llm.stream("Hi", SamplingParams(ignore_eos=True)):
        break
    llm._engine.step()
    assert not llm._engine.busy


def test_generation_config_gives_sampling_settings_only_without_params_and_eos_always(llm):
    assert llm.generate("Hi")[0].outputs[0].token_ids == plain("Hi", replace(GREEDY, max_tokens=9))
    hot = SamplingParams(seed=2)
    assert llm.generate("Hi", hot)[0].outputs[0].token_ids == plain("Hi", hot)
    (out,) = llm.generate("Hi", replace(GREEDY, logit_bias={95: 100}, min_tokens=3))[0].outputs
    assert (len(out.token_ids), out.token_ids[-1], out.finish_reason) == (4, 95, "stop")


def test_with_no_shape_stated_the_engine_tries_trees_and_none(llm, monkeypatch):
    seen, schedule = set(), llm._engine.scheduler.schedule
    monkeypatch.setattr(llm._engine, "policy", type(llm._engine.policy)(llm._engine.loaded.trees))
    monkeypatch.setattr(llm._engine.scheduler, "schedule", lambda t: (seen.add(t), schedule(t))[1])
    params = SamplingParams(temperature=0.5, seed=1)
    assert llm.generate("Hi", params)[0].outputs[0].token_ids == plain("Hi", params)
    assert seen >= {PLAIN, device_defaults().trees[-1]}


def test_an_llms_seed_repeats_its_unseeded_requests(folder):
    def samples(seed):
        with LLM(folder, {"model": HEAD}, **SMALL | {"seed": seed}, trust_remote_code=True) as llm:
            params = SamplingParams(temperature=2, max_tokens=8)
            results = [*llm.generate("Hi", sampling_params=params), *llm.chat([HI, HI], params)]
        return [tuple(result.outputs[0].token_ids) for result in results]

    first = samples(0)
    assert samples(0) == first
    assert len({*first, *samples(2**32)}) == 6


def test_a_prompts_dict_takes_a_salt_and_a_chat_takes_tools(llm):
    prompts = [{"prompt": "a long enough prompt", "cache_salt": salt} for salt in "aab"]
    results = llm.generate(prompts, replace(GREEDY, max_tokens=1))
    assert [result.num_cached_tokens for result in results] == [0, 19, 0]
    template, tools = {"chat_template": "{{ tools[0].name }}"}, [{"name": "add"}]
    (result,) = llm.chat(HI, GREEDY, template, tools=tools)
    assert result.prompt == "add"
    assert "".join(d.text for d in llm.stream(HI, GREEDY, template, tools=tools)) == (
        result.outputs[0].text
    )


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def test_closing_frees_every_array_and_says_so_to_later_calls(folder):
    target = golden().target
    gc.collect()
    before = live_bytes()
    with LLM(folder, {"model": HEAD}, **SMALL) as llm:
        llm.update_weights(target)
        begun, not_begun = llm.stream("Hi", GREEDY), llm.stream("Hi", GREEDY)
        next(begun)
        engine = llm._engine  # a notebook's traceback may hold any of these
        held = jax.tree.leaves((engine.runner.state, engine.runner.programs._weights[VERIFY]))
        assert live_bytes() > before + sum(weight.nbytes for weight in jax.tree.leaves(target))
    assert all(array.is_deleted() for array in held)
    assert live_bytes() <= before
    assert not any(weight.is_deleted() for weight in jax.tree.leaves(target))
    llm.close()
    calls = [llm.warm_up, llm.update_weights, begun.__next__, not_begun.__next__]
    for call in [*calls, partial(llm.generate, "Hi"), partial(llm.chat, HI), llm.__enter__]:
        with pytest.raises(EaglejaxError, match="is closed"):
            call()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"num_blocks": 10**9}, "do not fit"),
        ({"speculative_config": {"model": HEAD, "aux_layers": [1, 2]}}, "layers"),
    ],
)
def test_an_llm_that_fails_to_start_leaves_no_weights_behind(folder, arguments, cause):
    gc.collect()
    before = live_bytes()
    with pytest.raises(EaglejaxError, match=cause) as kept:
        LLM(folder, **arguments)
    assert kept.tb  # as a notebook keeps it
    assert live_bytes() <= before


def test_a_cold_start_is_reported(folder, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("EAGLEJAX_CACHE_DIR", str(tmp_path))
    with caplog.at_level(logging.INFO, "eaglejax"):
        load_models(EngineArgs(folder, None))
        program = jax.jit(lambda: 0).lower
        CompileCache(jax.devices()[0]).program("cold", {}, program)
    assert caplog.messages == [f"loading {folder}", "compiling cold"]


def test_update_weights_refuses_what_it_cannot_hold_and_changes_nothing(llm):
    with pytest.raises(EaglejaxError, match="outside jax"):
        jax.jit(llm.update_weights)(golden().target)
    donated = jax.tree.map(lambda weight: weight.copy(), golden().target)
    jax.tree.leaves(donated)[-1].delete()
    with pytest.raises(EaglejaxError, match="donated"):
        llm.update_weights(donated)
    with pytest.raises(EaglejaxError, match="config differs"):
        llm.update_weights(head=golden("eagle3-narrow").head)
    with pytest.raises(EaglejaxError, match="has shape"):
        llm.update_weights(head=jax.tree.map(lambda w: np.asarray(w)[1:], golden().head))
    assert llm.generate("Hi", GREEDY)[0].outputs[0].token_ids == plain("Hi")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(""), "the prompt is empty"),
        (lambda llm: llm.stream("x" * 64), "too long"),
        (lambda llm: llm.stream("x" * 2000), "far exceeds the context of 64"),
        (lambda llm: llm.generate("x" * 2000), "far exceeds the context of 64"),
        (lambda llm: llm.chat([{"role": "user", "content": "x" * 2000}]), "far exceeds"),
        (lambda llm: llm.generate([[1, 2]]), "a prompt is a string"),
        (lambda llm: llm.generate([{"role": "user", "content": "Hi"}]), "to `chat`"),
        (lambda llm: llm.generate("\ud800"), "not valid Unicode"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "2 prompts but 1"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "expected SamplingParams"),
        (lambda llm: llm.chat(HI, None, "x"), "must be a dict"),
        (lambda llm: llm.generate({"prompt": "a", "salt": "b"}), "did you mean 'cache_salt'"),
        (lambda llm: llm.generate({"prompt": "a", "cache_salt": ""}), "non-empty string"),
        (lambda llm: llm.chat(HI, tools={"name": "add"}), "tools must be a list"),
        (lambda llm: llm.stream("a", tools=[{}]), "tools needs a list of messages"),
        (lambda llm: llm.chat([]), "at least one message"),
        (lambda llm: llm.chat([{"role": "user"}]), "message 0"),
        (lambda llm: llm.stream("a", SamplingParams(prompt_logprobs=1)), "use generate"),
    ],
)
def test_a_bad_call_is_named(llm, call, message):
    with pytest.raises(EaglejaxError, match=message):
        call(llm)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
        ({"tensor_parallel_size": 64}, "exceeds the .* that JAX sees; sizes that work: 1"),
        ({"enforce_eager": "yes"}, "enforce_eager must be"),
        ({"trust_remote_code": "no"}, "trust_remote_code must be"),
        ({"logprobs_mode": "processed"}, "did you mean 'processed_logprobs'"),
        ({"weight_format": "12"}, "did you mean '12bit'"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "unknown kv_cache_dtype 'fp8_e5m2'"),
        ({"seed": 0.5}, "seed must be"),
        ({"max_model_len": 513}, "limit of 512"),
        ({"num_blocks": 10**9}, "do not fit"),
        ({"gpu_memory_utilization": 1.5}, "at most 1"),
        ({"speculative_config": "eagle"}, "'auto', None or a dict"),
        ({"speculative_config": {"model": HEAD, "method": "eagle"}}, "the head is 'eagle3'"),
        ({"speculative_config": {"method": "eagle3"}}, "no head is bundled"),
        ({"speculative_config": {"aux_layers": [1, 2, 3]}}, "needs a head"),
    ],
)
def test_a_bad_setting_is_named(folder, arguments, message):
    with pytest.raises(EaglejaxError, match=message):
        LLM(folder, **arguments)


def test_a_saved_model_with_no_head_or_tokenizer_drafts_by_lookup(tmp_path, caplog):
    target, prompt = tiny_target(vocab=8), [1, 2, 3]
    eaglejax.save(target, tmp_path / "saved")
    with caplog.at_level(logging.INFO, "eaglejax"):
        llm = LLM(tmp_path / "saved", {"num_speculative_tokens": 3}, **SMALL)
    assert "n-gram lookup" in caplog.text
    params = replace(GREEDY, max_tokens=50, logprobs=10, logit_bias=MappingProxyType({1: 0.5}))
    (out,) = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
    assert (out.token_ids, out.text) == (oracle.decode(target, prompt, params), "")
    assert sum(out.accepted) > 5
    assert sorted(entry.rank for entry in out.logprobs[0].values()) == list(range(1, 9))
    (request,) = llm._engine.rules.samples(prompt, params)
    llm._engine.submit([request])
    llm._engine.settle()
    assert request.drafted[0] == 0  # there was room for 3, but nothing had come twice yet
    assert max(request.drafted) == 3
    assert all(map(int.__le__, request.output.accepted, request.drafted))
    with pytest.raises(EaglejaxError, match="no tokenizer"):
        llm.generate("text")


def test_a_speculators_head_names_its_own_target():
    case = golden("eagle3-speculators")
    pair = load_models(EngineArgs(case.folder / "head", dtype="float32"))
    assert (pair.target.config, pair.head.config) == (case.target.config, case.head.config)


def test_the_pool_is_what_the_allowed_memory_leaves_after_both_models():
    hardware = Hardware(ACCELERATOR, [(40_000_000, 0)])
    target = tiny_target(max_positions=4096)
    drafted = LoadedModels(target, tiny_head(target), eaglejax.config.SpeculativeConfig())

    def pool_tokens(pair, share):
        options = EngineArgs(gpu_memory_utilization=share)
        return fit_capacity(options, pair.models, pair.trees, hardware=hardware).pool_tokens

    layer_bytes = 2 * 2 * 8 * 4  # keys and values, 2 heads of 8, float32
    for pair, layers in [(drafted.plain(), 2), (drafted, 3)]:
        extra = (pool_tokens(pair, 0.9) - pool_tokens(pair, 0.5)) * layers * layer_bytes
        assert extra == pytest.approx(0.4 * 40_000_000, rel=1e-3)
    head_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(drafted.head))
    given_up = (2 * pool_tokens(drafted.plain(), 0.9) - 3 * pool_tokens(drafted, 0.9)) * layer_bytes
    assert given_up == pytest.approx(head_bytes, abs=16 * 3 * layer_bytes)


def pool_bytes(report, **stated):
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: report)
    pair = LoadedModels(tiny_target(max_positions=4096))
    hardware = replace(Hardware.of([device]), defaults=ACCELERATOR)
    capacity = fit_capacity(EngineArgs(**stated), pair.models, pair.trees, hardware=hardware)
    return capacity.pool_tokens * 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, size, float32


def test_the_allowed_memory_is_this_engines_share_of_what_jax_has():
    def pool(limit, in_use, share):
        report = {"bytes_limit": limit * 10**6, "bytes_in_use": in_use * 10**6}
        return pool_bytes(report, gpu_memory_utilization=share) / 10**6

    assert pool(80, 0, 0.9) - pool(60, 0, 0.9) == pytest.approx(0.9 * 20, abs=0.01)
    assert pool(60, 30, 0.3) == pool(60, 0, 0.3)  # beside a trainer
    assert pool(60, 0, 0.9) - pool(60, 30, 0.9) == pytest.approx(30, abs=0.2)
    with pytest.raises(EaglejaxError, match=r"other arrays; close\(\) any earlier LLM"):
        pool(60, 54, 0.9)


def test_a_gpu_that_reports_no_limit_is_not_taken_to_have_the_hosts_memory():
    with pytest.raises(EaglejaxError, match="state num_blocks"):
        pool_bytes(None)
    assert pool_bytes(None, num_blocks=10) == 10 * 16 * 256


def test_a_cpu_has_only_its_containers_memory(tmp_path, monkeypatch):
    limits = {tmp_path / "unlimited": "max\n", tmp_path / "limited": "1000000\n"}
    for path, text in limits.items():
        path.write_text(text)
    monkeypatch.setattr("eaglejax.engine.memory.CONTAINER_LIMITS", [*limits, tmp_path / "none"])
    assert Hardware.of(jax.devices("cpu")[:1]).memories == [(1_000_000, 0)]


@pytest.mark.parametrize("trusted", [False, True])
def test_a_special_token_in_a_message_is_text_unless_trusted(tmp_path, trusted):
    folder = write_chat_model(tmp_path / "model")
    pipeline = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = pipeline["model"]["vocab"]
    vocabulary["<end>"] = vocabulary.pop("x")
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    messages = [{"role": "user", "content": "<end>"}]
    expected = transformers.AutoTokenizer.from_pretrained(folder)(
        "u:<end>\na:", split_special_tokens=not trusted
    )["input_ids"]
    assert (vocabulary["<end>"] in expected) == trusted

    stated = {"trust_special_tokens": True} if trusted else {}
    with LLM(folder, None, **SMALL, **stated) as llm:
        assert llm.chat(messages, SamplingParams(max_tokens=1))[0].prompt_token_ids == expected
    pair, _ = ModelFlags(model=str(folder), **stated).load()
    assert read_chat(pair, messages).token_ids == expected
