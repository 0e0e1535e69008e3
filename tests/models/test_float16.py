"""`dtype="float16"`, and when "auto" means it."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.engine.weights import check_replaces
from eaglejax.measure.shapes import abstract_setup
from eaglejax.models import config as dtypes
from eaglejax.models.layers import soft_cap
from eaglejax.models.rope import Rotation
from eaglejax.ops.matmul import project
from tests.goldens import golden
from tests.models.folders import llama, refused, write_folder
from tests.models.references import TOKENS, random_model, reference_logits
from tests.tiny import tiny_head

T4 = SimpleNamespace(platform="gpu", compute_capability="7.5")


@pytest.fixture
def on_a_t4(monkeypatch):
    native = dtypes._native_dtype
    monkeypatch.setattr(dtypes, "_native_dtype", lambda device: native(T4))


def held(model):
    return {w.dtype.name for w in jax.tree.leaves(model) if jnp.issubdtype(w.dtype, jnp.floating)}


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [("7.0", "float16"), ("8.9", "bfloat16"), ("10.0", "bfloat16"), ("gfx90a", "bfloat16")],
)
def test_only_a_gpu_without_bfloat16_takes_float16(capability, dtype):
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    assert dtypes._native_dtype(card) == dtype


@pytest.mark.usefixtures("on_a_t4")
def test_on_a_t4_auto_holds_both_models_in_float16_unless_they_are_to_be_trained(tmp_path):
    eaglejax.save(jax.tree.map(jnp.bfloat16, tiny_head(golden().target)), tmp_path)
    for param_dtype, dtype in ((None, "float16"), (jnp.float32, "float32")):
        target = eaglejax.load_target(golden().target_folder, param_dtype=param_dtype)
        head = eaglejax.load_head(tmp_path, target)
        assert {target.config.dtype, head.config.dtype} == held(target) == held(head) == {dtype}


@pytest.mark.usefixtures("on_a_t4")
def test_on_a_t4_gemma_stays_in_float32_even_once_saved(tmp_path):
    random_model("gemma3").bfloat16().save_pretrained(tmp_path / "given")
    eaglejax.save(eaglejax.load_target(tmp_path / "given"), tmp_path / "saved")
    for name in ("given", "saved"):
        target = eaglejax.load_target(tmp_path / name)
        assert (target.config.dtype, held(target)) == ("float32", {"bfloat16"})


@pytest.mark.parametrize(
    ("preset", "arithmetic", "weights"),
    [("qwen3-4b", "float16", "float16"), ("gemma-3-4b", "float32", "bfloat16")],
)
def test_compile_takes_the_dtypes_that_a_t4_would(preset, arithmetic, weights):
    target = abstract_setup(preset, {}, native="float16")[0].target
    assert (target.config.dtype, held(target)) == (arithmetic, {weights})


def test_half_gives_the_golden_tokens_and_accepts_drafts():
    case = golden().prompts[1]
    target = eaglejax.load_target(golden().target_folder, "half")
    head, prompt = eaglejax.load_head(golden().folder / "head", target), case["prompt_token_ids"]
    assert {target.config.dtype} == held((target, head)) == {"float16"}
    options = {"max_new_tokens": 48, "speculative_config": {"num_speculative_tokens": 3}}
    out = eaglejax.generate(target, head, [prompt], [len(prompt)], temperature=0, **options)
    assert out.tokens[0].tolist() == case["token_ids"]
    assert out.rounds[0] < 24


@pytest.mark.parametrize("case", ["qwen2", "glm"])
def test_a_residual_stream_past_float16s_range_is_no_overflow(case, tmp_path):
    model = random_model(case)
    for name, weight in model.named_parameters():
        if "layers.1" in name and "down_proj" in name:
            weight *= 3e4
    model.half().float().save_pretrained(tmp_path)
    last = model.model.layers[-1]
    last.register_forward_hook(lambda layer, inputs, out: setattr(layer, "peak", out.abs().max()))
    expected = reference_logits(model, TOKENS[:1, :12]).numpy()
    assert last.peak > 65504

    target = eaglejax.load_target(tmp_path, "float16")
    states = jax.jit(type(target).states)(target, TOKENS[:1, :12])
    np.testing.assert_allclose(target.logits(states.final), expected, atol=0.05)
    features = states.features((0, 1, 2))
    head = jax.tree.map(jnp.float16, tiny_head(target))
    head.fc.weight[...] *= 100
    assert np.isfinite(head.read_target(features)).all()


def test_sums_are_float32():
    """In float16, 2048 + 1 is 2048."""
    ones = jnp.ones((2, 4000), jnp.float16)
    assert jax.jit(project)(ones, ones)[0].tolist() == [[4000] * 2] * 2
    assert "-> tensor<2x2xf32>" in jax.jit(project).lower(ones, ones).as_text()


def test_one_row_is_multiplied_as_two():
    """tests/gpu shows why, with the real compiler."""
    x, weight = jnp.arange(3, dtype=jnp.float16)[None], jnp.ones((5, 3), jnp.float16)
    assert project(x, weight)[0].tolist() == [[3] * 5]
    assert "-> tensor<2x1x5xf32>" in jax.jit(project).lower(x, weight).as_text()


def test_an_overflow_is_an_error_that_names_the_way_out(tmp_path):
    config, tensors = llama()
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"] *= 300
    target = eaglejax.load_target(write_folder(tmp_path, config, tensors), "float16")
    with refused("it overflows float16", "float32"):
        eaglejax.generate(target, None, [[1, 2]], [2], max_new_tokens=2, temperature=0)


def test_a_cap_on_the_logits_hides_no_overflow():
    assert soft_cap(jnp.array([jnp.inf, -jnp.inf, 1e9]), 30.0).tolist() == [np.inf, -np.inf, 30]


@pytest.mark.parametrize("stored", [np.float32, jnp.bfloat16])
def test_a_weight_too_large_for_it_is_refused(tmp_path, stored):
    config, tensors = llama()
    tensors["model.norm.weight"][3] = 1e5
    write_folder(tmp_path, config, {name: each.astype(stored) for name, each in tensors.items()})
    with refused("norm.weight' is too large for float16"):
        eaglejax.load_target(tmp_path, "float16")


def test_so_is_a_new_weight():
    old = eaglejax.load_target(golden().target_folder, "float16")
    check_replaces(old, golden().target, "target")
    with refused("too large for float16"):
        check_replaces(old, jax.tree.map(lambda w: w * 1e5, golden().target), "target")


def test_a_query_that_overflows_is_not_hidden_by_scores_of_minus_infinity():
    attention = jax.tree.map(jnp.float16, golden().target.layers[0].self_attn)
    attention.q_proj.weight[...] = jnp.full_like(attention.q_proj.weight[...], -6e4)
    x = jnp.ones((1, attention.config.hidden_size), jnp.float16)
    no_rope = Rotation(*jnp.zeros((2, 1, 1, 0)))  # RoPE would itself make NaN of infinities
    out, _ = attention(x, no_rope, lambda spec, memory, q, k, v: (jnp.exp(q), None), None)
    assert np.isnan(out).all()
