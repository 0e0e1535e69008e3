"""Soak-test one server with many clients, some of them bad. Exits with 1 on any fault.

    python -m benchmarks.soak --prompts FILE --every 2    # over HTTP; or add --protocol grpc

The pool is so small that requests must be preempted, and too few preemptions are a fault.
Afterwards each case is decoded alone, with no speculation, to check the answers against.
"""

import copy
import json
import math
import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import chain, cycle
from pathlib import Path
from typing import Literal

import psutil
import typer

from benchmarks.server_process import ServerProcess
from benchmarks.serving import load_prompts
from benchmarks.soak_clients import CONSTRAINED, Case, GrpcSoakClient, Tally
from benchmarks.soak_http import MODEL, HttpSoakClient
from benchmarks.structured import load_tasks
from eaglejax.cli.flags import ModelFlags, with_flag_groups
from eaglejax.config import MAX_TREE_SIZE
from eaglejax.engine.engine import Engine
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.measure.bench import sized_for_one
from eaglejax.measure.equality import compare
from eaglejax.measure.runs import timed_run

LONGEST_ANSWER = 96
PAGE_TOKENS = 16
POOL_SEQUENCES = 8  # of average length, unless --num-blocks is given: far fewer than the clients
PREEMPTIONS_A_MINUTE = 10  # at least
FLAT = 0.02  # the most that memory may grow from the second quarter of the soak to the last
REQUEST_LINE = re.compile(r"^\S+ INFO \S+ \w+ /\S+ \w+ seconds=.*\n", re.MULTILINE)
OTHER_CONSTRAINTS = [
    ("json_object", True),
    ("regex", r"The answer is \d{1,4}, because [a-z ]{20,200}\."),
    ("choice", ("I can help with that.", "I cannot help with that.", "Please say more.")),
    ("grammar", 'start: item item item\nitem: "- " /[A-Za-z ,]{5,80}/ "\\n"'),
]


def make_cases(prompts):
    rng = random.Random(0)
    schemas = (("json", json.dumps(schema)) for _, schema in load_tasks())
    constraints = cycle(chain.from_iterable(zip(schemas, cycle(OTHER_CONSTRAINTS))))
    return [
        Case(
            tuple(prompt.token_ids),
            max_tokens=rng.randint(8, LONGEST_ANSWER),
            temperature=rng.choice([0, 0.75]),
            top_k=rng.choice([0, 40]),
            seed=seed,
            n=rng.choice([1, 1, 1, 2]),
            constraint=None if seed % round(1 / CONSTRAINED) else next(constraints),
        )
        for seed, prompt in enumerate(prompts)
    ]


def small_pool(cases, page_tokens):
    """Return the pool's size in pages. Every case must fit alone, or its answer is cut short."""
    lengths = [len(case.token_ids) + case.max_tokens for case in cases]
    tokens = max(POOL_SEQUENCES * statistics.fmean(lengths), max(lengths) + 2 * MAX_TREE_SIZE)
    return math.ceil(tokens / page_tokens)


def soak(server, protocol, cases, clients, seconds):
    """Run the clients. Return their tally, and the server's resident bytes over time."""
    kinds = {"http": (HttpSoakClient, server.http_url), "grpc": (GrpcSoakClient, server.address)}
    (client, address), memory = kinds[protocol], []
    process, until = psutil.Process(server.process.pid), time.monotonic() + seconds
    with ThreadPoolExecutor(clients) as pool:
        runs = [pool.submit(client(address, cases, i).run, until) for i in range(clients)]
        while time.monotonic() < until:
            memory.append(process.memory_info().rss)
            wait(runs, timeout=min(seconds / 20, 1))
    return sum((run.result() for run in runs), Tally()), memory


def settled_metrics(server):
    """Return the metrics once the server is idle: the last cancels may still be on their way."""
    for _ in range(100):
        metrics = server.metrics()
        if not metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]:
            break
        time.sleep(0.1)
    return metrics


def compare_with_solo(loaded, args, answers):
    """Compare the served answers with plain decoding of each case alone."""
    plain, cases = loaded.plain(), {case for case, _, _ in answers}
    prompts = {case: Prompt(case.token_ids) for case in cases}
    longest = SamplingParams(max_tokens=LONGEST_ANSWER)
    args = replace(args, max_num_seqs=1, num_blocks=None)
    engine = Engine(plain, sized_for_one(args, plain, list(prompts.values()), longest))
    solo = {c: timed_run(engine, [prompts[c]], c.params) for c in cases}
    expected, served = [], []
    for case, index, token_ids in answers.elements():
        request = copy.copy(alone := solo[case].requests[index])
        request.token_ids = [*case.token_ids, *token_ids]
        expected.append(replace(solo[case], requests=[alone]))
        served.append(replace(solo[case], requests=[request]))
    return compare(engine, expected, served)


@with_flag_groups
def main(
    model_flags: ModelFlags,
    prompts: list[Path] | None = None,
    every: int = 1,
    minutes: float = 10,
    clients: int = 64,
    protocol: Literal["http", "grpc"] = "http",
):
    loaded, args = model_flags.load()
    cases = make_cases(load_prompts(loaded, prompts, every))
    page_tokens = args.block_size or PAGE_TOKENS
    pages = args.num_blocks or small_pool(cases, page_tokens)
    settings = model_flags.arguments() | {"block_size": page_tokens, "num_blocks": pages}
    with ServerProcess(settings, "--http-port", 0, "--served-model-name", MODEL) as server:
        before, ready_log = server.metrics(), server.wait_for("ready on .*\n").string
        tally, memory = soak(server, protocol, cases, clients, 60 * minutes)
        after = settled_metrics(server)
        logged = REQUEST_LINE.sub("", server.log.removeprefix(ready_log))
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        status, left = server.process.wait(60), psutil.wait_procs(children, 10)[1]
    equality = compare_with_solo(loaded, args, tally.answers) if tally.answers else None

    quarter = len(memory) // 4
    early, late = map(statistics.median, (memory[quarter : 2 * quarter], memory[-quarter:]))
    held = after["vllm:kv_cache_usage_perc"]
    compiles = after["eaglejax:compiles_after_warm_up_total"]
    programs = after["eaglejax:programs"] - before["eaglejax:programs"]
    preemptions = after["vllm:num_preemptions_total"]
    needed = math.ceil(PREEMPTIONS_A_MINUTE * minutes)
    checks = {
        f"at least {needed} preemptions: {preemptions:.0f}": preemptions >= needed,
        f"{tally.answers.total()} finished answers equal their solo runs: {equality}": (
            equality is not None and equality.equal
        ),
        f"every call had its proper status: {dict(tally.surprises)}": not tally.surprises,
        f"no page lost: {held:.2%} of the pool is still held": held == 0,
        f"no compile after warm-up: {compiles:.0f}, and {programs:.0f} new programs": (
            compiles == programs == 0
        ),
        f"flat memory: {early / 1e6:.0f} MB, then {late / 1e6:.0f} MB": late <= early * (1 + FLAT),
        f"nothing logged but requests: {logged[:2000]!r}": not logged,
        f"SIGTERM ends it cleanly: status {status}": status == 0,
        f"grammars' processes: {len(children)} when idle, {len(left)} after the end": not left,
    }
    print(
        f"{minutes:g} minutes, {clients} {protocol} clients, {len(cases)} cases: "
        f"{dict(tally.calls)}; {after['vllm:generation_tokens_total']:.0f} tokens, "
        f"in a pool of {pages} pages of {page_tokens}"
    )
    for check, passed in checks.items():
        print("ok    " if passed else "FAILED", check)
    if not all(checks.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
