"""Why a program was not in the cache."""

from collections.abc import Iterable

from eaglejax.compile.store import Entry, Key

FIELDS_SHOWN = 4


def explain_miss(key: Key, entries: Iterable[Entry]) -> str | None:
    """The fields in which the nearest entry differs, or None if there is nothing to tell."""
    others = filter(None, (entry.key() for entry in entries))
    changes = min((_changes(other, key) for other in others), key=len, default=[])
    if len(changes) > FIELDS_SHOWN:
        changes[FIELDS_SHOWN:] = [f"and {len(changes) - FIELDS_SHOWN} more"]
    return "; ".join(changes) or None


def _changes(old: Key, new: Key) -> list[str]:
    return [
        f"{name} ({old.get(name) or 'unset'} -> {new.get(name) or 'unset'})"
        for name in new | old
        if old.get(name) != new.get(name)
    ]
