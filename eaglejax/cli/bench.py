"""`eaglejax bench`: time speculative against plain decoding, or time a running server."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from eaglejax.cli.flags import AsJson, ModelFlags, SamplingFlags, option, with_flag_groups
from eaglejax.cli.prompt_files import Record, read_records
from eaglejax.cli.terminal import notes, percentages, show_json, show_table
from eaglejax.engine.params import SamplingParams
from eaglejax.errors import EaglejaxError, error_context
from eaglejax.serve.options import API_KEY_VARIABLE

if TYPE_CHECKING:
    from eaglejax.measure.bench import Comparison
    from eaglejax.serve.bench import Latency, ServedSpeed
    from eaglejax.serve.client import Endpoint, Prompt

DEFAULTS = {"temperature": 0, "max_tokens": 128, "seed": 0}
MIN_CALLS_PER_CLIENT = 4  # prompts are reused if there are too few
CONNECT_SECONDS = 10
SERVER = "A running server"  # a group in `--help`


@with_flag_groups
def bench(
    model_flags: ModelFlags,
    sampling: SamplingFlags,
    prompts: Annotated[
        list[Path] | None, Option(help="A text or JSON Lines file; may be repeated.")
    ] = None,
    every: Annotated[int, Option(min=1, help="Take every Nth prompt of each file.")] = 1,
    concurrency: Annotated[
        list[int] | None, Option(min=1, help="Requests at once; may be repeated.  [default: 1]")
    ] = None,
    pairs: Annotated[
        int | None, Option(min=5, help="Time at least so many pairs of runs.  [default: 5]")
    ] = None,
    scaling: Annotated[
        bool, Option("--scaling", help="Instead, grow the queue and the context tenfold.")
    ] = False,
    server: Annotated[
        str | None, option(SERVER, "Time this server instead.", metavar="ADDRESS")
    ] = None,
    api_key: Annotated[str | None, option(SERVER, f"Its key. Or set {API_KEY_VARIABLE}.")] = None,
    ssl_ca_certs: Annotated[Path | None, option(SERVER, "The CAs to trust, for grpcs://.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time speculative against plain decoding.

    By default, decoding is greedy and each answer has up to 128 tokens.
    """
    if server is None and (api_key is not None or ssl_ca_certs is not None):
        raise EaglejaxError("--api-key and --ssl-ca-certs need --server")
    if server is not None and (scaling or model_flags != ModelFlags()):
        raise EaglejaxError(
            "--server times the server as it is: leave out model flags and --scaling"
        )
    if pairs is not None and (scaling or server is not None):
        raise EaglejaxError("--pairs cannot be used with --scaling or --server")
    if scaling:
        if prompts or concurrency or every > 1 or sampling != SamplingFlags():
            raise EaglejaxError("--scaling makes its own requests: leave out prompts and sampling")
        _scaling(model_flags, as_json)
        return
    files = {str(path): read_records(path)[::every] for path in prompts or ()}
    all_records = [record for records in files.values() for record in records]
    for record in all_records:
        if record.settings:
            raise EaglejaxError(f"{record.source}: bench takes sampling settings only as flags")
    params, concurrency = sampling.over(DEFAULTS), concurrency or [1]
    if server is not None:
        from eaglejax.serve.client import Endpoint

        endpoint = Endpoint(server, api_key or os.environ.get(API_KEY_VARIABLE), ssl_ca_certs)
        _show_speeds(_bench_server(endpoint, all_records, every, params, concurrency), as_json)
        return

    # Prompts are reused, and must be prefilled each time.
    loaded, args = model_flags.load(enable_prefix_caching=False)
    from eaglejax.measure import bench
    from eaglejax.measure.prompts import built_in_prompts
    from eaglejax.utils import system

    sets = {name: [record.prompt(loaded) for record in records] for name, records in files.items()}
    sets = sets or {"built-in": built_in_prompts(loaded)[::every]}
    results = bench.bench(loaded, args, sets, params, concurrency, pairs or bench.MIN_PAIRS)
    notes.show()
    peak, device_peak = system.peak_bytes(), system.peak_device_bytes()
    equal = all(result.equality.equal for result in results)
    if as_json:
        peaks = {"peak_memory_bytes": peak, "peak_device_memory_bytes": device_peak}
        show_json({"results": list(map(asdict, results)), "equal": equal, **peaks})
    else:
        _show_comparisons(results)
        on_device = f", and {device_peak / 1e9:.2f} GB on the device" if device_peak else ""
        print(f"\nPeak memory: {peak / 1e9:.2f} GB{on_device}, with both decoders loaded")
    if not equal:
        raise Exit(1)


