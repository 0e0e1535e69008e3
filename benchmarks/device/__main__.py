"""Check and time eaglejax on this machine's TPU or GPU, with random weights and no network.

    python -m benchmarks.device [STEP ...] [--report FILE] [--rehearse]

Each step runs in a process of its own, so that one's memory or failure is not the next one's.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.device.sizes import FORMATS, LAYERS, Sizes
from benchmarks.device.step import run_step

# The most telling come first, since time on a device is often short.
STEPS = (
    "sampling",
    "rounds:llm",
    "throughput:defaults",
    *(f"layers:{name}" for name in LAYERS),
    *(f"formats:{name}" for name in FORMATS),
    "rounds:generate",
    "samplers",
    "matmul",
    "packing",
    "throughput:fp8",
    "bandwidth",
    "attention",
    "experts",
    "rollouts",
    "exactness",
    "options",
)
# Their models take 54 to 61 GB, and by default JAX would use only 60 GiB of an H100's memory.
LAYERS_ENVIRONMENT = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.94"}


def steps_named(name: str) -> list[str]:
    """Return the step with this name, or all its cases, such as those of "formats"."""
    return [step for step in STEPS if name in (step, step.partition(":")[0])]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; all, unless stated")
    parser.add_argument("--report", type=Path, default=Path("accelerator-report.json"))
    parser.add_argument("--commit", default="unknown", help="of the code, for the report")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--preset", default=Sizes.large, help="the large model's shapes")
    size.add_argument("--rehearse", action="store_true", help="at a tiny size, on the CPU")
    args = parser.parse_args()
    if unknown := [step for step in args.steps if not steps_named(step)]:
        parser.error(f"there is no step {unknown[0]!r}: choose from {', '.join(STEPS)}")
    return args


def main() -> None:
    args, failed = parse_options(), []
    if args.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as folder:
        sizes = Sizes.rehearsal(Path(folder)) if args.rehearse else Sizes.of(args.preset)
        for step in [step for name in args.steps or STEPS for step in steps_named(name)]:
            print(f"Running {step}", flush=True)
            arguments = step, sizes, args.report, args.commit
            process = multiprocessing.get_context("spawn").Process(None, run_step, args=arguments)
            defaults = LAYERS_ENVIRONMENT if step in steps_named("layers") else {}
            with patch.dict(os.environ, defaults | dict(os.environ)):
                process.start()
            process.join()
            failed += [step] if process.exitcode else []
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
