"""`quantization="fp8"` rounds weights, and "w8a8_fp8" the activations of large steps too."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import eaglejax
from eaglejax.checkpoint.quantised import rounding
from eaglejax.checkpoint.weights import named_variables
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.weights import check_replaces, copied_like
from eaglejax.ops.matmul import project
from eaglejax.quantised import QuantisedWeight, quantise_to_fp8
from tests.engine.engines import GREEDY, OPTIONS, TREE, make_engine, outputs
from tests.goldens import GOLDEN, golden
from tests.models.folders import refused
from tests.oracle import decode
from tests.quantised.int8 import assert_same_weights, packed_of

W8A8 = "w8a8_fp8"


def rounded(rows):
    """Each row's largest value becomes 448, and the others the nearest FP8 numbers."""
    rows = np.asarray(rows, np.float32)
    scales = np.abs(rows).max(-1, keepdims=True) / np.float32(448)
    codes = (rows / np.where(scales > 0, scales, 1)).astype(ml_dtypes.float8_e4m3fn)
    return codes.astype(np.float32) * scales


@pytest.fixture(scope="module")
def fp8():
    return eaglejax.load_target(golden().target_folder, "float32", quantization="fp8")


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(rounding, "_has_fp8_matmul", lambda: True)


def test_each_weight_is_within_half_a_step_and_an_overflow_is_not_hidden():
    rng = np.random.default_rng(0)
    weight = np.float32(rng.normal(size=(2, 50, 64)) * 10.0 ** rng.uniform(-6, 6, (2, 50, 1)))
    weight[0, 3], weight[1, 4, 5] = 0, np.inf
    found = np.asarray(quantise_to_fp8(weight).astype(np.float32))
    is_finite = np.isfinite(weight).all(-1)
    np.testing.assert_array_equal(np.isfinite(found).all(-1), is_finite)
    weight, found = weight[is_finite], found[is_finite]
    least = np.abs(weight).max(-1, keepdims=True) / 448 * 2**-10
    assert (np.abs(found - weight) <= np.maximum(np.abs(weight) / 16, least)).all()


def test_projections_are_rounded_and_token_tables_are_not(fp8):
    wide = named_variables(golden().target)
    for name, variable in named_variables(fp8).items():
        weight, given = variable.get_value(), wide[name].get_value()
        assert isinstance(weight, QuantisedWeight) == name.endswith("_proj.weight")
        wanted = rounded(given) if isinstance(weight, QuantisedWeight) else given
        np.testing.assert_array_equal(weight.astype(np.float32), wanted)
    assert not any(weight.fp8_inputs for weight in packed_of(fp8))


def test_speculation_gives_plain_decodings_tokens_on_the_rounded_weights(fp8):
    twin = jax.tree.map(
        lambda w: w.astype(np.float32), fp8, is_leaf=lambda w: isinstance(w, QuantisedWeight)
    )
    head = eaglejax.load_head(golden().folder / "head", fp8, quantization="fp8")
    assert packed_of(head)
    options = replace(OPTIONS, max_num_batched_tokens=8)
    prompt = golden().prompts[0]["prompt_token_ids"]
    (out,) = outputs(make_engine(LoadedModels(fp8, head, TREE), options=options), [prompt])
    assert out.token_ids == decode(twin, prompt, GREEDY, likely=out.token_ids)
    assert sum(out.accepted) >= 5


@pytest.mark.parametrize("quantization", ["fp8", W8A8])
def test_new_weights_are_rounded_as_loading_would(hopper, quantization):
    held = eaglejax.load_target(golden().target_folder, "bfloat16", quantization=quantization)
    blank = jax.tree.map(lambda weight: jax.device_put(np.zeros_like(weight)), held)
    check_replaces(blank, golden().target, "target")
    assert_same_weights(copied_like(blank, golden().target, "bfloat16"), held)


def test_on_an_fp8_checkpoint_fp8_still_changes_nothing():
    folder = GOLDEN / "quantised/fp8-block"
    named = eaglejax.load_target(folder, quantization="fp8")
    assert_same_weights(named, eaglejax.load_target(folder))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-8), ("float16", 1e-5)])
def test_only_a_large_step_rounds_its_activations_and_each_token_alone(dtype, tolerance):
    rng = np.random.default_rng(0)
    matrix = np.float32(rng.normal(size=(48, 64)))
    weight = replace(quantise_to_fp8(matrix), fp8_inputs=True, rounds_inputs=False)
    x = rng.normal(size=(129, 64))
    x[:, 0] = 251 / 32  # a prime as the largest, so that no value is scaled to a tie
    x = jnp.asarray(x * 2.0 ** rng.integers(-6, 7, (129, 1)), dtype)
    x = x.at[1].set(0).at[2, 7].set(jnp.inf)

    def assert_multiplies(x, weight, wanted):
        (found,) = map(np.asarray, project(x, weight, out_dtype=jnp.float32))
        assert not np.isfinite(found[2]).any()
        wanted, found = np.delete(wanted, 2, 0) @ rounded(matrix).T, np.delete(found, 2, 0)
        assert (abs(found - wanted) <= tolerance * abs(wanted).max(-1, keepdims=True)).all()

    wide = np.nan_to_num(np.float32(x))
    assert_multiplies(x, weight, rounded(wide))
    assert_multiplies(x[:128], weight, wide[:128])
    assert_multiplies(x, replace(weight, fp8_inputs=False), wide)


@pytest.mark.parametrize("name", ["targets/llama3", "quantised/fp8-tensor", "quantised/ct-fp8"])
def test_w8a8_marks_every_projection_that_has_one_scale_a_row(hopper, name):
    target = eaglejax.load_target(GOLDEN / name, "bfloat16", quantization=W8A8)
    marked = [weight for weight in packed_of(target) if weight.fp8_inputs]
    assert len(marked) == 7 * len(target.layers)


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("quantised/fp8-block", "bfloat16", "one scale for each row or tensor"),
        ("quantised/ct-int8", "bfloat16", "not to FP8"),
        ("targets/llama3", "float32", "needs 16-bit arithmetic"),
    ],
)
def test_w8a8_is_refused_for_a_model_that_it_does_not_suit(hopper, name, dtype, message):
    with refused(message):
        eaglejax.load_target(GOLDEN / name, dtype, quantization=W8A8)


@pytest.mark.cpu_only
def test_w8a8_is_refused_on_a_device_with_no_fp8_matmul():
    with refused("compute capability 8.9"):
        eaglejax.LLM(golden().target_folder, None, "bfloat16", quantization=W8A8)


def test_w8a8_is_refused_with_any_drafter(hopper):
    folder, message = golden().target_folder, "speculation would change the answers"
    with refused(message):
        eaglejax.LLM("no model is sought", quantization=W8A8)
    target = eaglejax.load_target(folder, "bfloat16", quantization=W8A8)
    with refused(message):
        eaglejax.load_head(golden().folder / "head", target, quantization=W8A8)
    head, prompt = eaglejax.load_head(golden().folder / "head", target), np.int32([[1, 2, 3]])
    with refused(message):
        eaglejax.generate(
            target, head, prompt, np.int32([3]), key=jax.random.key(0), max_new_tokens=4
        )
