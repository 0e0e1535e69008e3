"""`eaglejax check`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from typer import Exit

from eaglejax.cli.flags import AsJson, ModelFlags, with_flag_groups
from eaglejax.cli.terminal import percentages, show_json, show_table

if TYPE_CHECKING:
    from eaglejax.measure.check import HeadCheck
    from eaglejax.measure.runs import Acceptance


@with_flag_groups
def check(model_flags: ModelFlags, as_json: AsJson = False) -> None:
    """Show how a head was read, and measure how well it drafts."""
    pair, options = model_flags.load()
    from eaglejax.measure.check import check_head

    report = check_head(pair, options)
    if as_json:
        show_json(asdict(report) | {"equal": report.equality.equal})
    else:
        show_table(("", ""), _rows(report))
        for advice in _advice(report):
            print(f"\n{advice}")
    if not report.equality.equal:
        raise Exit(1)


def _rows(report: "HeadCheck") -> list[tuple[str, str]]:
    head = report.head
    layers = f"{list(head.aux_layers)} (as layer inputs)" if head.aux_layers else "the final state"
    return [
        ("Kind", head.kind),
        ("Dialect", head.dialect),
        ("Aux layers", layers),
        ("Borrowed", ", ".join(head.borrowed) or "nothing"),
        ("Size", f"{head.parameters:,} parameters, {head.bytes / 1e6:,.1f} MB"),
        ("Accepted", _accepted(report.acceptance)),
        *((f"  with {list(t.aux_layers)}", _accepted(t.acceptance)) for t in report.other_readings),
        ("Same as plain", str(report.equality)),
    ]


def _accepted(acceptance: "Acceptance") -> str:
    return (
        f"{percentages(acceptance.by_position)} by position, "
        f"{acceptance.tokens_per_round:.2f} tokens a round"
    )


def _advice(report: "HeadCheck") -> Iterator[str]:
    setting = json.dumps({"aux_layers": report.best_aux_layers})
    if report.best_aux_layers != report.head.aux_layers:
        yield f"Another reading works best. Add this to --speculative-config: {setting}"
    elif report.other_readings:
        yield f"The reading in use works best: {setting}"
    if report.near_zero:
        yield "Almost no draft is accepted, under any reading. Was the head made for this target?"
