"""Each family's round, lowered for a TPU. That needs no libtpu, and shows no copy or peak."""

import math
import re
from itertools import product

import jax
import jax.numpy as jnp
import pytest

from eaglejax.measure.aot import AotEngine
from eaglejax.measure.bounds import weight_leaves
from eaglejax.measure.devices import accelerator
from eaglejax.measure.shapes import abstract_setup
from eaglejax.ops.attention import xla
from eaglejax.pallas import matmul_tpu
from eaglejax.presets import PRESETS, read_config
from eaglejax.quantised import QuantisedWeight
from tests.pallas.lowered import TPUS, assert_fits, mesh_of_one, tpu_kernels
from tests.short_presets import FAMILIES, MTP_PRESETS, short_preset


def aliased(text):
    """The shapes of the arguments that become results. A mere donor says `jax.buffer_donor`."""
    main = next(line for line in text.splitlines() if "@main(" in line)
    found = re.findall(r"%arg\d+: tensor<([\dx]+)x\w+> \{[^%]*tf\.aliasing_output", main)
    return [tuple(map(int, sizes.split("x"))) for sizes in found]


def sorted_widths(text):
    """The sizes of the axes of all that is sorted. A TPU may sort for `top_k` too."""
    sorts = re.findall(r'"stablehlo\.sort".*?\}\) : (\(.*?\))', text, re.DOTALL)
    types = " ".join(sorts + re.findall(r"chlo\.top_k.*", text))
    return {int(size) for size in re.findall(r"(\d+)x", types)}


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        *product([*FAMILIES, "glm-4.7-flash"], ["v5e", "v6e"]),
        ("qwen3-4b-dflash", "v5e"),
        ("qwen3-4b-dspark", "v6e"),
    ],
)
def test_a_round_lowers_with_its_kernel_in_place_and_unsorted(name, chip, tmp_path, monkeypatch):
    monkeypatch.setattr(xla, "attend", lambda *_: pytest.fail("a layer fell back to plain XLA"))
    preset = short_preset(name, tmp_path)
    pair, options, _ = abstract_setup(preset, read_config(preset).arguments)
    engine = AotEngine(pair, options, accelerator(chip), jax.devices()[:1])
    engine.abstract_mesh = mesh_of_one(TPUS[chip])
    for step, batch in engine.calls([1], context=1024):
        text = engine.lower(step, batch).as_text()
        kernels, pools = list(tpu_kernels(text)), engine.pools(step)
        assert kernels
        assert pools
        for module, _ in kernels:
            assert_fits(chip, module)
        assert sorted(shape for shape in aliased(text) if shape in pools) == sorted(pools)
        assert not [w for w in sorted_widths(text) for v in engine.vocabularies if w % v == 0]


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


@pytest.mark.parametrize(
    ("name", "scheme", "chip", "has_kernel"),
    [
        ("qwen3-30b-a3b", AWQ, "v5e", True),
        ("qwen3-30b-a3b", BLOCK_FP8, "v6e", True),
        pytest.param("qwen3-30b-a3b", BLOCK_FP8, "v6e", False, marks=pytest.mark.exhaustive),
    ],
)
def test_a_quantised_step_holds_no_wide_copy_of_a_matrix(
    name, scheme, chip, has_kernel, tmp_path, monkeypatch, request
):
    if not has_kernel:
        monkeypatch.setattr(matmul_tpu, "unsupported_reason", lambda *_: "this test took it away")
        jax.clear_caches()
        request.addfinalizer(jax.clear_caches)
    preset = short_preset(name, tmp_path, scheme)
    pair, options, _ = abstract_setup(preset, {"speculative_config": None})
    engine = AotEngine(pair, options, accelerator(chip), jax.devices()[:1])
    engine.abstract_mesh = mesh_of_one(TPUS[chip])
    text = engine.lower(*engine.calls([1], context=1024)[-1]).as_text()
    for module, _ in tpu_kernels(text):
        assert_fits(chip, module)

    weights = [w for w in weight_leaves(pair.target) if isinstance(w, QuantisedWeight)]
    assert {w.ndim for w in weights} == {2, 3}
    matrices = {math.prod(w.shape[axis:]) for w in weights for axis in (0, -2)}
    floats = re.findall(r"tensor<([\dx]+)x(?:bf16|f16|f32)>", text)
    shapes = {tuple(map(int, sizes.split("x"))) for sizes in floats}
    wide = set(map(math.prod, shapes - {w.scales.shape for w in weights})) & matrices
    assert wide == (set() if has_kernel else {math.prod(w.shape[-2:]) for w in weights})


def test_every_presets_architecture_is_among_them():
    def architectures(names):
        return {read_config(name).shapes["target"]["model_type"] for name in names}

    lowered = *FAMILIES, *MTP_PRESETS, "kimi-k2"  # which is DeepSeek-V3 by another name
    assert architectures(lowered) == architectures(path.stem for path in PRESETS.glob("*.yaml"))


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_the_readers_see_a_pool_that_is_not_aliased_and_each_kind_of_sort():
    def step(kept, lost, a, b):
        return kept + 1, lost.sum(), jnp.argsort(a), jax.lax.top_k(b, 2)

    shapes = (jnp.ones(shape) for shape in ((3, 5), (5, 9), (4, 700), (6, 800)))
    traced = jax.jit(step, donate_argnums=(0, 1)).trace(*shapes)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert aliased(text) == [(3, 5)]
    assert sorted_widths(text) >= {700, 800}
