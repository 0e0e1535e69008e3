"""Running one step of the check. Each is a module whose `measure` yields the rows of a table."""

import importlib
import logging
import sys
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks.device.report import Row, record, section
from benchmarks.device.sizes import Sizes


class Warnings(logging.Handler):
    """Keeps eaglejax's warnings, which say when a kernel gave way to a slower path, and why."""

    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._messages:
            self._messages.append(message)


def run_step(step: str, sizes: Sizes, report: Path, commit: str) -> None:
    """Run `module` or `module:case`, and save each row as it comes."""
    device, start = jax.devices()[0], time.perf_counter()
    if device.platform == "cpu" and not sizes.is_rehearsal:
        sys.exit("JAX finds no TPU or GPU. To try the check on a CPU, rehearse it.")
    module, *case = step.split(":")
    has_targets = "H100" in device.device_kind and sizes == Sizes()
    results: dict[str, Any] = {"finished": False, "rows": [], "warnings": []}
    results |= {"device": device.device_kind, "jax": jax.__version__, "commit": commit}
    results |= {"runtime": device.client.platform_version, "sizes": vars(sizes)}

    def save() -> None:
        results["seconds"] = round(time.perf_counter() - start)
        record(report, step, results)

    save()
    logging.getLogger("eaglejax").addHandler(warnings := Warnings(results["warnings"]))
    try:
        for row in importlib.import_module(f"benchmarks.device.{module}").measure(sizes, *case):
            results["rows"].append(as_reported(row, has_targets))
            save()
        results["finished"] = True
    except (Exception, SystemExit) as error:
        results["error"] = f"{type(error).__name__}: {error}"
        raise
    finally:
        logging.getLogger("eaglejax").removeHandler(warnings)
        save()
        print(section(step, results), flush=True)


def as_reported(row: Row, has_targets: bool) -> Row:
    """Round the figures. Targets are for an H100 at the default shapes, so elsewhere drop them."""
    return {
        column: round(value, 3) if isinstance(value, float) else value
        for column, value in row.items()
        if has_targets or not column.startswith("Target")
    }
