"""`eaglejax cache`: list or clear the compile cache."""

from datetime import datetime
from typing import Annotated, Any, Literal

from typer import Argument

from eaglejax.cli.flags import AsJson
from eaglejax.cli.terminal import inert, show_json, show_table
from eaglejax.compile.store import Entry, Key, Store
from eaglejax.errors import EaglejaxError

HEADER = ("Region", "Hash", "Size", "Target", "Drafter", "Device", "MB", "Last used")


def cache(
    action: Annotated[Literal["list", "clear"], Argument(help="What to do.")] = "list",
    as_json: AsJson = False,
) -> None:
    """List the compiled programs on disk, or clear them."""
    store = Store()
    try:
        entries = [_describe(entry) for entry in store.entries()]
        if action == "clear":
            store.clear()
    except OSError as error:
        raise EaglejaxError(f"cannot {action} {store.folder}: {error.strerror}") from error
    total = sum(entry["bytes"] for entry in entries)
    summary = f"{len(entries)} programs, {total / 1e6:,.1f} MB, in {inert(str(store.folder))}"
    if as_json:
        show_json({"folder": str(store.folder), "limit_bytes": store.limit, "entries": entries})
    elif action == "clear":
        print(f"Removed {summary}")
    else:
        if entries:
            show_table(HEADER, [_row(entry) for entry in entries])
        print(f"{summary} (limit {store.limit / 1e9:g} GB)")


def _describe(entry: Entry) -> dict[str, Any]:
    return {
        "region": entry.region,
        "hash": entry.path.stem,
        "bytes": entry.bytes,
        "last_used": datetime.fromtimestamp(entry.used).isoformat(" ", "seconds"),
        "key": entry.key(),
    }


def _row(entry: dict[str, Any]) -> list[str]:
    key = entry["key"] or {}
    return [
        entry["region"],
        entry["hash"][:12],
        key.get("size", "" if key else "damaged"),
        _model(key, "target"),
        _model(key, "drafter"),
        key.get("device_kind", ""),
        f"{entry['bytes'] / 1e6:,.1f}",
        entry["last_used"],
    ]


def _model(key: Key, role: str) -> str:
    """Describe the target or the drafter by its layers and width, since a key holds no name."""
    own = {name.rpartition(".")[2]: text for name, text in key.items() if name.startswith(role)}
    if not own.keys() >= {"layers", "hidden_size", "dtype"}:
        return key.get(role, "")
    return f"{own['layers'].removesuffix(' items')} x {own['hidden_size']} {own['dtype']}"
