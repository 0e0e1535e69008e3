"""Time from the start of a process to its first token, with an empty cache and with a full one.

    python benchmarks/warm_start.py [--pairs 5] [--model NAME]

Each pair is a cold start in a new cache folder, and then a warm start in the same one. The model
is downloaded beforehand, and JAX's own persistent cache is off.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from eaglejax.checkpoint.hub import model_folder
from eaglejax.presets import DEFAULT_MODEL

TARGET = 3
START = """
import sys
from eaglejax import LLM, SamplingParams
print("imported", flush=True)
llm = LLM(sys.argv[1])
print("loaded", flush=True)
question = [{"role": "user", "content": "Why is the sky blue?"}]
print(next(llm.stream(question, SamplingParams(temperature=0))).token_ids, flush=True)
"""


def start(model: str, cache: str) -> tuple[list[float], str]:
    """Run a process. Return the seconds until it imported, loaded and answered, and its token."""
    settings = {"EAGLEJAX_CACHE_DIR": cache, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command, began = [sys.executable, "-c", START, model], time.perf_counter()
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout]
    if process.returncode:
        sys.exit(f"a start failed with status {process.returncode}")
    return [seconds for seconds, _ in lines], lines[-1][1].decode()


def show(name: str, seconds: list[float]) -> None:
    print(f"{name}  " + "".join(f"{each:12.2f}" for each in seconds), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()
    if args.pairs < 1:
        parser.error("--pairs must be at least 1")
    model_folder(args.model)

    print("seconds" + f"{'imported':>11}{'loaded':>12}{'first token':>12}")
    ratios = []
    for _ in range(args.pairs):
        with tempfile.TemporaryDirectory() as cache:
            cold, cold_token = start(args.model, cache)
            warm, warm_token = start(args.model, cache)
        if cold_token != warm_token:
            sys.exit(f"the first tokens differ: {cold_token.strip()} and {warm_token.strip()}")
        show("cold", cold)
        show("warm", warm)
        ratios.append(cold[-1] / warm[-1])
    print(
        f"A warm start is {median(ratios):.2f} times sooner (median; {min(ratios):.2f} to "
        f"{max(ratios):.2f}). The target is {TARGET}."
    )


if __name__ == "__main__":
    main()
