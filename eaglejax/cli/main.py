"""The `eaglejax` command. Commands import JAX only when they run, so that `--help` is instant."""

import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from eaglejax.cli.bench import bench
from eaglejax.cli.cache import cache
from eaglejax.cli.chat import chat
from eaglejax.cli.check import check
from eaglejax.cli.compile import compile_steps
from eaglejax.cli.generate import generate
from eaglejax.cli.serve import serve
from eaglejax.cli.terminal import inert
from eaglejax.cli.train import train
from eaglejax.errors import EaglejaxError, one_line

USER_ERROR = 2  # the exit status
# Repeating one of these would silently drop an input, so it is refused. For any other flag the
# last one wins, as usual, so that a script's defaults can be overridden.
_INPUTS = (
    "config",
    "data",
    "grammar",
    "json_schema",
    "override_generation_config",
    "prompt",
    "prompts",
    "regex",
    "speculative_config",
    "structured_outputs",
    "system",
)


class Command(TyperCommand):
    """A command that refuses a repeated input, and lists its flags in groups."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag in given:
            if flag.name in _INPUTS and not flag.multiple and given.count(flag) > 1:
                raise EaglejaxError(f"{flag.opts[0]} is given twice: keep one")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        # Plain sections, since typer's own panels cut long flags short at 80 columns.
        groups: dict[str, list[tuple[str, str]]] = {"Options": []}
        for flag in self.get_params(ctx):
            if row := flag.get_help_record(ctx):
                groups.setdefault(getattr(flag, "rich_help_panel", "") or "Options", []).append(row)
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)


app = typer.Typer(
    help="Exact speculative decoding for JAX.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, check, bench, serve, train, cache):
    app.command(cls=Command)(command)
app.command("compile", cls=Command)(compile_steps)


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
    """Run a command and return its exit status. A user's mistake is one line on standard error."""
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
    if sys.argv[1:2] == ["train"]:
        _silence_orbax()
    sys.exit(run(sys.argv[1:]))


def _silence_orbax() -> None:
    """Keep Orbax from burying our one-line error under a traceback for each array.

    When one array fails, Orbax raises and closes its event loop. The others then fail too, as late
    as exit. These settings are the whole process's, so the library leaves them alone.
    """
    from absl.logging import get_absl_logger

    for logger in (get_absl_logger(), logging.getLogger("asyncio")):
        logger.setLevel(logging.CRITICAL)
    sys.unraisablehook = lambda _: None  # TensorStore's threads report here, not to a logger
