"""On a CPU, an engine holds its bfloat16 and packed matrices as panels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.cpu import native
from eaglejax.cpu.prepack import distinct_arrays, is_prepacked
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from eaglejax.engine.weights import restored
from eaglejax.models.sharding import bytes_on_each_device
from tests import oracle
from tests.goldens import golden
from tests.models.folders import llama, write_folder

pytestmark = pytest.mark.skipif(not native.is_active(), reason="the native kernels do not run here")

GREEDY = eaglejax.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PROMPT = [5, 17]


def has_prepacked_weights(model):
    return any(map(is_prepacked, jax.tree.leaves(model, is_prepacked)))


@pytest.fixture
def folder(tmp_path):
    config, tensors = llama(2)
    return write_folder(tmp_path, config, {k: v.astype(jnp.bfloat16) for k, v in tensors.items()})


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_they_hold_the_loaded_weights_in_one_array(folder, quantization):
    held = load_models(EngineArgs(folder, None, quantization=quantization)).target
    loaded = eaglejax.load_target(folder, quantization=quantization)
    assert sum(array.ndim == 2 for array in distinct_arrays(held)[0]) == 1
    assert 1 <= bytes_on_each_device(held) / bytes_on_each_device(loaded) < 2  # with padding
    jax.tree.map(np.testing.assert_array_equal, jax.jit(restored)(held), loaded)


def test_new_weights_take_their_place_with_no_compile(folder, compilations):
    llm = eaglejax.LLM(folder, None, max_model_len=16, max_num_seqs=1, max_num_batched_tokens=1)
    old = eaglejax.load_target(folder)
    new = jax.tree.map(lambda weight: jnp.asarray(np.roll(weight, 1, 0)), old)
    answers = [llm.generate({"prompt_token_ids": PROMPT}, GREEDY)[0].outputs[0].token_ids]
    programs = len(llm._engine.runner.programs)
    llm.update_weights(target=new)
    assert has_prepacked_weights(llm._engine.loaded.target)
    assert len(llm._engine.runner.programs) == programs
    compilations.clear()
    answers.append(llm.generate({"prompt_token_ids": PROMPT}, GREEDY)[0].outputs[0].token_ids)
    assert not compilations
    assert answers[0] != answers[1]
    for target, answer in zip((old, new), answers, strict=True):
        assert answer == oracle.decode(target, PROMPT, GREEDY, likely=answer)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [({}, "auto", "int8"), ({}, "float32", None), ({"num_speculative_tokens": 2}, "auto", None)],
)
def test_a_head_is_rounded_only_where_everything_is_left_to_the_engine(shape, dtype, expected):
    case = golden()
    pair = load_models(
        EngineArgs(case.target_folder, {"model": case.folder / "head", **shape}, dtype)
    )
    assert pair.reading.quantization == expected
    assert has_prepacked_weights(pair.head) == bool(expected)
    assert not has_prepacked_weights(pair.target)  # it is stored in float32
