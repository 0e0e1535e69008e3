"""Refusing a second `--data`, `--prompts` and the like, which would drop the first."""

from typing import Any

from typer.core import TyperCommand

from eaglejax.errors import EaglejaxError

# For a plain setting the last flag wins, as usual, so that a script's defaults can be overridden.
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


class SingleInputCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag in given:
            if flag.name in _INPUTS and not flag.multiple and given.count(flag) > 1:
                raise EaglejaxError(f"{flag.opts[0]} is given twice: keep one")
        return super().parse_args(ctx, args)
