"""What `eaglejax compile` reports. tests/tpu runs it through a real compiler."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
import yaml

from eaglejax.config import TreeShape
from eaglejax.decode.weight_format import Device
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import LoadedModels, prepared
from eaglejax.errors import EaglejaxError
from eaglejax.measure.aot import AotEngine
from eaglejax.measure.bounds import Workload
from eaglejax.measure.devices import accelerator
from eaglejax.measure.hlo import Program
from eaglejax.measure.shapes import abstract_models, abstract_setup
from eaglejax.presets import PRESETS
from tests.short_presets import short_preset
from tests.tiny import windowed_target

POOL, WEIGHT, VOCAB = (12, 2, 4, 16), (200, 16), 200


def read(function, **options):
    arguments = jnp.ones(POOL), jnp.ones(WEIGHT), jnp.ones((3, 16)), jnp.arange(3)
    return Program(jax.jit(function, **options).lower(*arguments).compile().as_text())


def step(pool, weight, x, rows):
    return pool.at[rows, 0, 0].set(x), (x @ weight.T).max(-1)


def test_a_clean_step_has_no_findings():
    program = read(step, donate_argnums=0)
    assert program.aliased() == [POOL]
    assert program.copies({POOL, WEIGHT}) == program.spanning(["sort", "gather"], [VOCAB]) == []


def test_a_pool_that_is_not_donated_is_seen_to_be_copied():
    program = read(step)
    assert program.aliased() == []
    assert program.copies({POOL})


@pytest.mark.parametrize("rewrite", [jnp.transpose, lambda w: jnp.tile(w, (2, 1)), jnp.bfloat16])
def test_a_weight_that_is_written_out_again_is_a_copy(rewrite):
    assert read(lambda pool, weight, x, rows: rewrite(weight)).copies({WEIGHT})


def test_an_activation_of_a_weights_shape_is_no_copy():
    assert not read(lambda pool, w, x, rows: jnp.tanh(x @ w.T)).copies({(3, VOCAB)})


def test_a_donated_state_of_a_weights_shape_is_no_copy():
    def update(pool, weight, x, rows):
        return 2 * x

    assert read(update).copies({(3, 16)})
    assert not read(update, donate_argnums=2).copies({(3, 16)})


@pytest.mark.parametrize(("memory", "copies"), [("", ["moved"]), ("S(1)", [])])
def test_what_a_tpu_spills_from_its_fast_memory_is_no_weight(memory, copies):
    source = f"bf16[200,16]{{1,0:T(8,128){memory}}}"
    text = f"""HloModule step
