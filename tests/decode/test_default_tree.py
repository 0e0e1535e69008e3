"""The tree that `generate` drafts when none is stated."""

import importlib
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import pytest
from flax import nnx

from eaglejax import generate
from eaglejax.config import PLAIN, TreeShape
from eaglejax.decode import arguments
from eaglejax.decode.default_tree import bytes_by_rows
from eaglejax.decode.defaults import ACCELERATOR, CPU
from eaglejax.measure.shapes import own_speculation, shaped_pair
from eaglejax.models.config import ExpertsConfig, TargetConfig
from eaglejax.models.target import Target
from eaglejax.models.weights import abstract
from tests.tiny import tiny_head, tiny_layer

slow = partial(pytest.param, marks=pytest.mark.exhaustive)
LOOKUP = {"method": "ngram"}
SPARSE = TargetConfig((replace(tiny_layer(), experts=ExpertsConfig(32, 2, 64)),), 8, 64, False)


@cache
def preset(name, quantization=None):
    pair = shaped_pair(name, own_speculation(name), "auto", quantization=quantization)
    return pair.target, pair.head


@pytest.fixture
def tree_for(monkeypatch):
    def tree_for(target, head, batch=1, config=None, device=ACCELERATOR):
        monkeypatch.setattr(arguments, "device_defaults", lambda: device)
        prompt_ids = np.zeros((batch, 3), np.int32)
        return arguments.checked_models("test", target, head, config, prompt_ids)[1]

    return tree_for


def test_qwen3_30b_a3b_reads_3b_weights_for_one_row_and_30b_for_many():
    """Its makers count 3.3 and 30.5 billion, with the embedding, which is not read whole."""
    target, _ = preset("qwen3-30b-a3b")
    read, embedding = bytes_by_rows(target.layers, [target.output_layer]), 151_936 * 2048
    assert read(1) / 2 + embedding == pytest.approx(3.3e9, rel=0.02)
    assert read(1000) / 2 + embedding == pytest.approx(30.5e9, rel=0.002)


@pytest.mark.parametrize("device", [CPU, ACCELERATOR], ids=["cpu", "accelerator"])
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
def test_experts_get_the_smallest_tree_unless_the_batch_reads_most_of_them(model, device, tree_for):
    target, head = preset(*model)
    tree = partial(tree_for, target, head, config=None if head else LOOKUP, device=device)
    assert (tree(batch=1), tree(batch=16)) == (device.trees[0], device.trees[-1])


def test_a_dense_target_gets_the_largest_even_if_its_head_is_nearly_as_large(tree_for):
    tiny = abstract(partial(Target, replace(SPARSE, layers=(tiny_layer(),) * 2)))
    head = jax.eval_shape(lambda: tiny_head(tiny))
    for device in (CPU, ACCELERATOR):
        assert tree_for(tiny, head, device=device) == device.trees[-1]
        assert tree_for(*preset("qwen3-4b"), device=device) == device.trees[-1]


@pytest.mark.parametrize(("batch", "nodes"), [(8, 32), (9, 8), (32, 8), (64, 4), (65, 2), (999, 2)])
def test_on_an_accelerator_a_batch_shares_256_nodes(tree_for, batch, nodes):
    assert tree_for(*preset("qwen3-4b"), batch=batch).size == nodes


def test_a_mixture_whose_tokens_use_a_tenth_of_its_weights_shares_ten_times_as_many(tree_for):
    sizes = [tree_for(*preset("qwen3-30b-a3b"), batch=batch).size for batch in (64, 128)]
    assert sizes == [32, 8]


def test_experts_that_are_a_small_part_of_the_weights_leave_the_largest(tree_for):
    target = abstract(partial(Target, replace(SPARSE, vocab_size=100_000)))
    assert tree_for(target, None, config=LOOKUP) == ACCELERATOR.trees[-1]


def test_a_stated_tree_and_plain_decoding_stay(tree_for):
    target, head = preset("qwen3-30b-a3b")
    stated = {"num_speculative_tokens": 5, "eagle_topk": 4}
    assert tree_for(target, head, config=stated) == TreeShape(5, 4, 21)
    assert tree_for(target, head, batch=999, config=stated) == TreeShape(5, 4, 21)
    assert tree_for(target, None) == PLAIN


@pytest.mark.exhaustive
def test_a_block_head_gets_its_own_form_of_the_tree(tree_for):
    """Its block holds 16 tokens, so it drafts at most 15."""
    dense, head = preset("qwen3-4b-dflash")
    layers = [replace(layer, experts=ExpertsConfig(128, 8, 768)) for layer in dense.config.layers]
    target = abstract(partial(Target, replace(dense.config, layers=tuple(layers))))
    assert tree_for(target, head, batch=1) == TreeShape(1, 4, 2, block=16)
    assert tree_for(target, head, batch=16) == TreeShape(15, 4, 32, block=16)


def test_generate_drafts_the_tree_for_the_rows_that_one_device_has(monkeypatch):
    class Started(Exception):
        pass

    def decode(models, prompts, pad_token_id, settings, *_):
        raise Started(settings.largest)

    def tree_of(batch, mesh=None):
        run = partial(generate, head=None, temperature=0, max_new_tokens=4)
        split = mesh and jax.NamedSharding(mesh, jax.P("data"))
        prompt_ids = jax.ShapeDtypeStruct((batch, 3), "int32", sharding=split)
        with pytest.raises(Started) as started:
            jax.jit(partial(run, speculative_config=LOOKUP)).trace(
                target, prompt_ids=prompt_ids, prompt_lengths=np.ones(batch, np.int32)
            )
        return started.value.args[0]

    target = abstract(partial(Target, SPARSE))
    monkeypatch.setattr(arguments, "device_defaults", lambda: CPU)
    module = importlib.import_module("eaglejax.decode.generate")
    monkeypatch.setattr(module, "_jitted", lambda _: decode)
    assert tree_of(1) == CPU.trees[0]
    assert tree_of(16) == CPU.trees[-1]
    assert tree_of(16, jax.sharding.AbstractMesh((16,), ("data",))) == CPU.trees[0]


@pytest.mark.exhaustive
def test_the_smallest_tree_gives_plain_tokens_one_draft_a_round():
    run = partial(generate, Target(SPARSE, nnx.Rngs(0)), None, [[1, 2, 3]], [3], temperature=0)
    plain, drafted = run(max_new_tokens=49), run(max_new_tokens=49, speculative_config=LOOKUP)
    np.testing.assert_array_equal(drafted.tokens, plain.tokens)
    assert 24 <= drafted.rounds[0] < 48
