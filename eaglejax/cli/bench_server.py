"""`eaglejax bench --server`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import cycle, islice
from typing import Any

import grpc

from eaglejax.cli.prompt_files import Record
from eaglejax.cli.terminal import show_json, show_table
from eaglejax.engine.params import SamplingParams
from eaglejax.errors import EaglejaxError, error_context
from eaglejax.measure.prompts import QUESTIONS, random_prompts
from eaglejax.serve.bench import Latency, ServedSpeed, timed_calls
from eaglejax.serve.client import Endpoint, Prompt, request_for

CALLS_A_CLIENT = 4  # at least; the prompts come round again if there are too few
CONNECT_SECONDS = 10


def bench_server(
    server: Endpoint,
    records: Sequence[Record],
    every: int,
    params: SamplingParams,
    concurrencies: Sequence[int],
) -> list[ServedSpeed]:
    """With no records, every so many of the built-in prompts."""
    try:
        with server.connect(grpc) as channel:
            model = server.describe(channel, CONNECT_SECONDS)
        prompts = [_prompt(record, model) for record in records or _built_in(model)[::every]]
        # Untimed, as a program's first run is slow.
        timed_calls(server, [{"prompt_token_ids": [0]}], replace(params, max_tokens=16), 1)
        speeds = []
        for clients in concurrencies:
            calls = list(islice(cycle(prompts), max(len(prompts), CALLS_A_CLIENT * clients)))
            speeds.append(ServedSpeed.of(*timed_calls(server, calls, params, clients), clients))
        return speeds
    except grpc.RpcError as error:
        raise EaglejaxError(f"a call failed: {error.code().name}: {error.details()}") from None


def show_speeds(speeds: Sequence[ServedSpeed], as_json: bool) -> None:
    if as_json:
        show_json({"results": list(map(asdict, speeds))})
        return
    rows = {
        "Concurrency": [str(speed.concurrency) for speed in speeds],
        "Requests": [str(speed.requests) for speed in speeds],
        "Tokens/s": [f"{speed.tokens_per_second:.1f}" for speed in speeds],
        "First token, median / p99": [_milliseconds(s.time_to_first_token) for s in speeds],
        "Between tokens, median / p99": [_milliseconds(s.time_between_tokens) for s in speeds],
        "Prompt tokens cached": [f"{speed.cached_share:.0%}" for speed in speeds],
    }
    show_table([""] * (1 + len(speeds)), [[label, *cells] for label, cells in rows.items()])


def _milliseconds(latency: Latency | None) -> str:
    return f"{latency.median * 1e3:.1f} / {latency.p99 * 1e3:.1f} ms" if latency else "-"


def _built_in(model: Any) -> list[Record]:
    if model.has_tokenizer:
        return [Record({"prompt": question}) for question in QUESTIONS]
    return [Record({"prompt_token_ids": prompt}) for prompt in random_prompts(model.vocab_size)]


def _prompt(record: Record, model: Any) -> Prompt:
    """What `Record.prompt` does, with the tokenising left to the server."""
    asked = record.request(lambda: model.has_chat_template)
    with error_context(record.source):
        switches = asked.pop("chat_template_kwargs", {})
        if not isinstance(switches, dict) or switches.keys() - {"enable_thinking"}:
            raise EaglejaxError("of chat_template_kwargs, a server takes only enable_thinking")
        request_for(asked := asked | switches, None)  # so that a bad one is named by its line
    return asked