def _show_comparisons(results: Sequence["Comparison"]) -> None:
    columns = [
        {
            "Concurrency": str(result.concurrency),
            "Timed pairs": str(result.pairs),
            "Plain, tokens/s": f"{result.plain.tokens_per_second:.1f}",
            "Speculative, tokens/s": f"{result.speculative.tokens_per_second:.1f}",
            "Speed-up": f"{result.speedup:.2f}x",
            "After the first token": f"{result.decoding_speedup:.2f}x",
            "Acceptance length": f"{result.acceptance.tokens_per_round:.2f}",
            "Accepted by position": percentages(result.acceptance.by_position),
            "First token, plain": f"{result.plain.time_to_first_token * 1e3:.0f} ms",
            "First token, speculative": f"{result.speculative.time_to_first_token * 1e3:.0f} ms",
            "Host work, plain": f"{result.plain.host_share:.1%}",
            "Host work, speculative": f"{result.speculative.host_share:.1%}",
            "Same tokens": str(result.equality),
        }
        for result in results
    ]
    header = ["", *(Path(result.prompts).stem for result in results)]
    show_table(header, [[label, *(column[label] for column in columns)] for label in columns[0]])


def _scaling(model_flags: ModelFlags, as_json: bool) -> None:
    loaded, args = model_flags.load()
    from eaglejax.measure.scaling import scaling

    growths = scaling(loaded, args)
    notes.show()
    if as_json:
        show_json({"scaling": list(map(asdict, growths))})
        return
    rows = [
        (
            g.what,
            "{:,} to {:,}".format(*g.sizes),
            *(f"{x:.2f}x" for x in (g.work, g.time, g.memory)),
        )
        for g in growths
    ]
    show_table(("Growing", "From", "Work", "Time", "Memory"), rows)


def _bench_server(
    server: "Endpoint",
    records: Sequence[Record],
    every: int,
    params: SamplingParams,
    concurrencies: Sequence[int],
) -> list["ServedSpeed"]:
    """Time a server at each concurrency, on `records` or else on the built-in prompts."""
    import grpc

    from eaglejax.serve.bench import ServedSpeed, timed_calls

    try:
        with server.connect(grpc) as channel:
            model = server.describe(channel, CONNECT_SECONDS)
        prompts = [_prompt(record, model) for record in records or _built_in(model)[::every]]
        # Untimed, as a program's first run is slow.
        timed_calls(server, [{"prompt_token_ids": [0]}], replace(params, max_tokens=16), 1)
        speeds = []
        for clients in concurrencies:
            calls = list(islice(cycle(prompts), max(len(prompts), MIN_CALLS_PER_CLIENT * clients)))
            speeds.append(ServedSpeed.of(*timed_calls(server, calls, params, clients), clients))
        return speeds
    except grpc.RpcError as error:
        raise EaglejaxError(f"a call failed: {error.code().name}: {error.details()}") from None


def _show_speeds(speeds: Sequence["ServedSpeed"], as_json: bool) -> None:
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


def _milliseconds(latency: "Latency | None") -> str:
    return f"{latency.median * 1e3:.1f} / {latency.p99 * 1e3:.1f} ms" if latency else "-"


def _built_in(model: Any) -> list[Record]:
    from eaglejax.measure.prompts import QUESTIONS, random_prompts

    if model.has_tokenizer:
        return [Record({"prompt": question}) for question in QUESTIONS]
    return [Record({"prompt_token_ids": prompt}) for prompt in random_prompts(model.vocab_size)]


def _prompt(record: Record, model: Any) -> "Prompt":
    """Like `Record.prompt`, but leave the tokenising to the server."""
    from eaglejax.serve.client import request_for

    asked = record.request(lambda: model.has_chat_template)
    with error_context(record.source):
        switches = asked.pop("chat_template_kwargs", {})
        if not isinstance(switches, dict) or switches.keys() - {"enable_thinking"}:
            raise EaglejaxError("of chat_template_kwargs, a server takes only enable_thinking")
        request_for(asked := asked | switches, None)  # so that a bad one is named by its line
    return asked
