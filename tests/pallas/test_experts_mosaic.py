"""Hopper's kernels for experts against NumPy: on such a GPU, or interpreted."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.ops import dispatch, selftest
from eaglejax.ops.matmul import streaming_tiling
from eaglejax.ops.matmul.streaming_tiling import GroupedTiling
from eaglejax.ops.matmul.streaming_weight import Format
from eaglejax.ops.moe import hopper, routing
from tests.pallas.cases import MOSAIC_RUNS, ON_GPU
from tests.pallas.expert_cases import RULES, mlps, random_stack, routed, routing_inputs
from tests.pallas.packed_cases import inputs
from tests.pallas.test_streaming import interpret  # noqa: F401

pytestmark = pytest.mark.skipif(
    not MOSAIC_RUNS or jax.__version_info__ < dispatch.HOPPER_JAX,
    reason="it needs a Hopper GPU, or the newest JAX's interpreter",
)
slow = partial(pytest.param, marks=() if ON_GPU else pytest.mark.exhaustive)


@pytest.fixture
def mixture(interpret, monkeypatch):  # noqa: F811
    """Checks all three kernels together, on few enough programs that each takes several jobs."""
    monkeypatch.setattr(streaming_tiling, "MULTIPROCESSORS", 1)

    def check(names, choices, hidden, inner, experts=3, activation="silu", **changes):
        shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        stacks, matrices = zip(
            random_stack(names[0], *shapes[0], is_gated=True, **changes),
            random_stack(names[1], *shapes[1], is_gated=False, **changes),
            strict=True,
        )
        x, choices = inputs(len(choices), hidden, dtype=jnp.bfloat16), np.int32(choices)
        run = partial(hopper.run, activation, experts, interpret=interpret)
        found, expected = jax.jit(run)(x, choices, stacks), mlps(x, choices, matrices, activation)
        np.testing.assert_allclose(
            np.float64(found), expected, atol=0.04 * expected.std(), rtol=0.01
        )

    return check


@pytest.mark.parametrize(
    "names",
    [
        ("fp8 g128", "12bit"),
        slow(("12bit", "fp8 row")),
        slow(("int4 g128 zeros", "int8 row")),
        slow(("int8 g32", "int4 g32")),
    ],
    ids=str,
)
def test_a_decoding_step_in_each_format(mixture, names):
    """Nobody chooses expert 1, and 3 means none."""
    mixture(names, [[2, 0], [3, 3], [3, 2]], hidden=128, inner=128)


def test_stored_stacks_whose_last_step_is_short(mixture):
    mixture(("bfloat16", "bfloat16"), [[1], [1]], hidden=384, inner=320, activation="gelu_tanh")


@pytest.mark.parametrize("names", [("12bit", "int4 g32"), slow(("bfloat16", "fp8 row"))], ids=str)
def test_a_prompt_in_the_wide_kernel(mixture, names):
    """Expert 0 has two blocks of 64 rows. XLA groups them, since the width suits no kernel."""
    choices = [[0]] * 66 + [[2]] * 4 + [[3]] * 10
    mixture(names, choices, hidden=320, inner=32 if names[0] == "12bit" else 64)


@pytest.mark.exhaustive
def test_each_expert_has_its_own_order_of_columns(mixture):
    mixture(("int4 g32", "int4 g32"), [[2, 0], [0, 1]], hidden=128, inner=64, order=True)


def test_rows_are_grouped_by_expert_in_the_tokens_order(interpret):  # noqa: F811
    from eaglejax.pallas.moe_mosaic import group_rows

    choices = np.int32([[39, 2], [2, 40], [40, 40], [2, 0], [0, 39]])
    x = inputs(5, 128, dtype=jnp.bfloat16)
    run = partial(group_rows, experts=40, size=2, interpret=interpret)
    rows, plan, places = map(np.asarray, jax.jit(run)(x, choices))
    assert plan[:5].tolist() == [4, 0, 2, 2, 39]
    assert places.tolist() == [[6, 2], [3, 0], [0, 0], [4, 0], [1, 7]]
    np.testing.assert_array_equal(rows[[0, 1, 2, 3, 4, 6, 7]], x[[3, 4, 0, 1, 3, 0, 4]])


@pytest.mark.parametrize("name", RULES)
def test_routing_with_ties_and_padding(name, interpret):  # noqa: F811
    x, logits, bias = routing_inputs(name)
    run = partial(routing._kernel, rule=RULES[name].rule, interpret=interpret)
    found, (experts, weights) = jax.jit(run)(x, logits, bias), routed(name)
    np.testing.assert_array_equal(found.experts, experts)
    np.testing.assert_allclose(found.weights, weights, rtol=1e-5)


@pytest.mark.parametrize("name", ["softmax", slow("groups")])
def test_a_token_that_overflowed_gets_distinct_real_experts(name, interpret):  # noqa: F811
    x, logits, bias = routing_inputs(name)
    nan = np.full((1, logits.shape[1]), -1, np.int32).view(np.float32)
    run = partial(routing._kernel, rule=RULES[name].rule, interpret=interpret)
    experts, weights = jax.jit(run)(x[:1], nan, bias)
    assert len(set(experts[0].tolist()) & set(range(logits.shape[1]))) == experts.size
    assert np.isnan(weights).all()


def matmul_case(format, activation, rows, splits=1):
    return hopper.MatmulCase.of(format, activation, GroupedTiling(4, rows, 2, 3, splits))


@pytest.mark.parametrize(
    "case",
    [
        slow(matmul_case(Format("int4", 704, 64, has_zeros=True), None, 8, splits=2)),
        slow(matmul_case(Format("fp8", 2048), "silu", 16)),
        slow(matmul_case(Format("bfloat16", 2048), "gelu_tanh", 64)),
        slow(hopper.BlocksCase(128, 2, 40, 8)),
        slow(routing.Case(RULES["groups"].rule, 128, 64, True, "bfloat16")),
    ],
    ids=lambda case: type(case).__name__,
)
def test_a_self_test_passes_its_kernel_and_fails_a_wrong_one(case, interpret):  # noqa: F811
    arguments, device = case.arguments(), jax.devices()[0]
    found = jax.jit(partial(case.kernel, interpret=interpret))(*arguments)
    assert selftest.compare(lambda *_: found, case.reference, arguments, device) is None
    assert selftest.compare(lambda *_: found[::-1], case.reference, arguments, device)
    assert selftest.compare(lambda *_: 1.2 * found, case.reference, arguments, device)
