"""`eaglejax generate`: stream one answer, or answer a file of prompts."""

import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from eaglejax.cli.answers import as_json_lines, as_text_lines, open_output, write
from eaglejax.cli.flags import (
    AsJson,
    Colour,
    ModelFlags,
    SamplingFlags,
    StructuredOutputFlags,
    with_flag_groups,
)
from eaglejax.cli.prompt_files import Record, read_records
from eaglejax.cli.terminal import notes, show_answer, show_round, show_table
from eaglejax.engine.outputs import CompletionOutput
from eaglejax.engine.params import SamplingParams
from eaglejax.errors import UNSEEDED, EaglejaxError
from eaglejax.utils.tables import TABLE_SUFFIXES

if TYPE_CHECKING:
    from eaglejax.engine.args import EngineArgs
    from eaglejax.engine.loading import LoadedModels
    from eaglejax.engine.prompts import Prompt


@with_flag_groups
def generate(
    model_flags: ModelFlags,
    sampling: SamplingFlags,
    structured: StructuredOutputFlags,
    text: Annotated[str | None, Argument(metavar="PROMPT", help="The user's message.")] = None,
    prompt: Annotated[str | None, Option(help="The same as PROMPT.")] = None,
    prompts: Annotated[Path | None, Option(help="A text, JSON Lines or CSV file.")] = None,
    output: Annotated[Path | None, Option(help="JSON Lines, or text if it ends in .txt.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the --output file.")] = False,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    compare: Annotated[bool, Option("--compare", help="Then time plain decoding.")] = False,
    color: Colour = False,
    as_json: AsJson = False,
) -> None:
    """Stream the answer to a prompt, or answer a file of prompts."""
    if sum(source is not None for source in (text, prompt, prompts)) != 1:
        raise EaglejaxError("give one prompt, or --prompts FILE")
    as_text = output is not None and output.suffix.lower() == ".txt"
    streams = prompts is None and output is None and not as_json
    if (compare or color) and not streams:
        raise EaglejaxError("--compare and --color need a streamed answer: one prompt, and no file")
    if as_json and as_text:
        raise EaglejaxError(f"--json conflicts with the name of {output}")
    if overwrite and output is None:
        raise EaglejaxError("--overwrite needs --output")
    if output is not None and output.suffix.lower() in TABLE_SUFFIXES:
        raise EaglejaxError(f"answers are JSON Lines or text, and {output} is named as a table")
    output = output and output.expanduser()
    records = read_records(prompts) if prompts else [Record({"prompt": text or prompt or ""})]
    if prompts and output and os.path.isfile(output) and output.samefile(prompts.expanduser()):
        raise EaglejaxError(f"--output would overwrite the prompts in {prompts}")

    for record in records:
        record.params(SamplingParams())  # a bad setting is refused before the model loads
    constraint = {"structured_outputs": structured.params()}
    sampling.over(constraint)  # a conflict too is refused before the model loads

    with open_output(output, overwrite) as file:  # a bad name fails before the model loads
        loaded, args = model_flags.load()
        from eaglejax.engine.batch import Batch
        from eaglejax.engine.engine import Engine

        defaults = sampling.over({**loaded.sampling_defaults, **constraint})
        params = [record.params(defaults) for record in records]
        read = [record.prompt(loaded, raw) for record in records]
        colour_with = loaded.tokenizer if color else None
        if compare:
            _compare(loaded, args, read[0], params[0], partial(show_round, colour_with=colour_with))
            return
        batch = Batch(Engine(loaded, args), read, params)
        notes.show()
        if streams:
            show_answer(batch.rounds(), colour_with)
            return
        results = batch.results(show_progress=not file.isatty())  # a bar would run into the answers
        for result, record in zip(results, records, strict=True):
            write(file, (as_text_lines if as_text else as_json_lines)(record, result))


def _compare(
    loaded: "LoadedModels",
    args: "EngineArgs",
    prompt: "Prompt",
    params: SamplingParams,
    show: Callable[[CompletionOutput], None],
) -> None:
    """Stream the speculative answer, then time plain decoding of the same prompt."""
    from eaglejax.engine.batch import Batch
    from eaglejax.measure.bench import EnginePair, sized_for_one
    from eaglejax.measure.runs import timed_run

    if params.seed in UNSEEDED:  # both must draw the same noise
        seed = secrets.randbits(63) if args.seed in UNSEEDED else args.seed
        params = replace(params, seed=seed)
    engines = EnginePair(loaded, sized_for_one(args, loaded, [prompt], params))
    Batch(engines.plain, [prompt], params)  # a bad prompt is refused before the long work
    notes.show()
    engines.warm_up()  # so nothing compiles, or reports progress, during the answer
    drafted = timed_run(engines.speculative, [prompt], params, show)
    result = engines.summary("prompt", [timed_run(engines.plain, [prompt], params)], [drafted])
    print()
    rows = [
        ("Acceptance length", f"{result.acceptance.tokens_per_round:.2f}"),
        ("Speculative", f"{result.speculative.tokens_per_second:.1f} tokens/s"),
        ("Plain", f"{result.plain.tokens_per_second:.1f} tokens/s"),
        ("Speed-up", f"{result.speedup:.2f}x"),
        ("Same tokens", str(result.equality)),
    ]
    show_table(("", ""), rows)
    if not result.equality.equal:
        raise Exit(1)
