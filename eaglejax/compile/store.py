"""The folder of compiled programs: a subfolder for each region, and a file for each program.

A file holds a checksum, the key as one line of JSON, and the program. It is written under another
name and then renamed, so processes share the folder without locks.
"""

import hashlib
import json
import logging
import math
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eaglejax.errors import EaglejaxError
from eaglejax.utils.system import cache_dir, private_folder

log = logging.getLogger(__name__)

Key = dict[str, str]

FOLDER = "compiled"
SUFFIX, UNFINISHED = ".program", ".program-part"
LIMIT_VARIABLE, DEFAULT_LIMIT_GB = "EAGLEJAX_CACHE_LIMIT_GB", 10


@dataclass(frozen=True)
class Entry:
    """One file in the store."""

    path: Path
    bytes: int
    used: float  # seconds since the epoch

    @property
    def region(self) -> str:
        return self.path.parent.name

    def key(self) -> Key | None:
        """Read the key, without the program. Return None if the file is damaged or gone."""
        with suppress(OSError, ValueError), self.path.open("rb") as file:
            file.readline()
            if isinstance(key := json.loads(file.readline()), dict):
                return {name: str(text) for name, text in key.items()}
        return None


class Store:
    """Reads and writes programs, within a size limit. A disk error warns once, and is a miss."""

    def __init__(self) -> None:
        self.folder, self.limit = cache_dir() / FOLDER, _limit_bytes()
        self._warned = False

    def open(self, region: str) -> bool:
        """Make a region's folder, and return whether it may be used.

        It must be private, because whoever can write to it can run code in this process.
        """
        if self.limit == 0:
            return False
        try:
            private_folder(private_folder(self.folder) / region)
        except OSError as error:
            self._warn(error)
            return False
        return True

    def read(self, region: str, key: Key) -> bytes | None:
        path = self._path(region, key)
        try:
            checksum, _, content = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        stored_key, _, program = content.partition(b"\n")
        if checksum != _checksum(content) or stored_key != _encode(key):
            log.info("%s is damaged, and will be compiled again", path)
            return None
        with suppress(OSError):
            os.utime(path)  # marks it as recently used
        return program

    def write(self, region: str, key: Key, program: bytes) -> None:
        path, content = self._path(region, key), _encode(key) + b"\n" + program
        data = _checksum(content) + b"\n" + content
        if len(data) > self.limit:
            self._warn(f"one takes {len(data) / 1e9:.2g} GB, which is over {LIMIT_VARIABLE}")
            return
        try:
            self._shrink_to(self.limit - len(data))
            _write_atomically(path, data)
        except OSError as error:
            self._warn(error)

    def entries(self, region: str = "*", suffix: str = SUFFIX) -> list[Entry]:
        """List the entries, the most recently used first."""
        found = []
        for path in self.folder.glob(f"{region}/*{suffix}"):
            with suppress(OSError):  # another process has just removed it
                status = path.stat()
                found.append(Entry(path, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: -entry.used)

    def clear(self) -> None:
        self._shrink_to(-1)

    def _shrink_to(self, room: int) -> None:
        """Evict the least recently used files, unfinished ones included, down to `room` bytes."""
        files = self.entries(suffix=f"{SUFFIX}*")
        total = sum(entry.bytes for entry in files)
        while files and total > room:
            oldest = files.pop()
            oldest.path.unlink(missing_ok=True)
            total -= oldest.bytes

    def _path(self, region: str, key: Key) -> Path:
        return self.folder / region / (_checksum(_encode(key))[:32].decode() + SUFFIX)

    def _warn(self, cause: object) -> None:
        if not self._warned:
            log.warning("Compiled programs cannot be kept in %s: %s", self.folder, cause)
        self._warned = True


def _write_atomically(path: Path, data: bytes) -> None:
    descriptor, unfinished = tempfile.mkstemp(UNFINISHED, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= (limit := float(text) * 1e9) < math.inf:
            return int(limit)
    raise EaglejaxError(f"{LIMIT_VARIABLE} must be a number of gigabytes, 0 or more, not {text!r}")


def _encode(key: Key) -> bytes:
    return json.dumps(key, sort_keys=True).encode()


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
