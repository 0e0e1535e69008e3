"""Whole engines, cold and warm."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import eaglejax
from eaglejax import SamplingParams
from eaglejax.cli.main import run
from eaglejax.config import SpeculativeConfig
from eaglejax.cpu import native
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.utils.system import cache_dir
from tests import oracle
from tests.compile.starting import PROMPT
from tests.engine.engines import outputs
from tests.tiny import tiny_head, tiny_target

SAMPLED = SamplingParams(temperature=0.5, seed=1, max_tokens=8)
AUX = {"aux_layers": (0, 1)}


@pytest.fixture(scope="module")
def targets():
    return [tiny_target(seed, layers=1) for seed in (0, 5)]


@pytest.fixture(scope="module")
def starts(targets, tmp_path_factory):
    """Two processes. The second has other weights, in another folder, and the same caches."""
    root, reports = tmp_path_factory.mktemp("starts"), []
    if native.available() and (cache_dir() / "kernels").exists():
        shutil.copytree(cache_dir() / "kernels", root / "ours/kernels")
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"EAGLEJAX_CACHE_DIR": str(root / "ours"), "JAX_PLATFORMS": "cpu"}
    for name, target in zip(("base", "tuned"), targets, strict=True):
        eaglejax.save(target, root / name / "target")
        eaglejax.save(tiny_head(target, **AUX), root / name / "head")
        command = [sys.executable, "-m", "tests.compile.starting", root / name, root / "jax", name]
        done = subprocess.run(
            command, env=environment, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE
        )
        assert done.returncode == 0
        reports.append(json.loads(done.stdout))
    return reports


def test_a_second_start_with_new_weights_neither_compiles_nor_traces(starts, targets):
    cold, warm = (start["engine"] for start in starts)
    assert cold["compiled"] > 0 < cold["traced"]
    assert warm["compiled"] == warm["traced"] == 0
    expected = [oracle.decode(target, PROMPT, SAMPLED) for target in targets]
    assert [cold["result"], warm["result"]] == expected
    assert expected[0] != expected[1]


def test_generate_in_a_users_jit_hits_jaxs_cache_whose_settings_stand(starts):
    cold, warm = (start["generate"] for start in starts)
    assert (cold["jax_hits"], cold["jax_misses"]) == (0, 1)
    assert (warm["jax_hits"], warm["jax_misses"]) == (1, 0)
    assert [start["changed"] for start in starts] == [[], []]


def test_programs_load_onto_their_own_devices_even_if_jaxs_cache_had_them(starts):
    cold, warm = (start["devices"] for start in starts)
    first, last = pytest.approx([0.4, 0.3]), pytest.approx([0.2, 0.1])
    whole = pytest.approx([0.4, 0.3, 0.2, 0.1])
    assert cold["result"] == [{"3": whole}, {"2": first, "3": last}, {"3": first, "1": last}]
    assert (warm["result"], warm["compiled"]) == (cold["result"], 0)


@pytest.mark.exhaustive
def test_in_one_folder_each_head_and_shape_starts_cold_and_then_warm(targets, caplog, capsys):
    target = targets[0]

    def start(width=32, aux_layers=(0, 1), depth=3, page=4):
        """The answer and the head's last state; and the regions that missed, and why."""
        head = tiny_head(target, width=width, aux_layers=aux_layers)
        args = EngineArgs(
            max_model_len=16, max_num_seqs=1, max_num_batched_tokens=4, block_size=page
        )
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "eaglejax.compile"):
            loaded = LoadedModels(target, head, SpeculativeConfig(num_speculative_tokens=depth))
            engine = Engine(loaded, args)
            (out,) = outputs(engine, [PROMPT], SAMPLED)
        missed = {record.args[0]: record.getMessage() for record in caplog.records[::-1]}
        return (out, engine.runner.state.drafter_state.tolist()), missed

    changes = {
        "hidden_size (32 -> 64)": {"width": 64},
        "aux_layers ((0, 1) -> (1, 0))": {"aux_layers": (1, 0)},
        "depth (3 -> 2)": {"depth": 2},
        "page_size (4 -> 8)": {"page": 8},
    }
    base, cold = start()[0], []
    for reason, change in changes.items():
        result, missed = start(**change)
        assert reason in missed["propose"]
        assert reason in missed["verify"]
        assert result[0].token_ids == oracle.decode(target, PROMPT, SAMPLED)
        cold.append((result, {}))
    assert [start(**change) for change in ({}, *changes.values())] == [(base, {}), *cold]
    assert run(["cache"]) == 0
    assert "1 x 32 float32  1 x 64 float32" in capsys.readouterr().out
