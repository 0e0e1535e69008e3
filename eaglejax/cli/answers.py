"""Where `eaglejax generate` writes the answers to a file of prompts."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TextIO

from eaglejax.cli.prompt_files import Record
from eaglejax.engine.outputs import RequestOutput
from eaglejax.errors import EaglejaxError


@contextmanager
def open_output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    try:
        with path.open("w", encoding="utf-8", buffering=1) as file:
            yield file
    except OSError as error:
        raise EaglejaxError(f"cannot write {path}: {error.strerror}") from error


def as_json_lines(record: Record, result: RequestOutput) -> str:
    """A line for each sample: the record as it came, and the answer. ASCII, so safe to print."""
    lines, prompt_logprobs = [], asdict(replace(result, outputs=[]))["prompt_logprobs"]
    for output in result.outputs:
        answer = asdict(output) | {"prompt_logprobs": prompt_logprobs}
        stated = {key: value for key, value in answer.items() if value is not None}
        # A key of the record's own, such as a reference "text", is kept under another name.
        kept = {f"input_{k}" if k in stated else k: v for k, v in record.values.items()}
        lines.append(json.dumps(kept | stated) + "\n")
    return "".join(lines)


def as_text_lines(record: Record, result: RequestOutput) -> str:
    """A line for each sample, its line breaks escaped, so that line i answers prompt i."""
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
    return "".join(output.text.translate(escapes) + "\n" for output in result.outputs)
