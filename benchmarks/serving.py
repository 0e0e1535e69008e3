"""Compare served with in-process throughput. They take turns, so that noise hits both.

    python -m benchmarks.serving --prompts FILE --every 4

The server has its own process, and streams text to clients in this one. A timed run is one prompt
for each client, all sent at once; greedy, with the prefix cache off. Exits with 1 below the target.
"""

import statistics
from itertools import cycle, islice
from pathlib import Path

import typer

from benchmarks.server_process import ServerProcess
from eaglejax.cli.flags import ModelFlags, with_flag_groups
from eaglejax.cli.prompt_files import read_records
from eaglejax.engine.engine import Engine
from eaglejax.engine.params import SamplingParams
from eaglejax.measure.prompts import built_in_prompts
from eaglejax.measure.runs import timed_run
from eaglejax.serve.bench import timed_calls
from eaglejax.serve.client import Endpoint

TARGET = 0.95


def load_prompts(loaded, files, every):
    records = [record for path in files or () for record in read_records(path)[::every]]
    return [record.prompt(loaded) for record in records] or built_in_prompts(loaded)[::every]


def time_ratio(engine, endpoint, prompts, params, clients, pairs):
    """Print and return the ratio of served to in-process throughput."""

    def in_process(batch):
        run = timed_run(engine, batch, params)
        return run.tokens, run.seconds, sum(len(r.output.accepted) + 1 for r in run.requests)

    def served(batch):
        sent = [{"prompt_token_ids": prompt.token_ids} for prompt in batch]
        answers, seconds = timed_calls(endpoint, sent, params, clients)
        tokens = sum(len(answer.token_ids) for answer in answers)
        return tokens, seconds, sum(answer.rounds + 1 for answer in answers)

    supply, runs = cycle(prompts), {in_process: [], served: []}
    for index in range(-1, pairs):  # the first pair lets both engines settle on their trees
        batch = list(islice(supply, clients))
        for way in list(runs)[:: 1 if index % 2 else -1]:
            runs[way].append(way(batch))
    ours, theirs = runs[in_process][1:], runs[served][1:]
    ratio = speed(theirs) / speed(ours)
    each = [speed([there]) / speed([here]) for here, there in zip(ours, theirs, strict=True)]
    print(
        f"{clients} at once, {pairs} pairs: {speed(ours):.1f} tokens/s in process, "
        f"{speed(theirs):.1f} served: {ratio:.3f}x "
        f"(pairs from {min(each):.2f} to {max(each):.2f}, median {statistics.median(each):.3f}; "
        f"{tokens_per_pass(ours):.2f} and {tokens_per_pass(theirs):.2f} tokens a pass)",
        flush=True,
    )
    return ratio


def speed(runs):
    tokens, seconds, _ = map(sum, zip(*runs, strict=True))
    return tokens / seconds


def tokens_per_pass(runs):
    """Return the tokens per forward pass, which shows whether both engines chose like trees."""
    tokens, _, passes = map(sum, zip(*runs, strict=True))
    return tokens / passes


@with_flag_groups
def main(
    model_flags: ModelFlags,
    prompts: list[Path] | None = None,
    every: int = 1,
    clients: list[int] = (1, 16),
    least_pairs: int = 5,
    max_tokens: int = 128,
):
    """Compare served with in-process throughput, with enough pairs of runs to use every prompt."""
    settings = {"enable_prefix_caching": False} | model_flags.arguments()
    loaded, args = model_flags.load(**settings)
    read, engine = load_prompts(loaded, prompts, every), Engine(loaded, args)
    engine.warm_up()
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    with ServerProcess(settings) as server:
        endpoint, ratios = Endpoint(server.address), []
        for count in clients:
            pairs = max(least_pairs, -(-len(read) // count))
            ratios.append(time_ratio(engine, endpoint, read, params, count, pairs))
    if min(ratios) < TARGET:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
