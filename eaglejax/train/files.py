"""Writing a file so that a crash leaves either all of it or none."""

import os
from pathlib import Path

from eaglejax.errors import EaglejaxError


def write_atomically(path: Path, content: bytes) -> None:
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise EaglejaxError(f"cannot write {path}: {error.strerror}") from error
