"""Latent attention on a mesh: split by head, with the whole pool on every device."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.decode import weight_format
from eaglejax.kvcache.specs import PoolSizes
from eaglejax.measure.shapes import abstract_setup
from eaglejax.models.sharding import bytes_on_each_device, place, unsplit
from eaglejax.models.target import Target
from eaglejax.presets import read_config
from tests.models.latent_cases import LATENT_CASES, write_quantised
from tests.models.references import (
    NEW,
    PROMPTS,
    TOKENS,
    assert_decoded_as,
    decode,
    random_model,
    reference_logits,
)
from tests.quantised.packers import weights_of
from tests.sharding.meshes import auto_mesh, explicit_mesh, shard_shape
from tests.tiny import tiny_head

MESHES = {"auto": partial(auto_mesh, model=4), "explicit": partial(explicit_mesh, data=2, model=4)}


def load(case, folder, mesh):
    (model := random_model(case)).save_pretrained(folder)
    return model, eaglejax.load_target(folder, mesh=mesh)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", LATENT_CASES)
@pytest.mark.parametrize(
    ("way", "axes"), [("plain", "auto"), ("tree", "auto"), ("tree", "explicit")]
)
def test_decoding_matches(case, way, axes, tmp_path):
    model, target = load(case, tmp_path, mesh := MESHES[axes]())
    head = place(tiny_head(target), mesh) if way == "tree" else None
    assert_decoded_as(model, decode(target, head), way)


@pytest.mark.exhaustive
def test_generate_cuts_kv_b_proj_on_an_accelerator(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_format, "_splits_expansions", lambda *_: True)
    model, target = load("deepseek", tmp_path, MESHES["explicit"]())
    assert_decoded_as(model, decode(target, None), "plain")


@pytest.mark.exhaustive
def test_an_unsplit_model_runs_whole_on_each_device(tmp_path):
    model, whole = load("deepseek", tmp_path, None)
    target = place(unsplit(whole), auto_mesh(model=4))
    assert bytes_on_each_device(target) == bytes_on_each_device(whole)
    assert_decoded_as(model, decode(target, None), "plain")


@pytest.mark.exhaustive
@pytest.mark.parametrize("axes", MESHES)
def test_the_gradient_is_one_devices(axes, tmp_path):
    rate = jax.jit(jax.value_and_grad(lambda x: eaglejax.score(x, TOKENS, [48, 30]).mean()))
    found = rate(load("deepseek", tmp_path, MESHES[axes]())[1])
    expected = rate(eaglejax.load_target(tmp_path))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), found, expected)


def test_block_fp8_is_split_by_head_inside_its_blocks(tmp_path):
    folder, model = write_quantised(tmp_path)
    target = eaglejax.load_target(folder, "float32", auto_mesh(model=4))
    weights = weights_of(target.layers[0].self_attn)
    assert {name: shard_shape(x.codes) for name, x in weights.items() if "_proj" in name} == {
        "q_a_proj.weight": (24, 48),
        "q_b_proj.weight": (12 + 8, 24),
        "kv_a_proj_with_mqa.weight": (16 + 8, 48),
        "kv_b_proj.weight": (12 + 10, 16),
        "o_proj.weight": (48, 10),
    }
    logits = jax.jit(Target.__call__)(target, TOKENS)
    np.testing.assert_allclose(logits, reference_logits(model), atol=2e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("as_an_accelerator", [False, True])
def test_the_engine_decodes_block_fp8(tmp_path, monkeypatch, as_an_accelerator):
    monkeypatch.setattr(weight_format, "_splits_expansions", lambda *_: as_an_accelerator)
    folder, model = write_quantised(tmp_path)
    prompt, params = PROMPTS[0].tolist(), eaglejax.SamplingParams(temperature=0, max_tokens=NEW)
    lookup = {"method": "ngram", "num_speculative_tokens": 2}
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "tensor_parallel_size": 4}
    with eaglejax.LLM(folder, lookup, **options) as llm:
        tokens = list(llm.generate([{"prompt_token_ids": prompt}], params)[0].outputs[0].token_ids)
    expected = reference_logits(model, [prompt + tokens])[0, -NEW - 1 : -1].argmax(-1)
    assert tokens == expected.tolist()


@pytest.mark.exhaustive
def test_each_device_keeps_at_most_80_kib_for_a_token_of_deepseek_v3():
    pair = abstract_setup("deepseek-v3", read_config("deepseek-v3").arguments)[0]
    target, head = place((pair.target, pair.head), auto_mesh(model=8))
    cache = replace(pair, target=target, head=head).models.abstract_cache(PoolSizes(16, 4))
    assert all(len(pool.sharding.device_set) == 8 for pool in jax.tree.leaves(cache))
    assert bytes_on_each_device(cache) / 64 == (61 + 1) * (512 + 64) * 2 <= 80 * 1024
