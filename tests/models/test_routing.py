"""Routing and grouping by expert in XLA, as a CPU does them and as an accelerator does."""

from functools import partial

import jax
import numpy as np
import pytest

from eaglejax.ops.moe import routing, run_experts
from eaglejax.ops.moe.rows import Blocks
from tests.pallas.expert_cases import RULES, routed, routing_inputs


@pytest.fixture(params=["cpu", "default"])
def branch(request, monkeypatch):
    """Takes one platform's branch wherever there is a choice."""

    def take(*arguments, **branches):
        return branches[request.param](*arguments)

    monkeypatch.setattr(jax.lax, "platform_dependent", take)


@pytest.mark.parametrize("name", RULES)
def test_routes_are_those_of_stable_sorts(name, branch):
    found = jax.jit(partial(routing._reference, rule=RULES[name].rule))(*routing_inputs(name))
    experts, weights = routed(name)
    np.testing.assert_array_equal(found.experts, experts)
    np.testing.assert_allclose(found.weights, weights, rtol=1e-5)


def test_rows_are_grouped_by_expert_in_the_tokens_order(branch):
    x, choices = (
        np.float32(np.arange(5)[:, None]),
        np.int32([[7, 2], [2, 8], [8, 8], [2, 0], [0, 7]]),
    )
    rows, plan, places = jax.jit(partial(Blocks.of, experts=8, size=2))(x, choices)
    assert plan[:5].tolist() == [4, 0, 2, 2, 7]
    assert places.tolist() == [[6, 2], [3, 0], [0, 0], [4, 0], [1, 7]]
    assert np.asarray(rows)[[0, 1, 2, 3, 4, 6, 7], 0].tolist() == [3, 4, 0, 1, 3, 0, 4]


def test_routing_works_under_vmap():
    x, logits, bias = routing_inputs("groups")
    each = jax.vmap(lambda *own: routing.route(RULES["groups"].rule, *own, bias))
    np.testing.assert_array_equal(jax.jit(each)(x, logits).experts, routed("groups")[0])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(("tokens", "sorts"), [(64, False), (16_384, True)])
def test_an_accelerator_sorts_only_large_batches(platform, tokens, sorts):
    def layer(x, logits, bias, *stacks):
        routes = routing.route(RULES["groups"].rule, x, logits, bias)
        return run_experts(x, routes.experts, stacks, "silu", 64)

    shapes = (tokens, 8), (tokens, 64), (64,), (64, 16, 8), (64, 8, 8)
    traced = jax.jit(layer).trace(*(jax.ShapeDtypeStruct(each, "float32") for each in shapes))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.sort" in text, "top_k" in text) == (sorts, sorts)
