"""Time eaglejax, llama.cpp and transformers in turn, on the same prompts, weights and threads.

    make .venv/.dev-installed .venv-peers/.installed
    .venv/bin/python -m benchmarks.peers --prompts FILE --every 4 --chart docs/peers.png

Greedy, at batch 1, up to 128 new tokens, after warm-up and with no prefix cache. The time includes
processing the prompt. Prints Markdown tables.
"""

import platform
import re
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import jax
import typer

from benchmarks.peers import report
from benchmarks.peers.agreement import Agreement, agreements
from benchmarks.peers.decoders import DecoderPool
from benchmarks.peers.gguf import BINARIES, Unsupported
from benchmarks.peers.report import BF16, DEFAULTS, F16, INT8, Q8_0, REFERENCE
from benchmarks.peers.timing import PromptResult, Variant, time_prompts
from benchmarks.peers.worker import Worker
from eaglejax.cli.flags import ModelFlags, with_flag_groups
from eaglejax.errors import EaglejaxError
from eaglejax.progress import progress_bar

Lookup = tuple[int, int] | None


class Part(StrEnum):
    DEFAULTS = "defaults"
    INT8 = "int8"
    Q8_0 = "q8_0"
    F16 = "f16"
    BF16 = "bf16"
    TRANSFORMERS = "transformers"
    KL = "kl"


def check_parts(parts: set[Part]) -> None:
    if Part.KL in parts and not parts & {Part.DEFAULTS, Part.TRANSFORMERS}:
        raise SystemExit("kl needs the unquantised answers: add `--only defaults`")
    if Part.KL in parts and not parts & {Part.INT8, Part.Q8_0}:
        raise SystemExit("kl needs a quantised model: add `--only int8` or `--only q8_0`")
    if parts & {Part.Q8_0, Part.F16, Part.BF16} and not BINARIES.exists():
        raise SystemExit("llama.cpp is not built: run `make -B .venv-peers/.installed`")


def start_decoders(
    pool: DecoderPool, parts: set[Part], flags: ModelFlags, lookup: Lookup
) -> list[str]:
    """Start the decoders for `parts`. Return what each engine says of its build."""
    builds = {"ours": f"JAX {jax.__version__}"}
    if Part.DEFAULTS in parts:
        pool.add_ours(DEFAULTS, flags)
    if Part.INT8 in parts:
        pool.add_ours(INT8, replace(flags, quantization="int8"))
    for part, group in {Part.Q8_0: Q8_0, Part.F16: F16, Part.BF16: BF16}.items():
        if part in parts:
            pool.add_llama_cpp(group, lookup)
            builds["llama.cpp"] = pool.workers[Variant(group)].build()
    if Part.TRANSFORMERS in parts:
        pool.add_transformers()
        builds["transformers"] = pool.reference.build()
    return list(builds.values())


def measure_agreement(pool: DecoderPool, results: list[PromptResult]) -> dict[str, Agreement]:
    author = REFERENCE if REFERENCE in pool.decoders else Variant(DEFAULTS)
    samples = [(result.prompt, result.answers[author].tokens) for result in results]
    quantised = [each for each in (Variant(INT8), Variant(Q8_0)) if each in pool.workers]
    models = {each.group: pool.workers[each].logits for each in quantised}
    with progress_bar() as bar:
        return agreements(pool.reference.logits, models, bar.track(samples, description="KL"))


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def show(table: str) -> None:
    if table:
        print(f"\n{table}", flush=True)


@with_flag_groups
def main(
    model_flags: ModelFlags,
    prompts: list[Path] | None = None,
    every: Annotated[int, typer.Option(min=1)] = 1,
    only: Annotated[list[Part] | None, typer.Option(help="May be repeated. Default: all.")] = None,
    chart: Path | None = None,
    cpu: Annotated[str | None, typer.Option(help="Its name, which a VM may hide.")] = None,
    lookup: Annotated[Lookup, typer.Option(help="llama.cpp's drafts and shortest match.")] = None,
):
    parts = set(only or Part)
    check_parts(parts)
    with Worker("benchmarks.peers.ours.WorkloadLoader", model_flags) as loader:
        workload = loader.workload(prompts or [], every)
    title = f"{model_flags.arguments()['model']}, {workload.threads} threads of {cpu or cpu_name()}"
    with DecoderPool(workload) as pool:
        print("; ".join([title, *start_decoders(pool, parts, model_flags, lookup)]), flush=True)
        results = time_prompts(pool.decoders, workload.prompts)
        show(report.speed_table(results))
        show(report.ratio_table(results))
        show(report.exactness_table(results))
        # Before the KL, whose logits are no part of decoding.
        ours = [each for each in pool.workers if each.group in (DEFAULTS, INT8)]
        show(report.memory_table({each: pool.workers[each].peak_bytes() for each in ours}))
        if chart:
            from benchmarks.peers.chart import draw_chart  # every worker imports this module

            draw_chart(results, title).savefig(chart, dpi=120)
        if Part.KL in parts:
            show(report.agreement_table(measure_agreement(pool, results)))


if __name__ == "__main__":
    try:
        typer.run(main)
    except EaglejaxError as error:
        raise SystemExit(str(error)) from None
    except Unsupported as reason:
        raise SystemExit(f"llama.cpp cannot run this model: {reason}") from None
