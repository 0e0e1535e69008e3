"""`eaglejax chat`: hold a conversation in the terminal."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from eaglejax.cli.flags import Colour, ModelFlags, SamplingFlags, with_flag_groups
from eaglejax.cli.terminal import inert, notes, show_answer
from eaglejax.errors import EaglejaxError, NonFiniteError

EXIT_WORDS = ("exit", "quit", "/exit", "/quit")
HELP = """\
/clear  forget the conversation
/help   show this list
exit    leave; so do quit, /exit and Ctrl-D
Ctrl-C  stop an answer"""


@with_flag_groups
def chat(
    model_flags: ModelFlags,
    sampling: SamplingFlags,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    color: Colour = False,
) -> None:
    """Talk to the model.

    Ctrl-C stops an answer, /clear forgets the conversation, and exit or Ctrl-D leaves.
    """
    loaded, args = model_flags.load()
    from eaglejax.engine.batch import Batch
    from eaglejax.engine.engine import Engine
    from eaglejax.engine.prompts import read_chat

    opening = [] if system is None else [{"role": "system", "content": system}]
    read_chat(loaded, [*opening, {"role": "user", "content": "Hi"}])  # fails without a template
    engine, params = Engine(loaded, args), sampling.over(loaded.sampling_defaults)
    notes.show()
    if sys.stdin.isatty():
        name = inert(str(args.model))
        print(f"Chatting with {name}.\nType /help for commands, or exit to leave.", file=sys.stderr)
    messages, context = opening, engine.capacity.longest
    for line in _typed_lines():
        if line.lower() in EXIT_WORDS:
            return
        if line.lower() == "/help":
            print(HELP, file=sys.stderr)
            continue
        if line.lower() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            batch = Batch(engine, [read_chat(loaded, asked, context=context)], params)
        except EaglejaxError as error:
            print(f"{inert(str(error))} (/clear starts afresh)", file=sys.stderr)
            continue
        try:
            show_answer(batch.rounds(), loaded.tokenizer if color else None)
        except KeyboardInterrupt:
            print()
        except NonFiniteError as error:  # drop this turn, and go on
            print(f"\n{error}", file=sys.stderr)
            continue
        messages = [*asked, {"role": "assistant", "content": batch.requests[0].output.text}]


def _typed_lines() -> Iterator[str]:
    """Yield each line of standard input that is not blank, prompting on a terminal."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that a stray byte fails only its line
        sys.stdin.reconfigure(errors="surrogateescape")
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing keys)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip():
                yield line
    if sys.stdin.isatty():
        print(file=sys.stderr)  # Ctrl-D leaves the cursor after the prompt
