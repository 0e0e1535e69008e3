"""The policy against a simulated device, whose costs and acceptance the test knows."""

import random

import pytest

from eaglejax.config import PLAIN, TreeShape
from eaglejax.engine.policy import SpeculationPolicy

TREES = (PLAIN, TreeShape(1, 1, 2), TreeShape(3, 1, 4), TreeShape(7, 1, 8))


def step_seconds(tree, batch):
    """Bound by memory up to 6 tokens, and by arithmetic beyond."""
    return max(12, 2 * batch * tree.size) + tree.depth * (0.5 + 0.1 * batch)


def true_speed(tree, batch, accuracy):
    return batch * sum(accuracy**depth for depth in range(tree.size)) / step_seconds(tree, batch)


def simulate(policy, batch, accuracy, steps):
    rng, tokens, seconds = random.Random(0), 0, 0
    for _ in range(steps):
        tree, emitted = policy.choose(batch, measurable=True), batch
        for _ in range(batch):
            for _ in range(tree.depth):
                if rng.random() >= accuracy:
                    break
                emitted += 1
        stall = 20 if rng.random() < 0.01 else 1
        policy.observe(
            tree, batch, emitted, step_seconds(tree, batch) * rng.uniform(0.9, 1.1) * stall
        )
        tokens, seconds = tokens + emitted, seconds + step_seconds(tree, batch)
    return tokens / seconds


@pytest.mark.parametrize("batch", [1, 4, 16, 64])
@pytest.mark.parametrize("accuracy", [0, 0.4, 0.7, 0.95])
def test_it_nears_the_best_tree_and_is_never_much_slower_than_plain(batch, accuracy):
    speed = simulate(SpeculationPolicy(TREES), batch, accuracy, 1500)
    assert speed > 0.96 * true_speed(PLAIN, batch, accuracy)
    assert speed > 0.92 * max(true_speed(tree, batch, accuracy) for tree in TREES)


def test_it_speculates_again_when_the_head_gets_better_or_the_batch_smaller():
    policy = SpeculationPolicy(TREES)
    simulate(policy, 1, 0, 1000)
    assert simulate(policy, 1, 0.7, 400) > 1.5 * true_speed(PLAIN, 1, 0)
    simulate(policy, 32, 0.7, 300)
    assert policy.choose(32, measurable=False) == PLAIN
    assert simulate(policy, 1, 0.7, 200) > 1.6 * true_speed(PLAIN, 1, 0)
