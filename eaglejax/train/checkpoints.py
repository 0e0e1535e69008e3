"""Saving and restoring training checkpoints with Orbax, so that a stopped run can resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import jax
import orbax.checkpoint as ocp

from eaglejax.checkpoint.saved import plain_zarr
from eaglejax.errors import EaglejaxError, one_line
from eaglejax.train.step import TrainState

FORMAT = 1


@dataclass
class TrainProgress:
    """A run's counters and history. Checkpoints store these fields as JSON, by name."""

    steps: int = 0
    rows: int = 0  # answer tokens trained on
    seconds: float = 0.0
    losses: list[tuple[int, float]] = field(default_factory=list)  # (step, loss)
    acceptance: list[tuple[int, list[float]]] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoints:
    """A folder that keeps a run's latest checkpoint.

    `source` identifies the corpus and the initial head, so that no other run is resumed by mistake.
    """

    folder: Path
    source: str

    def exist(self) -> bool:
        with self._manager("read") as manager:
            return manager.latest_step() is not None

    def save(self, state: TrainState, progress: TrainProgress) -> None:
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(jax.tree.leaves(state)),
            run=ocp.args.JsonSave({"format": FORMAT, "source": self.source, **asdict(progress)}),
        )
        with self._manager("write") as manager:
            manager.save(progress.steps, args=items)

    def restore(self, like: TrainState) -> tuple[TrainState, TrainProgress]:
        """Load the latest checkpoint, with the structure and shardings of `like`."""
        run = self._restore("run", ocp.args.JsonRestore())
        if run.pop("format", None) != FORMAT or run.pop("source", None) != self.source:
            raise EaglejaxError(
                f"{self.folder} is from a run with other flags or another version of eaglejax: "
                "delete it, or choose another output folder"
            )
        arrays, structure = jax.tree.flatten(like)
        found = self._restore("arrays", ocp.args.StandardRestore(arrays))
        return jax.tree.unflatten(structure, found), TrainProgress(**run)

    def _restore(self, name: str, item: ocp.args.CheckpointArgs) -> dict:
        with self._manager("read") as manager:
            items = ocp.args.Composite(**{name: item})
            return manager.restore(manager.latest_step(), args=items)[name]

    @contextmanager
    def _manager(self, verb: str) -> Iterator[ocp.CheckpointManager]:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        folder, run = self.folder.resolve(), ocp.JsonCheckpointHandler()
        try:
            with (
                plain_zarr() as arrays,
                ocp.CheckpointManager(
                    folder, options=options, item_handlers={"arrays": arrays, "run": run}
                ) as manager,
            ):
                yield manager
        except Exception as error:  # Orbax has no exception of its own for a damaged checkpoint
            cause = one_line(error)[:200]
            advice = "; if it is damaged, delete it and run again" if verb == "read" else ""
            raise EaglejaxError(f"cannot {verb} {self.folder} ({cause}){advice}") from error
