"""The output folder: the finished head at its top, and the corpus and checkpoints in `work`."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from eaglejax.checkpoint.files import ADAPTER_CONFIG
from eaglejax.checkpoint.saved import MANIFEST, Saved
from eaglejax.checkpoint.source import is_head
from eaglejax.draft.loading.locate import LOCAL_TARGET_FILE
from eaglejax.errors import EaglejaxError
from eaglejax.train.export.card import CARD, PLOT, layout_in_card
from eaglejax.utils.system import write_atomically

_CONFIGS = ("config.json", MANIFEST)  # a loader recognises a head by one of these
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_HEAD_FILES = (*_CONFIGS, *_WEIGHT_FILES, CARD, PLOT)
_STANDARD_HEAD = ("config.json", "model.safetensors")  # in every layout but our own
_SAVED_WEIGHTS = "weights-" + "[0-9a-f]" * 32


class Output:
    """The paths of an output folder, and the crash-safe replacement of the head in it."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self._overwrite = folder, overwrite
        self.work = folder / "work"
        self.corpus = self.work / "corpus"
        self.checkpoints = self.work / "checkpoints"
        self.skipped = self.work / "skipped.txt"
        self.local_target = folder / LOCAL_TARGET_FILE
        self.lock = self.work / "lock"
        self.mark = self.work / ".eaglejax"  # marks `work` as ours; lists the published files
        self._incoming, self._replaced = folder / ".incoming-head", folder / ".replaced-head"
        self._ready = self.work / "ready"
        self._scratch = self.work / "scratch"

    def check_replaceable(self) -> None:
        """Refuse to replace files that training did not write, or any without `--overwrite`."""
        present = [path for path in self._head_files() if not self._is_copy_of_ready(path)]
        _refuse_another_model(self.folder, present)
        ours = self._published(present)
        if foreign := [path.name for path in present if path not in ours]:
            raise EaglejaxError(
                f"{self.folder} already holds {', '.join(foreign)}, which training did not write "
                "or which changed since. Not even --overwrite replaces that: move it away, "
                "or choose another folder"
            )
        if present and not self._overwrite:
            raise EaglejaxError(
                f"{self.folder} already holds {present[0].name}: add --overwrite to replace it"
            )

    def foreign_work(self) -> list[Path]:
        """List what a run would delete from a `work` folder that training did not create."""
        files = self.skipped, self.local_target, self.lock
        removed = (self.checkpoints, *files, self._ready, self._scratch)
        return [] if self.mark.exists() else [path for path in removed if path.exists()]

    def keep_work_out_of_uploads(self) -> None:
        """Write a `.gitignore`, which `hf upload` obeys too: the corpus holds the user's data."""
        with suppress(FileExistsError), (self.folder / ".gitignore").open("x") as file:
            file.write(f"{self.work.name}/\n")

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield a folder to write the head in. It becomes ready to publish when the block ends."""
        _remove(self._scratch)
        yield self._scratch
        _remove(self._ready)
        self._scratch.rename(self._ready)

    def publish(self) -> None:
        """Move the staged head into place, and delete the checkpoints so a new run starts anew."""
        self.check_replaceable()  # again, as hours may have passed
        _remove(self._incoming)
        try:  # do everything that needs disk space before touching the old head
            for path in self._ready.iterdir():
                if path.is_dir():
                    shutil.copytree(path, self._incoming / path.name)
                else:
                    write_atomically(self._incoming / path.name, path.read_bytes())
            # The old head is listed too, since a failed swap brings it back.
            listed = [*self._head_files(), *self._incoming.iterdir()]
            write_atomically(self.mark, "\n".join(map(_signature, listed)).encode())
            self._swap_heads()
        finally:
            self.undo_swap()
            _remove(self._incoming)
        for path in (
            self._ready,
            self.checkpoints,
        ):  # rename first, so neither is left half removed
            _remove(self._scratch)
            with suppress(FileNotFoundError):
                path.rename(self._scratch)
        _remove(self._scratch)

    def undo_swap(self) -> None:
        """Restore the old head after an interrupted swap. This is safe to repeat."""
        if not (self._replaced.exists() and self._incoming.exists()):
            return
        for path in self._head_files():
            # An old file may be identical to a new one that has not been moved in yet.
            if self._is_copy_of_ready(path) and not (self._incoming / path.name).exists():
                path.rename(self._incoming / path.name)
        for path in _configs_last(self._replaced):
            if not os.path.lexists(self.folder / path.name):
                path.rename(self.folder / path.name)
        _remove(self._replaced)

    def _swap_heads(self) -> None:
        """Swap the heads, config out first and in last, so that no loader sees a mixture."""
        _remove(self._replaced)
        self._replaced.mkdir()
        for path in self._head_files():
            path.rename(self._replaced / path.name)
        for path in _configs_last(self._incoming):
            path.rename(self.folder / path.name)
        self._incoming.rmdir()  # this commits the swap
        _remove(self._replaced)

    def _head_files(self) -> list[Path]:
        named = (self.folder / name for name in _HEAD_FILES)
        return [*filter(os.path.lexists, named), *self.folder.glob(_SAVED_WEIGHTS)]

    def _is_copy_of_ready(self, path: Path) -> bool:
        ready = self._ready / path.name
        return ready.exists() and _signature(path) == _signature(ready)

    def _published(self, paths: list[Path]) -> list[Path]:
        """Keep the paths that training wrote. If `work` is gone, an unedited card is the proof."""
        if signatures := _text_of(self.mark).splitlines():
            return [path for path in paths if _signature(path) in signatures]
        if (layout := layout_in_card(_text_of(self.folder / CARD))) is None:
            return []
        saved = Saved.find(self.folder) if layout == "eaglejax" else None
        head = (MANIFEST, saved.manifest.text("weights")) if saved else _STANDARD_HEAD
        return [path for path in paths if path.name in (*head, CARD, PLOT)]


@contextmanager
def claim_output(folder: Path, overwrite: bool) -> Iterator[Output]:
    """Lock the output folder, failing now rather than hours later if the head cannot go there."""
    output = Output(folder, overwrite)
    try:
        if taken := output.foreign_work():
            raise EaglejaxError(f"{taken[0]} is not from a training run: choose another folder")
        if not output.mark.exists():  # leave nothing in a folder that is refused
            output.check_replaceable()
        output.work.mkdir(parents=True, exist_ok=True)
        output.mark.touch()
        with FileLock(output.lock, timeout=0):
            output.undo_swap()
            output.check_replaceable()
            yield output
    except Timeout:
        raise EaglejaxError(f"another run is training into {folder}") from None
    except OSError as error:
        if error.errno is None:  # no system call failed: a library that would not load, say
            raise
        raise EaglejaxError(f"cannot write to {folder}: {error.strerror}") from error


def _refuse_another_model(folder: Path, present: list[Path]) -> None:
    """Refuse a folder that holds a target or an adapter, whose files may be named like a head's."""
    cause = ""
    if not (folder / ADAPTER_CONFIG).exists():
        try:
            if {path.name for path in present} <= {CARD, PLOT} or is_head(folder):
                return
        except EaglejaxError as error:
            cause = f", or a damaged one ({error})"
    raise EaglejaxError(f"{folder} holds a model that is not a head{cause}: choose another folder")


def _signature(path: Path) -> str:
    """Return a file's digest and name, or just the name of a weights folder, which is unique."""
    if not path.is_file():
        return path.name
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}"


def _text_of(path: Path) -> str:
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""


def _configs_last(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda path: path.name in _CONFIGS)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
