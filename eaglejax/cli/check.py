"""`eaglejax check`: report on a head, and on what `--quantization` changes."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from typer import Exit

from eaglejax.cli.flags import AsJson, ModelFlags, with_flag_groups
from eaglejax.cli.terminal import percentages, show_json, show_table

if TYPE_CHECKING:
    from eaglejax.measure.agreement import Agreement
    from eaglejax.measure.check import HeadCheck
    from eaglejax.measure.runs import Acceptance


@with_flag_groups
def check(model_flags: ModelFlags, as_json: AsJson = False) -> None:
    """Measure how well a head drafts, and what quantisation changes.

    The report also shows how the head's checkpoint was read.
    """
    loaded, args = model_flags.load()
    from eaglejax.checkpoint.quantised.rounding import ROUNDINGS
    from eaglejax.measure.agreement import measure_agreement
    from eaglejax.measure.check import check_head

    is_rounded = args.quantization in ROUNDINGS
    report = None if is_rounded and loaded.head is None else check_head(loaded, args)
    agreement = measure_agreement(loaded, args, model_flags.load_unrounded) if is_rounded else None
    if as_json:
        of_head = asdict(report) | {"equal": report.equality.equal} if report else {}
        show_json(of_head | ({"agreement": asdict(agreement)} if agreement else {}))
    else:
        rows = _rows(report) if report else []
        show_table(("", ""), rows + (_agreement_rows(agreement) if agreement else []))
        for advice in _advice(report) if report else ():
            print(f"\n{advice}")
    if report and not report.equality.equal:
        raise Exit(1)


def _rows(report: "HeadCheck") -> list[tuple[str, str]]:
    head = report.head
    layers = f"{list(head.aux_layers)} (as layer inputs)" if head.aux_layers else "the final state"
    rounded = f", rounded to {head.quantization}" if head.quantization else ""
    return [
        ("Kind", head.kind),
        ("Dialect", head.dialect),
        ("Aux layers", layers),
        ("Borrowed", ", ".join(head.borrowed) or "nothing"),
        ("Size", f"{head.parameters:,} parameters, {head.bytes / 1e6:,.1f} MB{rounded}"),
        ("Accepted", _accepted(report.acceptance)),
        *((f"  with {list(t.aux_layers)}", _accepted(t.acceptance)) for t in report.other_readings),
        ("Same as plain", str(report.equality)),
    ]


def _agreement_rows(agreement: "Agreement") -> list[tuple[str, str]]:
    same = f"{agreement.same_top_token:.1%} of {agreement.tokens:,} tokens"
    return [
        ("Same top token", f"{same}, against the unquantised model"),
        ("Mean KL", f"{agreement.mean_kl:.2g}"),
    ]


def _accepted(acceptance: "Acceptance") -> str:
    return (
        f"{percentages(acceptance.by_position)} by position, "
        f"acceptance length {acceptance.tokens_per_round:.2f}"
    )


def _advice(report: "HeadCheck") -> Iterator[str]:
    setting = json.dumps({"aux_layers": report.best_aux_layers})
    if report.best_aux_layers != report.head.aux_layers:
        yield f"Another reading works best. Add this to --speculative-config: {setting}"
    elif report.other_readings:
        yield f"The reading in use works best: {setting}"
    if report.near_zero:
        yield "Almost no draft is accepted, under any reading. Was the head made for this target?"
