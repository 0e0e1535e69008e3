"""`LLM` with `tensor_parallel_size` against one device."""

import shutil

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax import EaglejaxError, SamplingParams
from eaglejax.decode.setup import CPU
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from eaglejax.engine.memory import Hardware, fit_capacity
from eaglejax.engine.steps import ADD_REQUEST
from eaglejax.models.sharding import place
from tests.engine.engines import addresses
from tests.goldens import GOLDEN
from tests.sharding.meshes import LENGTHS, NEW, TREE, explicit_mesh, pair, prompts, shard_shape

TARGET = GOLDEN / "targets/llama3"
PROMPTS = [{"prompt_token_ids": prompts()[row, : LENGTHS[row]].tolist()} for row in range(2)]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=NEW, logprobs=2),
    SamplingParams(temperature=0.8, top_k=5, seed=1, max_tokens=NEW, logprobs=2),
]


@pytest.fixture(scope="module")
def make_llm(saved_pair):
    def make(size, kv_cache_dtype="auto", **speculation):
        return eaglejax.LLM(
            saved_pair / "target", TREE | {"model": saved_pair / "head"} | speculation,
            tensor_parallel_size=size, max_model_len=32, max_num_seqs=1, max_num_batched_tokens=6,
            block_size=4, num_blocks=16, kv_cache_dtype=kv_cache_dtype,
        )  # fmt: skip

    return make


@pytest.fixture(scope="module")
def expected(make_llm):
    outputs = answers(make_llm(1))
    assert sum(sum(out.accepted) for out in outputs) > 0
    return outputs


def answers(llm):
    return [result.outputs[0] for result in llm.generate(PROMPTS, PARAMS)]


def assert_answers(llm, expected):
    for out, wanted in zip(answers(llm), expected, strict=True):
        assert (out.token_ids, out.accepted) == (wanted.token_ids, wanted.accepted)
        for rated, as_wanted in zip(out.logprobs, wanted.logprobs, strict=True):
            assert rated.keys() == as_wanted.keys()
            for token, each in rated.items():
                assert each.logprob == pytest.approx(as_wanted[token].logprob, abs=1e-4)


def pool_shards(llm):
    return [shard_shape(group[0]) for group in llm._engine.runner.state.cache.groups]


def test_two_devices_agree_with_one_and_start_again_without_compiling(
    make_llm, expected, compilations
):
    llm = make_llm(2)
    before = addresses(llm._engine)
    assert_answers(llm, expected)
    assert addresses(llm._engine) == before
    assert pool_shards(llm) == [(16, 1, 4, 16), (16, 3, 4, 16)]
    assert [group[0].shape[1] for group in llm._engine.runner.state.cache.groups] == [2, 6]

    compilations.clear()
    assert_answers(make_llm(2), expected)
    assert [event for event in compilations if isinstance(event, dict)] == []


def test_two_devices_agree_with_one_on_an_fp8_cache(make_llm):
    llm = make_llm(2, "fp8")
    assert {pool.dtype.itemsize for pool in jax.tree.leaves(llm._engine.runner.state.cache)} == {1}
    assert_answers(llm, answers(make_llm(1, "fp8")))


def test_a_whole_head_and_new_weights_from_anywhere_while_the_caller_has_set_another_mesh(
    make_llm, expected
):
    with jax.set_mesh(mesh := explicit_mesh(data=4, model=2)):
        llm = make_llm(4, draft_tensor_parallel_size=1)
        assert pool_shards(llm) == [(16, 1, 4, 16), (16, 3, 4, 16)]
        assert all(w.is_fully_replicated for w in jax.tree.leaves(llm._engine.loaded.head))
        llm.update_weights(*jax.tree.map(np.zeros_like, pair()))
        assert answers(llm)[0].token_ids == [0] * NEW
        llm.update_weights(*place(pair(), mesh))
        assert_answers(llm, expected)


def test_an_engine_stays_on_the_device_that_it_was_loaded_onto(make_llm):
    with jax.default_device(chosen := jax.devices()[3]):
        runner = make_llm(1)._engine.runner
    runner.compile_jobs()[-1]()  # as `warm_up` does, on threads that see no default device
    (program,) = (
        each for (step, _), each in runner.programs._compiled.items() if step is ADD_REQUEST
    )
    assert program.runtime_executable().local_devices() == [chosen]


def test_pools_are_sized_by_the_bytes_on_each_device():
    hardware = Hardware(CPU, [(2**22, 0)])
    options = EngineArgs(max_num_batched_tokens=8, max_num_seqs=1024, block_size=4)
    pairs = [load_models(EngineArgs(TARGET, None, tensor_parallel_size=size)) for size in (1, 2, 4)]
    one, two, four = (
        fit_capacity(options, p.models, p.trees, hardware=hardware).pages for p in pairs
    )
    # Two KV heads halve once. From then on only the weights shrink.
    assert 2 * one < two < four < 3 * one


@pytest.mark.parametrize(
    ("size", "draft_size", "message"),
    [
        (3, None, "does not divide the target's 4 attention heads.*that work: 1, 2, 4$"),
        (16, None, "exceeds the 8 devices that JAX sees; sizes that work: 1, 2, 4$"),
        (4, 2, "draft_tensor_parallel_size must be 1 or 4, not 2"),
        (4, 4, "does not divide the head's 6 attention heads"),
    ],
)
def test_a_size_that_cannot_work_is_refused_from_the_configs_alone(
    tmp_path, size, draft_size, message
):
    for name, folder in {"target": TARGET, "head": GOLDEN / "eagle3-narrow/head"}.items():
        (tmp_path / name).mkdir()
        shutil.copy(folder / "config.json", tmp_path / name)
    config = {"model": tmp_path / "head", "draft_tensor_parallel_size": draft_size}
    with pytest.raises(EaglejaxError, match=message):
        eaglejax.LLM(tmp_path / "target", config, tensor_parallel_size=size)
