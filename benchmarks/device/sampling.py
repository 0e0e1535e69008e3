"""Check that seeded sampling of one request is repeatable, which a CUDA graph can get wrong.

It decodes plainly, at real shapes. Each run must give the first one's tokens, and the engine's
first run has no loops in its graphs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import eaglejax
from benchmarks.device.harness import STEPS, TURNS, random_models
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.batch import Batch
from eaglejax.engine.engine import Engine
from eaglejax.engine.programs import Programs
from eaglejax.engine.prompts import Prompt

PROMPT, NEW_TOKENS = [1], 5 * STEPS  # one token, so that every step has one row
SETTINGS: dict[str, dict[str, Any]] = {
    "Temperature 1": {"temperature": 1.0},
    "Temperature 0.6, top-p 0.95, top-k 20": {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
}


def measure(sizes: Sizes) -> Iterator[Row]:
    loaded = random_models(sizes.small).plain()
    engine = Engine(loaded, EngineArgs(max_model_len=2 * NEW_TOKENS, enable_prefix_caching=False))
    runner = engine.runner
    usual = runner.programs
    without_loops = Programs(loaded.models, replace(runner.settings, graph_loops=False))

    def from_engine(run: int, settings: dict[str, Any]) -> list[int]:
        runner.programs = usual if run else without_loops
        params = eaglejax.SamplingParams(seed=0, max_tokens=NEW_TOKENS, ignore_eos=True, **settings)
        (result,) = Batch(engine, [Prompt(PROMPT)], params).results()
        return result.outputs[0].token_ids

    def from_generate(run: int, settings: dict[str, Any]) -> list[int]:
        fixed = {"key": jax.random.key(0), "max_new_tokens": NEW_TOKENS, "eos_token_ids": ()}
        out = eaglejax.generate(loaded.target, None, [PROMPT], [1], **fixed, **settings)
        return out.tokens[0].tolist()

    differences = 0
    for caller, decode in {"The engine": from_engine, "`generate`": from_generate}.items():
        has_loops = decode is from_engine and runner.settings.graph_loops
        for name, settings in SETTINGS.items():
            first, *later = (decode(run, settings) for run in range(1 + TURNS))
            differences += (different := int(np.not_equal(first, later).sum()))
            yield {
                "Caller": caller,
                "Sampling": name,
                "Loops in the graph": "Yes" if has_loops else "No",
                "Tokens": int(np.size(later)),
                "Different": different,
            }
    if differences:
        raise SystemExit("Runs with one seed gave different tokens.")
