"""Measure what a tree costs a model with recurrent layers, in time and memory, on random weights.

python -m benchmarks.recurrent
"""

import statistics
import time
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import typer

from eaglejax import SamplingParams
from eaglejax.checkpoint.weights import abstract
from eaglejax.config import SpeculativeConfig, TreeShape
from eaglejax.decode.state import Models
from eaglejax.draft.base import Drafter
from eaglejax.draft.tree import ROOT, DraftCandidates
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.batch import Batch
from eaglejax.engine.engine import Engine
from eaglejax.engine.inputs import Size
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.steps import VERIFY
from eaglejax.engine.weights import prepack_weights, runs_natively
from eaglejax.measure.shapes import abstract_models, randomised
from eaglejax.models.target import Target
from eaglejax.progress import progress_bar

PROMPT, NEW = 128, 49
# Three draft tokens are right, and lie between two wrong ones, so that the commit does full work.
PARENTS, DEPTHS, IS_WRONG = np.array([[ROOT, ROOT, 1, 1, 3], [0, 0, 1, 1, 2], [1, 0, 1, 0, 0]])
SIX_NODES = SpeculativeConfig(num_speculative_tokens=3, eagle_topk=2, num_draft_tokens=6)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OracleDrafter(Drafter):
    """Drafts from the known answer, at no cost."""

    token_ids: jax.Array

    def propose(self, target, inputs, pages, pools):
        tokens = self.token_ids[inputs.lengths[:, None] + DEPTHS] ^ IS_WRONG
        parents = jnp.broadcast_to(PARENTS, tokens.shape)
        return DraftCandidates(tokens, parents, jnp.zeros(tokens.shape)), pools


@dataclass(frozen=True)
class OracleModels(LoadedModels):
    token_ids: tuple[int, ...] = ()

    @property
    def models(self) -> Models:
        return Models(self.target, OracleDrafter(jnp.array(self.token_ids)))


def answer(engine: Engine, prompt: list[int]) -> tuple[list[int], float, int]:
    """Decode a prompt. Return the tokens, a round's median seconds, and the number of rounds."""
    params = SamplingParams(temperature=0, max_tokens=NEW, ignore_eos=True)
    tokens, times = [], []
    for delta in Batch(engine, [Prompt(prompt)], params).rounds():
        tokens += delta.token_ids
        times.append(time.perf_counter())
    engine.settle()
    return tokens, float(np.median(np.diff(times))), len(times) - 1


def time_tree_pass(target: Target, turns: int) -> None:
    if runs_natively(target):
        prepack_weights(target)
    prompt = np.random.default_rng(0).integers(0, target.config.vocab_size, PROMPT).tolist()
    args = EngineArgs(max_model_len=1024)
    plain = Engine(LoadedModels(target), args)
    tokens, _, _ = answer(plain, prompt)
    tree = Engine(OracleModels(target, None, SIX_NODES, token_ids=(*prompt, *tokens)), args)
    found, _, rounds = answer(tree, prompt)
    print(f"Plain decoding's tokens: {found == tokens}; {(NEW - 1) / rounds:.1f} a round")
    with progress_bar() as bar:
        seconds = [
            [answer(engine, prompt)[1] for engine in (plain, tree)]
            for _ in bar.track(range(turns), description="Timing")
        ]
    step, whole = np.median(seconds, axis=0) * 1e3
    ratios = sorted(six / one for one, six in seconds)
    print(
        f"A plain step: {step:.1f} ms. A 6-node pass: {whole:.1f} ms, or "
        f"{statistics.median(ratios):.2f} plain steps ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


def measure_tree_memory(target: Target, nodes: int = 32) -> float:
    """Return a verify step's temporary memory, in recurrent states, for those layers alone."""
    layers = tuple(layer for layer in target.config.layers if layer.recurrent)
    config = replace(target.config, layers=layers, vocab_size=128)
    shapes = abstract(partial(Target, config))
    bare = randomised(jax.tree.map(lambda weight: weight.update(dtype=jnp.bfloat16), shapes))
    chain = SpeculativeConfig(method="ngram", num_speculative_tokens=nodes - 1)
    engine = Engine(LoadedModels(bare, None, chain), EngineArgs(max_model_len=1024))
    assert engine.loaded.trees == (TreeShape(nodes - 1, 1, nodes),)  # its parents are data
    state = sum(spec.bytes_per_sequence for spec in bare.kv_specs)
    wanted = VERIFY, Size(tokens=nodes)
    (job,) = (job for job in engine.runner.compile_jobs() if job.args[:2] == wanted)
    held = job().memory_analysis().temp_size_in_bytes
    print(
        f"A state: {state / 2**20:.1f} MiB. A step of {nodes} nodes: {held / 2**20:.1f} MiB more, "
        f"or {held / state:.2f} copies"
    )
    return held / state


def main(preset: str = "qwen3.5-0.8b", turns: int = 7):
    target = abstract_models(preset, None, "auto").target
    if any(layer.recurrent for layer in target.config.layers):  # another can serve as a control
        measure_tree_memory(target)
    time_tree_pass(randomised(target), turns)


if __name__ == "__main__":
    typer.run(main)
