"""The tokens that a round of `generate` verifies, and the trees that its rows then draft."""

import importlib
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import pytest
from flax import nnx

from eaglejax import SamplingParams, generate
from eaglejax.checkpoint.weights import abstract
from eaglejax.config import TreeShape
from eaglejax.decode import arguments
from eaglejax.decode.setup import ACCELERATOR, CPU
from eaglejax.decode.token_budget import TokenBudget, bytes_by_rows
from eaglejax.draft.tree import Tree
from eaglejax.measure.shapes import abstract_models, preset_speculation
from eaglejax.models.config import ExpertsConfig, TargetConfig
from eaglejax.models.target import Target
from tests import oracle
from tests.decode.batches import LENGTHS, NEW, PROMPTS, VOCAB, assert_plain, models, row_key
from tests.tiny import RECURRENT, tiny_layer, tiny_pair

slow = partial(pytest.param, marks=pytest.mark.exhaustive)
generate_module = importlib.import_module("eaglejax.decode.generate")
LOOKUP = {"method": "ngram"}
SPARSE = TargetConfig((replace(tiny_layer(), experts=ExpertsConfig(32, 2, 64)),), 8, 64, False)


@cache
def preset(name, quantization=None):
    pair = abstract_models(name, preset_speculation(name), "auto", quantization=quantization)
    return pair.target, pair.head


@pytest.fixture
def budget_for(monkeypatch):
    def budget_for(target, head, batch=1, config=None, device=ACCELERATOR):
        monkeypatch.setattr(arguments, "device_defaults", lambda: device)
        prompt_ids = np.zeros((batch, 3), np.int32)
        return arguments.checked_models("test", target, head, config, prompt_ids)[1]

    return budget_for


def test_qwen3_30b_a3b_reads_3b_weights_for_one_row_and_30b_for_many():
    """Its makers count 3.3 and 30.5 billion, with the embedding, which is not read whole."""
    target, _ = preset("qwen3-30b-a3b")
    read, embedding = bytes_by_rows(target.layers, [target.output_layer]), 151_936 * 2048
    assert read(1) / 2 + embedding == pytest.approx(3.3e9, rel=0.02)
    assert read(1000) / 2 + embedding == pytest.approx(30.5e9, rel=0.002)


@pytest.mark.parametrize(
    "model",
    [
        ("qwen3-30b-a3b",),
        slow(("qwen3-30b-a3b", "int8")),
        slow(("glm-4.5-air",)),
        slow(("gemma-4-26b-a4b",)),
    ],
    ids=str,
)
def test_experts_get_the_smallest_tree_unless_the_rows_read_most_of_them(model, budget_for):
    target, head = preset(*model)
    trees = budget_for(target, head, batch=16, config=None if head else LOOKUP).trees
    assert (trees[0], trees[-1]) == (ACCELERATOR.trees[0], ACCELERATOR.trees[-1])


@pytest.mark.parametrize(
    ("device", "batch", "tokens", "drafting_rows"),
    [
        (ACCELERATOR, 1, 32, 1),
        (ACCELERATOR, 9, 256, 9),
        (ACCELERATOR, 128, 256, 128),
        (ACCELERATOR, 999, 256, 128),
        (CPU, 1, 6, 1),
        (CPU, 32, 6, 3),
    ],
)
def test_a_dense_targets_budget(budget_for, device, batch, tokens, drafting_rows):
    budget = budget_for(*preset("qwen3-4b"), batch=batch, device=device)
    assert (budget.tokens, budget.drafting_rows) == (tokens, drafting_rows)


def test_fewer_rows_draft_deeper(budget_for):
    trees = budget_for(*preset("qwen3-4b"), batch=128).trees
    depths = {rows: trees[rows - 1].depth for rows in (1, 8, 9, 32, 33, 64, 65, 128)}
    assert depths == {1: 6, 8: 6, 9: 4, 32: 4, 33: 3, 64: 3, 65: 1, 128: 1}


def test_a_mixture_whose_tokens_use_a_tenth_of_its_weights_shares_ten_times_as_many(budget_for):
    budget = budget_for(*preset("qwen3-30b-a3b"), batch=128)
    assert budget.tokens == pytest.approx(2560, rel=0.05)
    assert [budget.trees[rows - 1].size for rows in (64, 128)] == [32, 8]


def test_experts_that_are_a_small_part_of_the_weights_leave_the_largest(budget_for):
    target = abstract(partial(Target, replace(SPARSE, vocab_size=100_000)))
    assert budget_for(target, None, config=LOOKUP).trees == ACCELERATOR.trees[-1:]


def test_a_stated_tree_and_plain_decoding_stay(budget_for):
    target, head = preset("qwen3-30b-a3b")
    stated, tree = {"num_speculative_tokens": 5, "eagle_topk": 4}, TreeShape(5, 4, 21)
    assert budget_for(target, head, 999, stated) == TokenBudget(999 * 21, (tree,) * 999)
    assert budget_for(target, None, 999) == TokenBudget(999, ())


def test_a_block_head_drafts_its_own_form_of_the_tree_and_for_fewer_rows(budget_for):
    """Its 16 rows pass 5 layers where the target has 36: over 2 tokens' work for a sequence."""
    target, head = preset("qwen3-4b-dflash")
    budget = budget_for(target, head, batch=128)
    assert budget.largest == TreeShape(15, 4, 32, block=16)
    assert 50 < budget.drafting_rows <= 64
    assert budget_for(target, head, batch=128, device=CPU).drafting_rows == 1


