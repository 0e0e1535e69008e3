"""Time eaglejax, llama.cpp and transformers in turn, on the same prompts, weights and threads.

    make .venv/.dev-installed .venv-peers/.installed
    .venv/bin/python -m benchmarks.peers --prompts FILE --every 4 --chart docs/peers.png

Greedy, at batch 1, up to 128 new tokens, after warm-up and with no prefix cache. The time includes
processing the prompt. Prints a Markdown table.
"""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import typer

from benchmarks.peers_decoders import MAX_TOKENS, LlamaCpp, Transformers, eaglejax_answer
from benchmarks.peers_report import REFERENCE, Race, draw_chart, table
from benchmarks.serving import load_prompts
from eaglejax.cli.flags import ModelFlags, with_flag_groups
from eaglejax.cpu.native import thread_count
from eaglejax.measure.bench import Rivals, sized_for
from eaglejax.models.hub import model_folder
from eaglejax.progress import progress_bar

LLAMA_CPP_DRAFTS, TRANSFORMERS_DRAFTS = 3, 10


def our_decoders(pair, options, context):
    rivals = Rivals(pair, sized_for(options, pair, [context]))
    rivals.warm_up()
    return {
        "eaglejax, speculative": partial(eaglejax_answer, rivals.speculative),
        "eaglejax, plain": partial(eaglejax_answer, rivals.plain),
    }


def peer_decoders(python, folder, threads, context, stop):
    decoders = {}
    for precision in ("F16", "BF16", "Q8_0"):
        llama = LlamaCpp(python, folder, precision, threads, context)
        decoders[f"llama.cpp {precision}"] = plain = partial(llama.answer, stop=stop)
        if precision != "Q8_0":
            decoders[f"llama.cpp {precision}, lookup"] = partial(plain, drafts=LLAMA_CPP_DRAFTS)
    reference = Transformers(folder, threads)
    decoders[REFERENCE] = plain = partial(reference.answer, stop=stop)
    decoders[f"{REFERENCE}, lookup"] = partial(plain, drafts=TRANSFORMERS_DRAFTS)
    print(f"{llama.build}; {reference.build}; JAX {jax.__version__}; {threads} threads")
    return decoders


def seconds_to_read(weights, threads):
    """A rough floor for a plain step, which reads every weight: NumPy can be a little slower."""
    shares = np.array_split(weights, threads)
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(np.max, shares))
        return time.perf_counter() - started


@with_flag_groups
def main(
    model_flags: ModelFlags,
    prompts: list[Path] | None = None,
    every: int = 1,
    chart: Path | None = None,
    llama_cpp_python: Path = Path(".venv-peers/bin/python"),
):
    if not llama_cpp_python.exists():
        raise SystemExit(f"there is no {llama_cpp_python}: run `make .venv-peers/.installed`")
    pair, options = model_flags.load(enable_prefix_caching=False)
    sets = {path.stem: load_prompts(pair, [path], every) for path in prompts or ()}
    sets = sets or {"built-in": load_prompts(pair, [], every)}
    labelled = [(name, list(prompt.token_ids)) for name, each in sets.items() for prompt in each]
    context, threads = max(len(ids) for _, ids in labelled) + MAX_TOKENS, thread_count()
    folder, stop = model_folder(model_flags.arguments()["model"]), pair.target.config.eos_token_ids
    decoders = our_decoders(pair, options, context)
    decoders |= peer_decoders(llama_cpp_python, folder, threads, context, list(stop))
    arrays = jax.tree.leaves(pair.target)
    weights = np.concatenate([np.asarray(array).ravel().view(np.uint8) for array in arrays])

    races, readings, rng = [], [], random.Random(0)
    with progress_bar() as bar:
        for name, ids in bar.track([labelled[0], *labelled], description="Prompts"):
            order = rng.sample(list(decoders), len(decoders))
            answers = {decoder: decoders[decoder](ids) for decoder in order}
            races.append(Race(name, len(ids), {decoder: answers[decoder] for decoder in decoders}))
            readings.append(seconds_to_read(weights, threads))
    _warm_up, *races = races
    print(table(races))
    reading = statistics.median(readings)
    print(f"Reading the {weights.nbytes / 1e6:.0f} MB of weights once: {reading * 1e3:.1f} ms")
    if chart:
        draw_chart(races, reading, chart)


if __name__ == "__main__":
    typer.run(main)
