"""Named arrays as an Orbax checkpoint."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eaglejax.models.tensors import Tensor, Tensors, damaged

_HEADER = "/.zarray"  # each array has one
_COMMIT_MARK = "commit_success.txt"


@contextmanager
def plain_zarr(**options: Any) -> Iterator[Any]:
    """An Orbax handler that writes a folder for each array.

    Its default store, OCDBT, is merged from parts that it finds with an unescaped glob. Under a
    path with brackets it finds none, and reports a save that holds nothing.
    """
    import orbax.checkpoint as ocp
    from absl.logging import get_absl_logger

    def is_news(record: logging.LogRecord) -> bool:  # it warns of no parts even when it wrote none
        return "Skipping merge of OCDBT" not in str(record.msg)

    get_absl_logger().addFilter(is_news)
    try:
        yield ocp.StandardCheckpointHandler(use_ocdbt=False, **options)
    finally:
        get_absl_logger().removeFilter(is_news)


def write_arrays(path: Path, arrays: Mapping[str, jax.Array]) -> None:
    import orbax.checkpoint as ocp  # slow to import, and most runs never need it

    # By default Orbax waits for every process of a distributed run.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    with (
        plain_zarr(multiprocessing_options=alone) as handler,
        ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer,
    ):
        checkpointer.save(path.resolve(), dict(arrays))
    # Orbax only asks whether the mark exists, but writes the absolute path in it.
    (path / _COMMIT_MARK).write_bytes(b"")


def open_arrays(path: Path) -> Tensors:
    """With TensorStore, on which Orbax is built, so that they are read one at a time.

    Orbax reads all at once, and if one fails, the others report to an event loop that has closed.
    """
    import tensorstore as ts

    with _whole(path):
        store = ts.KvStore.open({"driver": "file", "path": f"{path.resolve()}/"}).result()
        keys = (key.decode() for key in store.list().result())
        names = [key.removesuffix(_HEADER) for key in keys if key.endswith(_HEADER)]
        if not names:
            raise ValueError("it holds no arrays")
        zarr = {"driver": "zarr", "fill_missing_data_reads": False}
        arrays = {name: ts.open(zarr, kvstore=store / f"{name}/").result() for name in names}
    return {
        name: Tensor(array.shape, array.dtype.numpy_dtype, partial(_read, array, path))
        for name, array in arrays.items()
    }


def _read(array: Any, path: Path) -> np.ndarray:
    with _whole(path):
        return array.read().result()


@contextmanager
def _whole(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # TensorStore's one kind
        raise damaged(path, error) from error
