"""`make accelerator-check` at its rehearsal's size. `REHEARSE=1` runs the steps that this omits."""

import json
import logging
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from benchmarks.device import callers, layers, matmul, sampling, step
from benchmarks.device.__main__ import steps_named
from benchmarks.device.callers import kernels_in, random_llm
from benchmarks.device.report import section
from benchmarks.device.sizes import Format, Sizes, tiny_preset
from eaglejax import EaglejaxError

pytestmark = pytest.mark.cpu_only  # the rehearsal's trees are a CPU's


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    return replace(Sizes.rehearsal(tmp_path_factory.mktemp("presets")), nodes=(8,))


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.json"


@pytest.fixture
def rehearse(sizes, report):
    """`rehearse(step, *columns)` runs a step, and gives those columns of its saved rows."""

    def run(name, *columns):
        step.run_step(name, sizes, report, "abc123")
        results = json.loads(report.read_text())[name]
        assert results["finished"]
        return [tuple(row.get(column) for column in columns) for row in results["rows"]]

    return run


@pytest.fixture
def fake_step(monkeypatch):
    def install(measure):
        modules = SimpleNamespace(import_module=lambda name: SimpleNamespace(measure=measure))
        monkeypatch.setattr(step, "importlib", modules)

    return install


def test_rounds_are_timed_with_each_drafter_and_free_their_arrays(rehearse):
    before = {id(array) for array in jax.live_arrays()}
    rows = rehearse("rounds:llm", "Drafter", "Nodes", "Depth", "Target, ms")
    assert rows == [("None", 1, 0, None), ("eagle3", 8, 4, None), ("dflash", 8, 7, None)]
    assert not [each for each in jax.live_arrays() if each.ndim > 1 and id(each) not in before]


def test_a_format_reaches_the_weights(rehearse):
    (plain, held), (tree, _) = rehearse("formats:4bit", "Nodes", "Weights held, MB")
    assert (plain, tree) == (1, 8)
    # Embedding and output layer stay bfloat16. The layer's 19,456 other weights take half a byte.
    tables, layer = 2 * 256 * 32 * 2, 32 * (4 * 128 + 3 * 32)
    assert tables + layer / 2 < held * 1e6 < tables + layer


@pytest.mark.exhaustive
def test_a_kind_of_layer_is_timed_beside_the_bytes_that_it_reads(rehearse):
    rows = rehearse("layers:recurrent", "Batch", "Nodes", "Read, MB", "Prompt")
    assert [row[:2] for row in rows] == [(1, 1), (2, 1), (None, None), (1, 8)]
    assert rows[2][3] == 40
    state = 2 * 128 * 128 * 4 + 3 * 4 * 128 * 4  # read and written for each sequence
    assert rows[1][2] - rows[0][2] == pytest.approx(2 * state / 1e6, abs=0.01)


def test_a_model_too_large_for_the_device_loses_layers():
    h100, v6e = int(0.94 * 79 * 2**30), 31 * 2**30
    assert layers.layers_that_fit("qwen3-30b-a3b", Format(), h100) == 48
    # A layer takes 1.246 GB, and the two tables as much again.
    assert layers.layers_that_fit("qwen3-30b-a3b", Format(), v6e) == 20


def test_the_crowd_and_the_long_prompt_are_served(rehearse):
    works = ["`warm_up`", "3 requests of 8 + 8 tokens", "A prompt of 40 tokens"]
    assert rehearse("throughput:defaults", "Work") == [(work,) for work in works]


def test_wrong_products_fail_the_check_and_right_ones_do_not(rehearse, monkeypatch):
    monkeypatch.setattr(matmul, "PACKED_FORMATS", ("12bit",))
    monkeypatch.setattr(matmul, "PASSES", 1)
    assert rehearse("matmul", "Format", "Largest difference, %") == [("12bit", 0)]

    def swapped(sizes, name, layer=matmul._layer):
        stored, packed = layer(sizes, name)
        return [group[::-1] for group in stored], packed

    monkeypatch.setattr(matmul, "_layer", swapped)
    with pytest.raises(SystemExit, match="wrong"):
        rehearse("matmul")


def test_each_sampler_is_timed_at_each_batch_size(rehearse):
    rows = rehearse("samplers", "Batch", "Sampling")
    assert {(1, "Greedy"), (2, "Top-p 0.95"), (2, "Temperature 1, `logprobs=5`")} < set(rows)


