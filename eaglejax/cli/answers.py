"""Writing the answers of `eaglejax generate` to a file, without losing an earlier one."""

import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TextIO, cast

from eaglejax.cli.prompt_files import Record
from eaglejax.cli.terminal import inert
from eaglejax.engine.outputs import RequestOutput
from eaglejax.errors import EaglejaxError

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")  # opened by the shell


@contextmanager
def open_output(path: Path | None, overwrite: bool) -> Iterator[TextIO]:
    """Open the output, or standard output for None.

    A regular file takes the name `path` only if the block succeeds. A stream is appended to.
    """
    if path is None:
        yield sys.stdout
        return
    with _writing(path):
        is_stream = path.exists() and not path.is_file()  # such as /dev/null or a pipe
    appends = is_stream or _DESCRIPTOR.fullmatch(str(path))
    with _opened(path, "a") if appends else _replacement(path, overwrite) as file:
        yield file


def write(file: TextIO, text: str) -> None:
    with nullcontext() if file is sys.stdout else _writing(file.name):
        file.write(text)


@contextmanager
def _replacement(path: Path, overwrite: bool) -> Iterator[TextIO]:
    """Write to a partial file, and rename it to `path`. On failure, keep it if it has answers."""

    def check_free() -> None:
        if path.exists() and not overwrite:
            raise EaglejaxError(f"{path} already exists: add --overwrite to replace it")

    check_free()
    real = Path(os.path.realpath(path))  # a link stays a link
    partial = real.with_name(f"{real.name[:48]}.{secrets.token_hex(4)}.partial")
    try:
        with _opened(partial, "x", known_as=path) as file:
            if real.exists():  # private answers stay private
                with suppress(OSError):  # not every file system has modes
                    shutil.copymode(real, partial)
            yield file
            with _writing(path):
                os.fsync(file.fileno())
        check_free()  # another run may have finished first
        with _writing(path):
            partial.replace(real)
    except BaseException:
        with suppress(OSError):
            if partial.stat().st_size:
                print(f"The answers so far are in {inert(str(partial))}", file=sys.stderr)
            else:
                partial.unlink()
        raise


@contextmanager
def _opened(path: Path, mode: str, known_as: Path | None = None) -> Iterator[TextIO]:
    with _writing(known_as or path):
        file = cast(TextIO, path.open(mode, encoding="utf-8", buffering=1))
    try:
        yield file
    finally:
        with _writing(known_as or path):
            file.close()


@contextmanager
def _writing(name: object) -> Iterator[None]:
    """Turn an `OSError` into a one-line error that names the file."""
    try:
        yield
    except OSError as error:
        raise EaglejaxError(f"cannot write {name}: {error.strerror}") from error


def as_json_lines(record: Record, result: RequestOutput) -> str:
    """Format a line for each sample: the record, then the answer. It is ASCII, so safe to print."""
    lines, prompt_logprobs = [], asdict(replace(result, outputs=[]))["prompt_logprobs"]
    for output in result.outputs:
        answer = asdict(output) | {"prompt_logprobs": prompt_logprobs}
        present = {key: value for key, value in answer.items() if value is not None}
        values = record.values
        kept = {_free_name(k, values) if k in present else k: v for k, v in values.items()}
        lines.append(json.dumps(kept | present) + "\n")
    return "".join(lines)


def _free_name(key: str, taken: Container[str]) -> str:
    """Rename a record's key that the answer would overwrite, such as a reference "text"."""
    while key in taken:
        key = f"input_{key}"
    return key


def as_text_lines(record: Record, result: RequestOutput) -> str:
    """Format a line for each sample, with line breaks escaped, so that line i answers prompt i."""
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
    return "".join(output.text.translate(escapes) + "\n" for output in result.outputs)
