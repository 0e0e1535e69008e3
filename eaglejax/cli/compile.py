"""`eaglejax compile`: compile ahead of time, and report each step's memory and cost."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from eaglejax.cli.flags import AsJson, ModelFlags, with_flag_groups
from eaglejax.cli.terminal import notes, show_json, show_table
from eaglejax.errors import EaglejaxError
from eaglejax.measure.devices import (
    ACCELERATORS,
    accelerator,
    compile_only_devices,
    hide_accelerators,
)
from eaglejax.progress import progress_bar

if TYPE_CHECKING:
    from eaglejax.measure.aot import Report
    from eaglejax.measure.launches import Launches, Span


@with_flag_groups
def compile_steps(
    device: Annotated[str, Option(help=f"One of {', '.join(ACCELERATORS)}.")],
    model_flags: ModelFlags,
    batch: Annotated[
        list[int] | None, Option(min=1, help="Sequences in a step; may be repeated.  [default: 1]")
    ] = None,
    context: Annotated[int, Option(min=1, help="Tokens in each, for the bounds.")] = 1024,
    as_json: AsJson = False,
) -> None:
    """Compile a preset's steps for a TPU or GPU.

    This needs neither the device nor the weights.
    """
    kind, arguments = accelerator(device), model_flags.arguments()
    if model_flags.config is None or model_flags.model is not None:
        raise EaglejaxError("compile reads the models' shapes from --config, not from --model")
    hide_accelerators()
    from eaglejax.measure.aot import AotEngine
    from eaglejax.measure.shapes import abstract_setup

    notes.listen()
    loaded, args, count = abstract_setup(model_flags.config, arguments, kind.dtype)
    engine = AotEngine(loaded, args, kind, compile_only_devices(kind, count))
    with progress_bar() as bar:
        calls = bar.track(engine.calls(sorted(set(batch or [1])), context), description="Compiling")
        report = engine.report([engine.compile(*call, context) for call in calls], context)
    notes.show()
    if as_json:
        show_json(asdict(report))
    else:
        _show(report, f"{model_flags.config} on {count} x {device}", context)
    if not report.fits:
        raise Exit(1)


def _show(report: "Report", what: str, context: int) -> None:
    sliding = report.sliding_kv_tokens.items()
    smaller = "".join(f", and of {n:,} for layers with a window of {w:,}" for w, n in sliding)
    print(
        f"{what}: compiled, not run. It {'fits' if report.fits else 'does not fit'}: each device "
        f"holds {report.weight_bytes / 1e9:.1f} GB of weights in {report.memory_bytes / 1e9:.1f} "
        f"GB, beside a pool of {report.kv_tokens:,} tokens{smaller}.\n"
    )
    columns = [
        {
            "Batch": str(step.batch),
            "Bytes read": f"{step.bound.bytes / 1e9:.2f} GB",
            "FLOPs": f"{step.bound.flops / 1e9:,.0f} G",
            "Time, a lower bound": f"{step.bound.seconds * 1e3:.2f} ms",
            "Temporaries": f"{step.temporary_bytes / 1e6:,.0f} MB",
            "Attention kernels": str(step.attention_kernels),
            "Matmul kernels": str(step.product_kernels),
            "Pools updated in place": "yes" if step.pools_in_place else "no",
            "Copies of pools or weights": str(len(step.copies)),
            "Sorts of the vocabulary": str(len(step.vocabulary_sorts)),
            "Gathers of the vocabulary": str(len(step.vocabulary_gathers)),
            "Collectives": ", ".join(f"{n} {name}" for name, n in step.collectives.items()) or "0",
            **_launch_rows(step.launches),
        }
        for step in report.steps
    ]
    header = ["On each device", *(step.step for step in report.steps)]
    labels = max(columns, key=len)  # a step that only drafts has no layers of the target
    show_table(header, [[label, *(each.get(label, "-") for each in columns)] for label in labels])
    print(f"\nLower bounds, for {report.tree.size}-node trees and {context:,} tokens of context:")
    for each in report.rounds:
        print(
            f"batch {each.batch}: a round {each.round_seconds * 1e3:.2f} ms, a plain step "
            f"{each.plain_seconds * 1e3:.2f} ms, {each.round_seconds / each.plain_seconds:.2f}x"
        )
    estimates = [
        f"batch {each.batch}: a round {_ms(each.round_estimate)}, "
        f"a plain step {_ms(each.plain_estimate)}"
        for each in report.rounds
        if each.round_estimate and each.plain_estimate
    ]
    if estimates:
        print("\nEstimates, not measurements: greedy, with each kernel at its cost on an H100:")
        print("\n".join(estimates))


def _launch_rows(launches: "Launches | None") -> dict[str, str]:
    if launches is None:
        return {}
    return {
        "Kernels launched": f"{launches.total:,}",
        **{f"Kernels in a layer ({kind})": str(len(n)) for kind, n in launches.layers.items()},
        "Kernels in a draft level": str(len(launches.level) or "-"),
    }


def _ms(span: "Span") -> str:
    return f"{span.least * 1e3:.1f} to {span.most * 1e3:.1f} ms"
