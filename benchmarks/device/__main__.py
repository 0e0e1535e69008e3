"""Check and time eaglejax on this machine's TPU or GPU, with random weights and no network.

    python -m benchmarks.device [STEP ...] [--report FILE] [--rehearse]

Each step runs in a process of its own, so that one's memory or failure is not the next one's.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.device.sizes import Sizes
from benchmarks.device.step import run_step

STEPS = (
    "exactness",
    "sampling",
    "bandwidth",
    "rounds",
    "host",
    "options",
    "attention",
    "batches",
    "rollouts",
    "experts",
)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; all, unless stated")
    parser.add_argument("--report", type=Path, default=Path("accelerator-report.json"))
    parser.add_argument("--commit", default="unknown", help="of the code, for the report")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--preset", default=Sizes.large, help="the large model's shapes")
    size.add_argument("--rehearse", action="store_true", help="at a tiny size, on the CPU")
    args = parser.parse_args()
    if unknown := [step for step in args.steps if step not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}: choose from {', '.join(STEPS)}")
    return args


def main() -> None:
    args, failed = parse_options(), []
    if args.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as folder:
        sizes = replace(Sizes(), large=args.preset)
        sizes = Sizes.rehearsal(Path(folder)) if args.rehearse else sizes
        for step in args.steps or STEPS:
            print(f"{step}:", flush=True)
            arguments = step, sizes, args.report, args.commit
            process = multiprocessing.get_context("spawn").Process(None, run_step, args=arguments)
            process.start()
            process.join()
            failed += [step] if process.exitcode else []
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