def test_the_budget_is_for_the_rows_that_one_device_has(monkeypatch):
    class Started(Exception):
        pass

    def decode(models, prompts, pad_token_id, settings, budget, *_):
        raise Started(budget.drafting_rows)

    def drafting_rows(batch, mesh=None):
        run = partial(generate, head=None, temperature=0, max_new_tokens=4)
        split = mesh and jax.NamedSharding(mesh, jax.P("data"))
        prompt_ids = jax.ShapeDtypeStruct((batch, 3), "int32", sharding=split)
        with pytest.raises(Started) as started:
            jax.jit(partial(run, speculative_config=LOOKUP)).trace(
                target, prompt_ids=prompt_ids, prompt_lengths=np.ones(batch, np.int32)
            )
        return started.value.args[0]

    target = abstract(partial(Target, SPARSE))
    monkeypatch.setattr(generate_module, "_jitted", lambda _: decode)
    assert drafting_rows(16) == 16
    assert drafting_rows(16, jax.sharding.AbstractMesh((8,), ("data",))) == 2


@pytest.mark.parametrize("drafts", [0, 1, 5, 9, 12])
def test_pruning_keeps_the_likeliest_nodes_of_all_trees(drafts):
    scores = -np.random.default_rng(0).integers(0, 3, (4, 6)).cumsum(-1).astype(np.float32)  # ties
    sizes = np.int32([6, 1, 3, 4])
    nodes = [(-scores[row, node], row) for row in range(4) for node in range(1, sizes[row])]
    expected = 1 + np.bincount([row for _, row in sorted(nodes)[:drafts]], minlength=4)
    tree = replace(Tree.roots(4, 6), sizes=sizes, scores=scores)
    assert tree.pruned(np.int32(drafts), 12).sizes.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "pair", [models, partial(tiny_pair, RECURRENT, tiny_layer(window=6), vocab=VOCAB)]
)
def test_drafting_starts_once_rows_have_finished_as_if_it_had_never_paused(pair, monkeypatch):
    (target, head), batch, new, key = pair(), 8, 24, jax.random.key(3)
    device = replace(ACCELERATOR, trees=ACCELERATOR.trees[:3], token_budget=8)
    proposals, propose = [], generate_module.propose

    def watched(models, state, *rest):
        state, tree = propose(models, state, *rest)
        now = state.sequences.lengths, ~state.sequences.finished, tree
        jax.debug.callback(lambda *x: proposals.append(jax.tree.map(np.array, x)), *now)
        return state, tree

    monkeypatch.setattr(arguments, "device_defaults", lambda: device)
    monkeypatch.setattr(generate_module, "propose", watched)
    monkeypatch.setattr(generate_module, "_jitted", lambda _: generate_module._generate)
    run = jax.jit(partial(generate, key=key, max_new_tokens=new, eos_token_ids=[5]))
    texts = np.random.default_rng(0).integers(0, 5, (batch, 3 + new)).astype(np.int32)
    out = jax.device_get(run(target, head, texts, np.full(batch, 3, np.int32)))
    jax.effects_barrier()

    params = SamplingParams(max_tokens=new, stop_token_ids=[5])
    for row, length in enumerate(out.lengths):
        prompt, answer = texts[row, :3].tolist(), out.tokens[row, :length].tolist()
        assert answer == oracle.decode(target, prompt, params, key=row_key(key, row), likely=answer)
        rated = oracle.log_softmax(oracle.all_logits(target, prompt + answer))[2:]
        np.testing.assert_allclose(
            out.logprobs[row, :length], rated[np.arange(length), answer], atol=1e-4
        )
    assert (out.rounds < out.lengths - 1).any()
    assert len(proposals) < out.rounds.max()
    largest = {unfinished.sum(): tree.sizes.max() for _, unfinished, tree in proposals}
    assert max(largest) <= 4
    assert largest[max(largest)] < largest[1] == 8

    # With those texts as the prompts, the first round drafts the same.
    lengths, unfinished, late = proposals[0]
    proposals.clear()
    texts[:, 3:] = out.tokens
    jax.block_until_ready(run(target, head, texts, (lengths - 1) * unfinished))
    jax.effects_barrier()
    first = proposals[0][2]
    np.testing.assert_array_equal(late.tokens[unfinished, :3], first.tokens[unfinished, :3])
    np.testing.assert_allclose(late.scores[unfinished], first.scores[unfinished], atol=1e-4)


def test_prompts_that_need_several_passes_are_split_anywhere(monkeypatch):
    few = replace(CPU, max_num_batched_tokens=4)
    monkeypatch.setattr(generate_module, "device_defaults", lambda: few)
    (target, head), key = models(), jax.random.key(0)
    assert_plain(generate(target, head, PROMPTS, LENGTHS, key=key, max_new_tokens=NEW), target, key)


@pytest.mark.exhaustive
def test_the_smallest_tree_gives_plain_tokens_one_draft_a_round():
    run = partial(generate, Target(SPARSE, nnx.Rngs(0)), None, [[1, 2, 3]], [3], temperature=0)
    plain, drafted = run(max_new_tokens=49), run(max_new_tokens=49, speculative_config=LOOKUP)
    np.testing.assert_array_equal(drafted.tokens, plain.tokens)
    assert 24 <= drafted.rounds[0] < 48