ENTRY %main (x: bf16[200,16]) -> bf16[200,16] {{
  %x = {source} parameter(0)
  %moved = (bf16[200,16]{{1,0:T(8,128)}}, {source}, u32[]) copy-start(%x)
}}"""
    assert Program(text).copies({WEIGHT}) == copies


def test_sorts_and_gathers_of_the_vocabulary_are_found():
    assert read(lambda pool, w, x, rows: jnp.sort(x @ w.T)).spanning(["sort"], [VOCAB])
    assert read(lambda pool, w, x, rows: (x @ w.T)[rows]).spanning(["gather"], [VOCAB])
    assert not read(lambda pool, w, x, rows: jnp.sort(x)).spanning(["sort"], [VOCAB])
    assert not read(lambda pool, w, x, rows: w.T.astype(int)[rows]).spanning(["gather"], [VOCAB])


def test_bounds_agree_with_llama_8bs_published_size():
    pair = abstract_models("llama-3.1-8b", None, "bfloat16")
    weights = 8_030_261_248 - 128_256 * 4096  # of the embedding, a step reads only a row
    kv_bytes = 32 * 2 * 8 * 128 * 2
    plain = Workload(accelerator("v6e"), devices=1, batch=2, context=1000).plain(pair.target)
    assert plain.bytes == pytest.approx(2 * weights + 2000 * kv_bytes, rel=1e-5)
    assert plain.seconds == pytest.approx(plain.bytes / 1640e9)

    crowd = Workload(accelerator("v6e"), devices=1, batch=64, context=1)
    verify = crowd.verify(pair.plain().models, TreeShape(6, 4, 32))
    assert verify.flops == pytest.approx(2 * weights * 64 * 32, rel=1e-3)
    assert verify.seconds == pytest.approx(verify.flops / 918e12)


def test_a_plain_step_moves_each_recurrent_state_twice_and_a_tree_three_times():
    models = abstract_models("qwen3.5-27b", None, "bfloat16").models
    state = 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2)
    one, two = (Workload(None, 1, batch, context=0) for batch in (1, 2))
    assert two.plain(models.target).bytes - one.plain(models.target).bytes == 2 * state
    tree = TreeShape(2, 1, 3)
    assert two.verify(models, tree).bytes - one.verify(models, tree).bytes == 3 * state


def test_latent_attentions_expansion_costs_the_same_once_it_is_cut_by_head(tmp_path):
    loaded, args, _ = abstract_setup(
        short_preset("glm-4.7-flash", tmp_path), {"speculative_config": None}
    )
    work = Workload(None, 1, batch=1, context=0)
    whole = work.plain(loaded.target)
    target = prepared(loaded, args, Device("tpu", 2**40)).target
    assert jax.tree.leaves(target.layers[1].self_attn.kv_b_proj)[0].ndim == 3
    assert work.plain(target) == whole


def test_bounds_count_only_the_experts_that_run():
    target = abstract_models("qwen3-30b-a3b", None, "bfloat16").target
    embedding = 151_936 * 2048
    active, total = 3.35e9 - embedding, 30.53e9 - embedding  # published as 3.3B of 30.5B
    one, many = (Workload(accelerator("v6e"), 1, batch, 0).plain(target) for batch in (1, 512))
    assert (one.bytes, one.flops) == pytest.approx((2 * active, 2 * active), rel=0.01)
    assert (many.bytes, many.flops) == pytest.approx((2 * total, 2 * active * 512), rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tensor_parallel_size": 3}, "sizes that work: 1, 2, 4, 8, 16, 32"),
        ({"enforce_eager": True}, "nothing to compile"),
        ({"speculative_config": {"model": "other/head"}}, "no shapes for the head other/head"),
    ],
)
def test_what_cannot_be_compiled_is_refused(arguments, cause):
    with pytest.raises(EaglejaxError, match=cause):
        abstract_setup("qwen3-4b", arguments)


def test_a_named_head_needs_its_shapes(tmp_path):
    preset = yaml.safe_load((PRESETS / "qwen3-4b.yaml").read_text())
    preset["shapes"]["head"] = None
    (config := tmp_path / "headless.yaml").write_text(yaml.dump(preset))
    with pytest.raises(EaglejaxError, match="needs the head's config"):
        abstract_setup(str(config), {"speculative_config": preset["speculative_config"]})


@pytest.mark.parametrize(
    ("preset", "method"), [("qwen3-4b", None), ("glm-4.5-air", "mtp"), ("smollm2-135m", "eagle3")]
)
def test_auto_compiles_the_drafter_that_llm_would_choose(preset, method):
    head = abstract_setup(preset, {"speculative_config": "auto"})[0].head
    assert (head and head.config.method) == method


def test_shapes_alone_name_no_head(tmp_path):
    preset = yaml.safe_load((PRESETS / "qwen3-4b.yaml").read_text())
    del preset["speculative_config"]
    (config := tmp_path / "auto.yaml").write_text(yaml.dump(preset))
    assert (
        abstract_setup(str(config), {"revision": "v2", "trust_remote_code": True})[0].head is None
    )
    with pytest.raises(EaglejaxError, match="no head is bundled"):
        abstract_setup(str(config), {"speculative_config": {"method": "eagle3"}})
    with pytest.raises(EaglejaxError, match="no MTP layers"):
        abstract_setup(str(config), {"speculative_config": {"method": "mtp"}})


def test_sliding_pools_are_reported_and_limit_the_batch():
    pair = LoadedModels(windowed_target([1024, None], max_positions=2**14))
    kind = replace(accelerator("v6e"), memory=2**27)
    engine = AotEngine(pair, EngineArgs(), kind, jax.devices()[:1])
    step = SimpleNamespace(batch=1, temporary_bytes=0, bound=SimpleNamespace(seconds=0))
    report = engine.report([step], context=1024)
    assert report.fits
    assert report.sliding_kv_tokens == {1024: pytest.approx(report.kv_tokens / 8, abs=32)}
    assert engine.calls([4], context=2**14)
    with pytest.raises(EaglejaxError, match="in windows of 1,024"):
        engine.calls([128], context=1024)
