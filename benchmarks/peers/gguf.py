"""GGUF files, made by llama.cpp's own converter and kept beside its build."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HOME = Path(__file__).parents[2] / ".venv-peers"  # the Makefile's rule fills it
EXTRAS = HOME / "extras"  # what the converter and the bindings need beyond `.venv`
BINARIES = HOME / "llama.cpp/build/bin"
CONVERTER = HOME / "llama.cpp/convert_hf_to_gguf.py"


class Unsupported(Exception):
    """llama.cpp cannot run this model as it is. The message is one line."""


@dataclass(frozen=True)
class Head:
    """A draft head's folder, and the settings that eaglejax read from it."""

    folder: Path
    kind: str
    aux_layers: tuple[int, ...]
    norm_output: bool


def convert(folder: Path, precision: str, *flags: str | Path) -> Path:
    """Convert a model, or find it converted. `precision` is its matrices': F16, BF16 or Q8_0."""
    files = [CONVERTER, *sorted(folder.iterdir())]
    stamps = [(file.resolve(), file.stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(repr((stamps, flags)).encode()).hexdigest()[:16]
    path = HOME / "gguf" / f"{key}-{precision}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")  # an interrupted conversion must not pass for a file
    output = ["--outtype", precision.lower(), "--outfile", partial]
    done = subprocess.run(
        [sys.executable, CONVERTER, folder, *output, *flags],
        env=os.environ | {"PYTHONPATH": str(EXTRAS)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise Unsupported(f"its converter fails ({reason})")
    return partial.rename(path)


def convert_head(head: Head, target: Path, target_layers: int) -> Path:
    """Convert an EAGLE-3 head to Q8_0, its fastest form, since drafts do not change the answer."""
    if not head.kind.startswith("EAGLE-3"):
        raise Unsupported(f"the head is of another kind, {head.kind}")
    path = convert(head.folder, "Q8_0", "--target-model-dir", target)
    if dropped := dropped_settings(head, target_layers):
        raise Unsupported(f"its converter silently drops the head's {' and '.join(dropped)}")
    return path


def dropped_settings(head: Head, target_layers: int) -> list[str]:
    """List the head's settings that conversion loses, which would unfairly slow llama.cpp."""
    config = json.loads((head.folder / "config.json").read_text())
    usual = [2, target_layers // 2, target_layers - 3]
    its_layers = config.get("eagle_aux_hidden_state_layer_ids") or usual
    dropped = {"norm_output": head.norm_output, "aux layers": its_layers != list(head.aux_layers)}
    return [name for name, is_dropped in dropped.items() if is_dropped]
