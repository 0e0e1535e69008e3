"""Tunix's own learner, fed by our rollouts. Run it with `-s` to see the rewards."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from tunix import (
    AgenticGRPOConfig,
    AgenticGRPOLearner,
    ClusterConfig,
    GRPOConfig,
    GRPOLearner,
    RLCluster,
    RLTrainingConfig,
    Role,
)

from eaglejax.tunix import Rollout
from tests.manual import run_section
from tests.tunix.actors import (
    PROMPTS,
    Letters,
    config,
    gap,
    mesh_of,
    qwen,
    sharded,
    with_lora,
)

STEPS = 20


@pytest.fixture(autouse=True)
def _keep_listening(monkeypatch):
    """Tunix's logger would remove the listener of `compilations` along with its own."""
    monkeypatch.setattr(jax.monitoring, "clear_event_listeners", lambda: None)


def vowels(prompts, completions, **_):
    return [sum(map(text.count, "aeiou")) / 24 for text in completions]


def batches(count):
    """Of two prompts, whose lengths differ from step to step."""
    return [{"prompts": np.array(["a" * (1 + step), PROMPTS[step % 3]])} for step in range(count)]


def cluster_of(actor, steps, actor_mesh, rollout_mesh, training=None, **options):
    meshes = {Role.ACTOR: actor_mesh, Role.REFERENCE: actor_mesh, Role.ROLLOUT: rollout_mesh}
    training = RLTrainingConfig(
        actor_optimizer=optax.adam(1e-2), max_steps=steps, eval_every_n_steps=100, **training or {}
    )
    cluster = ClusterConfig(
        role_to_mesh=meshes,
        # Stated, since a CPU's token budget would leave so large a batch no drafts.
        rollout_engine=partial(Rollout, speculative_config={"num_speculative_tokens": 4}),
        training_config=training,
        **{"rollout_config": config()} | options,
    )
    return RLCluster(actor=sharded(actor, actor_mesh), tokenizer=Letters(), cluster_config=cluster)


def train(cluster, steps, reward=vowels, **options):
    learner = GRPOLearner(cluster, GRPOConfig(num_generations=8, beta=0.0, **options), reward)
    learner.train(batches(steps))


def is_on_policy(cluster):
    out = cluster.generate(PROMPTS)
    return gap(cluster.actor_trainer.model, cluster.rollout, out) < 1e-3


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_grpo_raises_its_reward_with_no_compile_after_the_first_step(lora, compilations):
    cluster = cluster_of(with_lora(qwen()) if lora else qwen(), STEPS, mesh_of(), mesh_of())
    rewards, speeds, compiled = [], [], []

    def reward(prompts, completions, **_):
        rewards.append(np.mean(scores := vowels(prompts, completions)))
        speeds.append(cluster.rollout.tokens_a_round)
        return scores

    def end_step(sync=cluster.sync_weights):
        sync()
        compiled.append([each["fun_name"] for each in compilations])
        compilations.clear()

    cluster.sync_weights = end_step
    train(cluster, STEPS, reward)
    for name, figures in ("reward", rewards), ("acceptance length", speeds):
        print(f"\n{name}: {np.mean(figures[:3]):.2f} to {np.mean(figures[-3:]):.2f}", end="")
    print("\ncompiles in each step:", *map(len, compiled))

    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.5
    assert np.mean(speeds[-3:]) > 1.5
    assert compiled[0], "the listener heard nothing"
    assert compiled[1:] == [[]] * (STEPS - 1)
    assert is_on_policy(cluster)


@pytest.mark.parametrize(
    "meshes",
    [(mesh_of(2, 2),) * 2, (mesh_of(2, 1), mesh_of(1, 2, first=2))],
    ids=["shared", "apart"],
)
def test_several_iterations_on_meshes(meshes):
    cluster = cluster_of(with_lora(qwen()), 6, *meshes)
    train(cluster, 3, num_iterations=2)
    assert cluster.actor_trainer.model.lm_head.w_lora_b[...].any()
    assert is_on_policy(cluster)


def test_an_actor_that_is_offloaded_between_steps():
    cluster = cluster_of(qwen(), 2, mesh_of(), mesh_of(), offload_to_cpu=True)
    train(cluster, 2)
    trained = qwen()
    nnx.update(trained, jax.device_get(nnx.state(cluster.actor_trainer.model)))
    out = cluster.generate(PROMPTS)
    assert gap(trained, cluster.rollout, out) < 1e-3 < gap(qwen(), cluster.rollout, out)


def test_the_agentic_learner_which_trains_on_our_logprobs():
    class Plain:
        """A chat template that adds nothing."""

        assistant_token = ""

        def parse(self, messages, **_):
            return "".join(np.hstack([message["content"] for message in messages]))

    def three_letters(prompts, completions, **_):
        return [-abs(len(text) - 3) for text in completions]

    # Keep answers short: tunix drops any that runs to the limit, leaving nothing to compare.
    inputs = config(eos_tokens=list(range(8)))
    cluster, logged = cluster_of(qwen(), 2, mesh_of(), mesh_of(), rollout_config=inputs), []
    cluster.with_external_metrics_logger(lambda step: logged.append(step.metrics))
    settings = AgenticGRPOConfig(num_generations=4, beta=0.0, max_response_length=24)
    AgenticGRPOLearner(cluster, settings, three_letters, chat_parser=Plain()).train(batches(2))
    differences = [metrics["sampler_trainer/logp_diff_max"][0] for metrics in logged[:2]]
    assert [0 < max(step) < 1e-3 for step in differences] == [True, True]


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_a_resumed_run_is_on_policy_from_its_first_rollout(lora, tmp_path):
    def actor():
        return with_lora(qwen()) if lora else qwen()

    saving = {"checkpoint_root_directory": str(tmp_path)}
    train(cluster_of(actor(), 2, mesh_of(), mesh_of(), saving), 2)
    cluster = cluster_of(actor(), 4, mesh_of(), mesh_of(), saving)
    out = cluster.generate(PROMPTS)
    restored = cluster.actor_trainer.model
    assert gap(restored, cluster.rollout, out) < 1e-3 < gap(actor(), cluster.rollout, out)


def test_the_manual():
    given = {"tokenizer": Letters(), "reward": vowels, "dataset": batches(2), "mesh": mesh_of()}
    actor = sharded(qwen(), mesh_of())
    stand_ins = {"1e-6": 1e-2, "=256": "=24", "=128": "=32"}
    names = run_section(
        "docs/training.md#rollouts-for-tunix", stand_ins, actor=actor, reference=qwen(), **given
    )
    assert names["cluster"].global_steps == 2
    assert isinstance(names["cluster"].rollout, Rollout)
