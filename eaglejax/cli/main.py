"""The `eaglejax` command. Commands import JAX only when they run, so that `--help` is instant."""

import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from eaglejax.cli.bench import bench
from eaglejax.cli.cache import cache
from eaglejax.cli.chat import chat
from eaglejax.cli.check import check
from eaglejax.cli.compile import compile_steps
from eaglejax.cli.generate import generate
from eaglejax.cli.orbax_echoes import hide_orbax_echoes
from eaglejax.cli.repeated_flags import SingleInputCommand
from eaglejax.cli.serve import serve
from eaglejax.cli.terminal import inert
from eaglejax.cli.train import train
from eaglejax.errors import EaglejaxError, one_line

USER_ERROR = 2

app = typer.Typer(
    help="Exact speculative decoding for JAX.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, check, bench, serve, train, cache):
    app.command(cls=SingleInputCommand)(command)
app.command("compile", cls=SingleInputCommand)(compile_steps)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"eaglejax {version('eaglejax')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def run(arguments: Sequence[str]) -> int:
    """The exit status. A user's mistake is one line on standard error."""
    try:
        return app(list(arguments) or ["--help"], prog_name="eaglejax", standalone_mode=False) or 0
    except EaglejaxError as error:
        problem = str(error)
    except typer.TyperException as error:
        problem = error.format_message()
    print(f"eaglejax: {inert(one_line(problem))}", file=sys.stderr)
    return USER_ERROR


def main() -> None:
    # Orbax gives the root logger a handler, which would print each of our notes again.
    logging.getLogger("eaglejax").propagate = False
    hide_orbax_echoes()
    sys.exit(run(sys.argv[1:]))
