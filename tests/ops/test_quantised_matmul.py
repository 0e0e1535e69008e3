"""Which form a quantised matmul takes on each platform, and what XLA's forms cost."""

import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax

from eaglejax.cpu import matmul as cpu
from eaglejax.ops import dispatch
from eaglejax.ops.matmul import project, quantised_xla
from tests.pallas.cases import ON_GPU
from tests.pallas.lowered import H100, TPUS, mesh_of_one
from tests.pallas.packed_cases import FP8, Format, assert_product, inputs

pytestmark = [
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
    pytest.mark.skipif(ON_GPU, reason="a real card would stand for the one that is named"),
]
slow = partial(pytest.param, marks=pytest.mark.exhaustive)

A100, T4 = (jax.sharding.AbstractDevice(name, None, "gpu") for name in ("NVIDIA A100", "Tesla T4"))
SIGNS = {"kernel": "packed_product", "unpacked": "optimization_barrier"}


def lowered_form(device, weight, mesh=None, function=project):
    dispatch.warn_once.cache_clear()
    x = jax.ShapeDtypeStruct((5, weight.shape[1]), "bfloat16")
    with jax.sharding.use_abstract_mesh(mesh or mesh_of_one(device)):
        traced = jax.jit(lambda *operands: function(*operands)).trace(x, weight)
        platform = "tpu" if device.platform == "tpu" else "cuda"
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    return next((name for name, sign in SIGNS.items() if sign in text), "fused")


@pytest.mark.parametrize(
    ("device", "form", "expected"),
    [
        (H100, Format(zeros=True, order=True), "kernel"),
        (H100, Format(FP8, 64, 512, None), "fused"),
        (A100, Format(FP8, 64, 512, None), "kernel"),
        (A100, Format("int8", 64, 512, None), "fused"),
        (T4, Format(), "unpacked"),
        (TPUS["v5e"], Format(zeros=True, order=True), "kernel"),
        (TPUS["v5e"], Format("int8", group=None), "fused"),
        (TPUS["v5e"], Format(group=8), "unpacked"),
        slow(TPUS["v5e"], Format(group=None, zeros=True), "kernel"),
        slow(H100, Format("int8", group=32), "kernel"),
        slow(H100, Format("int8", 64, 512, None, zeros=True), "kernel"),
        slow(H100, Format("int8", inputs=200, group=None), "kernel"),
        slow(H100, Format(inputs=6, group=3), "unpacked"),
        slow(H100, Format("int8", 2**19, 2**12), "unpacked"),
        slow(T4, Format("int8", 64, 512, None), "unpacked"),
        slow(TPUS["v6e"], Format(FP8, group=None), "fused"),
    ],
    ids=lambda value: getattr(value, "device_kind", str(value)),
)
def test_each_device_lowers_its_form(caplog, device, form, expected):
    assert lowered_form(device, form.shapes()) == expected
    assert len(caplog.messages) == (expected == "unpacked")


def test_a_jax_without_triton_unpacks(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "eaglejax.pallas.matmul_triton", None)
    assert lowered_form(H100, Format(outputs=71).shapes()) == "unpacked"
    assert "lacks Pallas's Triton back end" in caplog.text


def test_on_a_mesh_the_kernel_runs_only_on_each_device():
    types = (jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.AbstractMesh((2,), ("model",), types, abstract_device=H100)
    rows = jax.NamedSharding(mesh, jax.P("model"))
    weight = jax.tree.map(lambda part: part.update(sharding=rows), Format().shapes())
    specs = {"in_specs": (jax.P(), rows.spec), "out_specs": jax.P(None, "model")}
    each = jax.shard_map(project, mesh=mesh, **specs, check_vma=False)
    assert lowered_form(H100, weight, mesh, each) == "kernel"
    assert lowered_form(H100, weight, mesh) == "unpacked"


@pytest.mark.parametrize(
    ("product", "form", "dtype"),
    [
        (quantised_xla.fused, Format(group=None, zeros=True, order=True), "float32"),
        (quantised_xla.unpacked_on_cpu, Format(zeros=True, order=True), "float32"),
        slow(quantised_xla.unpacked, Format(FP8, order=True), "float32"),
        slow(quantised_xla.fused, Format("int8", group=None, zeros=True), "bfloat16"),
        slow(quantised_xla.fused, Format(FP8, group=None, scales="bfloat16"), "float16"),
    ],
)
def test_xlas_forms_agree_with_numpy(product, form, dtype):
    (weight, matrix), x = form.random(), inputs(2, 3, form.inputs, dtype=dtype)
    assert_product(jax.jit(product, static_argnums=2)(x, weight, "float32"), x, matrix)


def chain(x, weights):
    for weight in weights:
        (x,) = project(x, weight)
    return x


def looped_chain(x, weights):
    return lax.while_loop(lambda x: x[0, 0] < 1, partial(chain, weights=weights), x)


@pytest.mark.parametrize(
    ("layers", "form"),
    [
        (chain, Format("int4", 520, 520, 40, zeros=True, order=True)),
        (looped_chain, Format("int4", 520, 520, 40, zeros=True, order=True)),
        slow(chain, Format("int8", 520, 520, None)),
        slow(looped_chain, Format(FP8, 520, 520, 40)),
    ],
)
def test_with_no_kernel_one_copy_is_alive(monkeypatch, layers, form):
    """No other test has these shapes, so none has traced them with the native kernel."""
    monkeypatch.setattr(cpu, "supports_quantised", lambda weights: False)
    x = jax.ShapeDtypeStruct((8, 520), "float32")
    memory = jax.jit(layers).lower(x, [form.shapes()] * 4).compile().memory_analysis()
    assert 1 <= memory.temp_size_in_bytes / (520 * 520 * 4) < 1.5


def test_gradients_reach_x_under_vmap():
    (weight, matrix), x = Format(zeros=True, order=True).random(), inputs(2, 3, 256)
    pull = inputs(3, 70)
    gradient = jax.jit(jax.vmap(jax.grad(lambda x, w: (project(x, w)[0] * pull).sum()), (0, None)))
    np.testing.assert_allclose(gradient(x, weight), [pull @ matrix] * 2, atol=1e-5)


@pytest.mark.exhaustive
def test_a_gradient_lowers_for_a_gpu_and_saves_no_copy():
    weight = Format(outputs=256).shapes()
    assert (
        lowered_form(H100, weight, function=jax.value_and_grad(lambda x, w: chain(x, [w]).sum()))
        == "kernel"
    )
    x = jax.ShapeDtypeStruct((5, 256), "float32")
    saved = jax.eval_shape(lambda x, w: jax.vjp(partial(chain, weights=[w]), x)[1], x, weight)
    assert (256, 256) not in [part.shape for part in jax.tree.leaves(saved)]
