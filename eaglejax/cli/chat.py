"""`eaglejax chat`."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from eaglejax.cli.flags import Colour, ModelFlags, SamplingFlags, with_flag_groups
from eaglejax.cli.terminal import inert, notes, show_round
from eaglejax.errors import EaglejaxError, NonFiniteError


@with_flag_groups
def chat(
    model_flags: ModelFlags,
    sampling: SamplingFlags,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    color: Colour = False,
) -> None:
    """Talk to the model. Ctrl-C stops an answer, /clear forgets the talk, and Ctrl-D leaves."""
    pair, options = model_flags.load()
    from eaglejax.engine.batch import Batch
    from eaglejax.engine.engine import Engine
    from eaglejax.engine.prompts import read_chat

    opening = [] if system is None else [{"role": "system", "content": system}]
    read_chat(pair, [*opening, {"role": "user", "content": "Hi"}])  # is there a template at all?
    engine, params = Engine(pair, options), sampling.over(pair.sampling_defaults)
    notes.show()
    messages, context = opening, engine.scheduler.capacity.longest
    for line in _typed_lines():
        if line.lower() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            batch = Batch(engine, [read_chat(pair, asked, context=context)], params)
        except EaglejaxError as error:
            print(f"{inert(str(error))} (/clear starts afresh)", file=sys.stderr)
            continue
        try:
            with contextlib.closing(batch.rounds()) as rounds:
                for delta in rounds:
                    show_round(delta, pair.tokenizer if color else None)
        except KeyboardInterrupt:
            print()
        except NonFiniteError as error:  # the turn is dropped, but not the talk
            print(f"\n{error}", file=sys.stderr)
            continue
        messages = [*asked, {"role": "assistant", "content": batch.requests[0].output.text}]


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # a stray byte then fails one line, not the talk
        sys.stdin.reconfigure(errors="surrogateescape")
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing keys)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip():
                yield line