def test_wrong_samples_fail_the_check_and_right_ones_do_not(rehearse, report, monkeypatch):
    generate, calls = sampling._from_generate, iter(range(1000))

    def faulty(loaded, nodes, sizes, settings, seed):
        if nodes > 1:
            return generate(loaded, nodes, sizes, settings, seed)
        return [next(calls) if "top_k" in settings else 1065358331] * sizes.sampled_tokens

    monkeypatch.setattr(sampling, "_from_generate", faulty)
    with pytest.raises(SystemExit, match="wrong"):
        rehearse("sampling")
    columns = "Outside the vocabulary", "Not repeated", "Equal to plain decoding"
    rows = json.loads(report.read_text())["sampling"]["rows"]
    found = [tuple(row[column] for column in columns) for row in rows]
    assert found[:2] == [(144, 0, "NO"), (0, 96, "NO: 3 of 3 differ")]
    assert found[2:] == [(0, 0, "yes")] * 6


@pytest.mark.parametrize(
    ("name", "method"),
    [pytest.param("mistral-7b", None, marks=pytest.mark.exhaustive), ("glm-4.5-air", "mtp")],
)
def test_another_preset_is_timed_with_its_own_drafter(tmp_path, name, method):
    with random_llm(tiny_preset(name, tmp_path), drafts=True) as llm:
        assert (llm.loaded.head and llm.loaded.head.config.method) == method
        assert llm.round(32, requests=1, prompt=2, rounds=4).tree == llm.loaded.trees[-1]
    with pytest.raises(EaglejaxError, match="closed"):
        llm.llm.warm_up()


def test_a_round_is_the_time_between_decoding_steps(sizes, monkeypatch):
    ticks = iter(range(10**6))  # the clock is read before and after each dispatch
    monkeypatch.setattr(callers, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    with random_llm(sizes.large, drafts=False) as llm:
        assert llm.round(1, requests=1, prompt=2, rounds=4)[:2] == (2, 1)


def test_kernels_are_named_with_their_back_ends():
    hlo = """
      %a = f32[8] custom-call(%x), custom_call_target="mosaic_gpu_v2", metadata={op_name="jit(f)/jit(g)/attend/mpmd_map"}
      %b = f32[8] custom-call(%a), custom_call_target="__gpu$xla.gpu.triton", metadata={op_name="jit(f)/attend/pallas_call"}
      %c = f32[8] custom-call(%b), custom_call_target="__cublas$lt$matmul", metadata={op_name="jit(f)/dot_general"}
      %d = f32[8] fusion(%c), kind=kLoop, calls=%e, metadata={op_name="jit(f)/norm/mul"}
    """  # noqa: E501
    assert kernels_in(hlo) == {"attend (Mosaic GPU)", "attend (Triton)", "cublas$lt$matmul"}


@pytest.mark.parametrize(
    ("card", "preset", "is_shown"),
    [
        ("NVIDIA H100 80GB HBM3", "qwen3-8b", True),
        ("NVIDIA H100 80GB HBM3", "llama-3.1-8b", False),
        ("NVIDIA H200", "qwen3-8b", False),
    ],
)
def test_targets_are_shown_only_where_they_apply(
    report, fake_step, monkeypatch, capsys, card, preset, is_shown
):
    client = SimpleNamespace(platform_version="cuda")
    device = SimpleNamespace(platform="gpu", device_kind=card, client=client)
    monkeypatch.setattr(step, "jax", SimpleNamespace(devices=lambda: [device], __version__="0"))
    fake_step(lambda sizes: [{"ms": 5.5, "Target, ms": 5.2}])
    step.run_step("rounds", Sizes.of(preset), report, "abc123")
    assert ("| 5.50 | 5.20 |\n" if is_shown else "| 5.50 |\n") in capsys.readouterr().out


def test_a_step_that_fails_keeps_its_rows_and_warnings_and_the_other_steps(report, fake_step):
    def measure(sizes, case):
        logging.getLogger("eaglejax.ops").warning("%s runs in plain XLA", case)
        yield {"ms": 1.5}
        raise MemoryError("full")

    fake_step(measure)
    report.write_text('{"host": {"finished": true}}')
    with pytest.raises(MemoryError):
        step.run_step("formats:fp8", Sizes(is_rehearsal=True), report, "abc123")
    saved = json.loads(report.read_text())
    assert saved["host"] == {"finished": True}
    assert section("formats:fp8", saved["formats:fp8"]).endswith(
        "| 1.50 |\n\nWarning: fp8 runs in plain XLA\n\nNot finished: MemoryError: full\n"
    )


def test_a_steps_name_stands_for_all_its_cases():
    assert steps_named("rounds") == ["rounds:llm", "rounds:generate"]
    assert steps_named("formats:fp8") == ["formats:fp8"]
    assert steps_named("format") == []


def test_a_cpu_is_not_reported_as_an_accelerator(tmp_path):
    with pytest.raises(SystemExit, match="no TPU or GPU"):
        step.run_step("bandwidth", Sizes(), tmp_path / "report.json", "abc123")
    assert not list(tmp_path.iterdir())
