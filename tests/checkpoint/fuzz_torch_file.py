"""Damage a `.bin` file at random, and bound the time and memory that reading it takes.

python -m tests.checkpoint.fuzz_torch_file [SECONDS] [SEED]
"""

import random
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from pathlib import Path

from tests.checkpoint.torch_files import loads_or_is_refused, sample_entries, spliced, zipped

MAX_SECONDS = 1.0
MAX_BYTES = 8 * 2**20
DIRECTORY_BYTES = 1500  # the archive's directory lies within this much of its end


def random_edits(rng, places):
    edits = []
    for _ in range(rng.choice([1, 1, 2, 8])):
        size = rng.choice([1, 1, 1, 4, 8])
        inserted = rng.choice([rng.randbytes(size), b"\xff" * size, b"\0" * size])
        edits.append((rng.choice(places), rng.choice([size, size, size, 0, 50]), inserted))
    return edits


def damaged_file(rng, entries, whole):
    pickle = entries["data.pkl"]
    match rng.choice(["pickle", "pickle", "directory", "anywhere", "cut"]):
        case "pickle":
            edits = random_edits(rng, range(len(pickle)))
            return zipped(entries | {"data.pkl": spliced(pickle, edits)})
        case "directory":
            return spliced(whole, random_edits(rng, range(-DIRECTORY_BYTES, 0)))
        case "anywhere":
            return spliced(whole, random_edits(rng, range(len(whole))))
    return whole[: rng.randrange(len(whole))]


def fuzz(path, seconds, seed):
    rng, entries = random.Random(seed), sample_entries()
    whole, outcomes, slowest, largest = zipped(entries), Counter(), 0.0, 0
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        path.write_bytes(damaged_file(rng, entries, whole))
        tracemalloc.start()
        start = time.process_time()
        outcomes["loaded" if loads_or_is_refused(path) else "refused"] += 1
        slowest = max(slowest, time.process_time() - start)
        largest = max(largest, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert slowest < MAX_SECONDS, f"case {outcomes.total()} took {slowest:.1f} s"
        assert largest < MAX_BYTES, f"case {outcomes.total()} took {largest} bytes"
    return f"{dict(outcomes)}; at most {slowest * 1e3:.0f} ms and {largest / 2**20:.2f} MiB"


def main(seconds="60", seed="0"):
    with tempfile.TemporaryDirectory() as folder:
        print(fuzz(Path(folder) / "pytorch_model.bin", float(seconds), int(seed)))


if __name__ == "__main__":
    main(*sys.argv[1:])
