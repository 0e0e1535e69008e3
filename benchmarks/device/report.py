"""The check's results: one JSON file that grows a row at a time, and its tables in Markdown.

python -m benchmarks.device.report FILE
"""

import json
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def record(path: Path, step: str, results: dict[str, Any]) -> None:
    """Replace one step's results, and keep the others'."""
    report = json.loads(path.read_text()) if path.exists() else {}
    unfinished = path.with_name(path.name + ".part")
    unfinished.write_text(json.dumps(report | {step: results}, indent=1, ensure_ascii=False) + "\n")
    unfinished.replace(path)


def section(step: str, results: dict[str, Any]) -> str:
    """Return a step's heading and table, with its warnings and what stopped it."""
    heading = f"{step}: {results['device']}, JAX {results['jax']}, {results['seconds']} s"
    parts = [heading, *([table(results["rows"])] if results["rows"] else [])]
    parts += [f"Warning: {message}" for message in results.get("warnings", ())]
    if not results["finished"]:
        parts.append(f"Not finished: {results.get('error', 'it was stopped')}")
    return "\n\n".join(parts) + "\n"


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    columns.sort(key="Kernels".__eq__)  # the widest goes last
    cells = [[_cell(row.get(column)) for column in columns] for row in rows]
    return "\n".join(
        f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells)
    )


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.{2 if abs(value) < 100 else 0}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


if __name__ == "__main__":
    for step, results in json.loads(Path(sys.argv[1]).read_text()).items():
        print(section(step, results))
