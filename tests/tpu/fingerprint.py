"""Whether today's TPU kernel is one that the real compiler accepted.

    python -m tests.tpu.fingerprint            # says which; needs no libtpu
    python -m tests.tpu.fingerprint --record   # compiles it, and adds it to accepted.json

A fingerprint ignores source locations. It differs between versions of JAX.
"""

import argparse
import hashlib
import json
import subprocess
from functools import partial
from pathlib import Path

import jax
import numpy as np

from eaglejax.measure.devices import absent_devices, accelerator, without_devices
from eaglejax.pallas.attention import paged_attention
from tests.pallas.cases import abstract_arguments
from tests.pallas.lowered import TPUS, lower_attention, tpu_kernels
from tests.tpu.compiler import compile_for

RECORDS = Path(__file__).with_name("accepted.json")
CHIPS = "v5e", "v6e"
SHAPES = {"tokens": 64, "heads": 32, "kv_heads": 8, "head_size": 128, "page_size": 16}
DTYPES = "bfloat16", "float32"

NONE = "No kernel's fingerprint is on record, so today's may differ from the one it accepted."
SAME = "Today's kernel is one that it accepted, by its fingerprint."
CHANGED = "Today's kernel differs from each that it accepted, by its fingerprint."


def fingerprint(chip):
    texts = (lower_attention(TPUS[chip], "tpu", dtype=dtype, **SHAPES) for dtype in DTYPES)
    kernels = [kernel for text in texts for kernel in tpu_kernels(text)]
    return hashlib.sha256(json.dumps(kernels, sort_keys=True).encode()).hexdigest()[:16]


def status(path=RECORDS):
    """The sentence for the docs, or None if this version of JAX cannot tell."""
    if not (records := json.loads(path.read_text())):
        return NONE
    ours = {(r["chip"], r["fingerprint"]) for r in records if r["jax"] == jax.__version__}
    if not ours:
        return None
    return SAME if all((chip, fingerprint(chip)) in ours for chip in CHIPS) else CHANGED


def compile_for_real(chip):
    mesh = jax.sharding.Mesh(np.array(absent_devices(accelerator(chip), 1)), ("model",))
    attend = partial(paged_attention, scale=0.1, backend="tpu")
    for dtype in DTYPES:
        compile_for(mesh, attend, *abstract_arguments(dtype=dtype, **SHAPES))


def record(commit, path=RECORDS, compile_kernel=compile_for_real):
    records = json.loads(path.read_text())
    for chip in CHIPS:
        compile_kernel(chip)
        new = {"chip": chip, "fingerprint": fingerprint(chip), "jax": jax.__version__}
        if not any(new.items() <= old.items() for old in records):
            records.append(new | {"shapes": SHAPES, "dtypes": DTYPES, "commit": commit})
    path.write_text(json.dumps(records, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--record", action="store_true")
    without_devices()
    if parser.parse_args().record:
        described = subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True)
        record(described.strip())
    print(status() or f"No record is from JAX {jax.__version__}.")
