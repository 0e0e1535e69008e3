"""Which back end `auto` picks, what it logs, and what an explicit choice refuses."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import pytest

from eaglejax.cpu import native
from eaglejax.errors import EaglejaxError
from eaglejax.ops.attention import backends, paged_attention, xla
from eaglejax.pallas.attention import mosaic, tpu, triton
from tests.pallas.cases import abstract_arguments


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.delitem(sys.modules, "eaglejax.pallas.attention.triton")
    monkeypatch.delattr("jax.experimental.pallas.triton")
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)


def choose(backend, platform, **shapes):
    return backends.choose(backend, platform, *abstract_arguments(**shapes))


def install_card(monkeypatch, name, capability):
    card = SimpleNamespace(device_kind=name, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [card])


def assert_falls_back(caplog, platform, cause, **shapes):
    assert choose("auto", platform, **shapes) is choose("auto", platform, **shapes) is xla.attend
    [message] = caplog.messages
    assert cause in message
    with pytest.raises(EaglejaxError, match=cause):
        choose(backends.PLATFORM_KERNELS[platform][-1], platform, **shapes)


def test_auto_picks_the_kernel_of_the_device(monkeypatch, caplog):
    install_card(monkeypatch, "NVIDIA B200", "10.0")
    assert choose("auto", "tpu") is tpu.attend
    assert choose("auto", "cuda") is triton.attend
    assert not caplog.messages


def test_a_cpu_uses_its_native_kernel_if_it_has_one(monkeypatch):
    monkeypatch.setattr(native, "available", lambda: True)
    assert choose("auto", "cpu") is not xla.attend
    monkeypatch.setattr(native, "available", lambda: False)
    assert choose("auto", "cpu") is xla.attend


@pytest.mark.parametrize(
    ("platform", "shapes", "cause"),
    [
        ("tpu", {"head_size": 80}, "head size 80"),
        ("tpu", {"page_size": 4}, "page size 4"),
        ("tpu", {"page_size": 2048}, "page size 2048"),
        ("tpu", {"max_pages": 2**16}, "more than 32768 pages"),
        ("tpu", {"dtype": "float16"}, "float16"),
        ("cuda", {"head_size": 96}, "head size 96"),
        ("cuda", {"head_size": 8}, "head size 8"),
    ],
)
def test_an_odd_shape_falls_back(caplog, platform, shapes, cause):
    assert_falls_back(caplog, platform, cause, **shapes)


def test_a_t4_falls_back(monkeypatch, caplog):
    install_card(monkeypatch, "Tesla T4", "7.5")
    assert_falls_back(caplog, "cuda", "Tesla T4")


def test_hopper_prefers_mosaic_and_leaves_the_rest_to_triton(monkeypatch, caplog):
    install_card(monkeypatch, "NVIDIA H200", "9.0")
    assert choose("auto", "cuda") is mosaic.attend
    assert choose("gpu", "cuda") is choose(backends.WITHOUT_MOSAIC, "cuda") is triton.attend
    for shapes in {"dtype": "float16"}, {"head_size": 512}, {"page_size": 8}:
        assert choose("auto", "cuda", **shapes) is triton.attend
    assert not caplog.messages


@pytest.mark.usefixtures("no_triton")
def test_without_triton_mosaic_serves_hopper(monkeypatch, caplog):
    install_card(monkeypatch, "NVIDIA H200", "9.0")
    assert choose("auto", "cuda") is mosaic.attend
    assert not caplog.messages


@pytest.mark.usefixtures("no_triton")
@pytest.mark.parametrize(
    ("card", "shapes", "cause"),
    [
        (("NVIDIA A100", "8.0"), {}, "A100 is not a Hopper"),
        (("NVIDIA B200", "10.0"), {}, "B200 is not a Hopper"),
        (("NVIDIA H200", "9.0"), {"dtype": "float32"}, "float32, not bfloat16"),
        (("NVIDIA H200", "9.0"), {"head_size": 512}, "head size 512"),
        (("NVIDIA H200", "9.0"), {"page_size": 8}, "page size 8"),
        (("NVIDIA H200", "9.0"), {"page_size": 48}, "page size 48"),
        (("NVIDIA H200", "9.0"), {"page_size": 2048}, "page size 2048"),
    ],
)
def test_without_triton_xla_serves_what_mosaic_cannot(monkeypatch, caplog, card, shapes, cause):
    install_card(monkeypatch, *card)
    assert_falls_back(caplog, "cuda", "triton", **shapes)
    assert cause in caplog.text
    with pytest.raises(EaglejaxError, match=cause):
        choose("mosaic", "cuda", **shapes)


@pytest.mark.parametrize(("platform", "version"), [("cpu", (0, 11, 2)), ("rocm", (0, 12, 1))])
def test_mosaic_needs_its_card_or_its_interpreter(monkeypatch, platform, version):
    monkeypatch.setattr(jax, "__version_info__", version)
    with pytest.raises(EaglejaxError, match="needs a Hopper GPU, or a CPU and the interpreter"):
        choose("mosaic", platform)


def test_the_choice_follows_the_platform_being_lowered_for():
    attend = jax.jit(partial(paged_attention, scale=0.1, backend="tpu"))
    traced = attend.trace(*abstract_arguments(head_size=80, kv_heads=1))
    assert "custom_call" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    with pytest.raises(EaglejaxError, match="head size 80"):
        traced.lower(lowering_platforms=("tpu",))


def test_a_misspelt_backend_names_the_nearest():
    with pytest.raises(EaglejaxError, match="did you mean 'xla'"):
        paged_attention.trace(*abstract_arguments(), scale=0.1, backend="xal")


def test_importing_loads_no_kernel_and_starts_no_back_end():
    script = """
import sys, eaglejax.pallas.attention
from jax._src import xla_bridge
assert "jax.experimental.pallas" not in sys.modules and not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
