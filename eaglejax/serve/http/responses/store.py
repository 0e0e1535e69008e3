"""Keeps responses in memory, up to a number of bytes and for a limited time."""

import json
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from eaglejax.errors import short_repr
from eaglejax.serve.http.errors import HttpError
from eaglejax.serve.http.responses.items import Item, without_logprobs

MAX_STORED_BYTES = 256 * 2**20
KEEP_SECONDS = 24 * 3600
# More than Python spends on the objects and table entries that hold one item, or one response.
_ITEM_OVERHEAD, _RESPONSE_OVERHEAD = 384, 1024


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


class History:
    """A conversation's items as JSON. It shares those of `earlier`, so a chain holds each once."""

    def __init__(self, items: Iterable[Item], earlier: "History | None" = None) -> None:
        self.earlier = earlier
        self.own = {item["id"]: encode(without_logprobs(item)) for item in items}
        own_bytes = sum(map(len, self.own.values()))
        self.memory = own_bytes + _ITEM_OVERHEAD * (len(self.own) + 1)
        # These two include the earlier items.
        self.total_bytes: int = own_bytes + (earlier.total_bytes if earlier else 0)
        self.total_memory: int = self.memory + (earlier.total_memory if earlier else 0)
        self.holders = 0  # the stored responses and later histories that keep it in the store

    def items(self) -> list[tuple[str, bytes]]:
        """Return the id and the JSON of every item, oldest first."""
        newest_first: list[tuple[str, bytes]] = []
        history: History | None = self
        while history is not None:
            newest_first += reversed(history.own.items())
            history = history.earlier
        return newest_first[::-1]


class Stored(NamedTuple):
    body: bytes  # the response's JSON
    input: History
    history: History  # the input, and then the output
    expires_at: float

    def own_items(self) -> dict[str, bytes]:
        return self.input.own | self.history.own


class ResponseStore:
    """Drops the oldest responses first. A response keeps the whole conversation that led to it."""

    def __init__(
        self, max_bytes: int = MAX_STORED_BYTES, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.used_bytes = 0
        self._max_bytes, self._clock = max_bytes, clock
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._items: dict[str, bytes] = {}

    def add(self, response: dict[str, Any], given: History) -> bool:
        """Store a response to the input `given`. Return False if it is too large to keep."""
        history = History(response["output"], given)
        stored = Stored(encode(response), given, history, self._clock() + KEEP_SECONDS)
        if len(stored.body) + _RESPONSE_OVERHEAD + history.total_memory > self._max_bytes:
            return False
        self._responses[response["id"]] = stored
        self._items |= stored.own_items()
        self._count(stored, 1)
        self._trim()
        return True

    def get(self, response_id: str, field: str = "response_id") -> Stored:
        """Find a response, or raise a 404 that blames `field`."""
        self._trim()
        if response_id not in self._responses:
            raise _not_found("response", response_id, field)
        return self._responses[response_id]

    def item(self, item_id: str, field: str) -> bytes:
        """Find an item of a stored response's input or output, or raise likewise."""
        self._trim()
        if item_id not in self._items:
            raise _not_found("item", item_id, field)
        return self._items[item_id]

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        self._drop(response_id)

    def _trim(self) -> None:
        now = self._clock()
        while self._responses:
            response_id, oldest = next(iter(self._responses.items()))
            if self.used_bytes <= self._max_bytes and oldest.expires_at > now:
                break
            self._drop(response_id)

    def _drop(self, response_id: str) -> None:
        stored = self._responses.pop(response_id)
        for item_id in stored.own_items():
            del self._items[item_id]
        self._count(stored, -1)

    def _count(self, stored: Stored, change: int) -> None:
        """Count a response in (1) or out (-1), with each history that nothing else holds."""
        self.used_bytes += change * (len(stored.body) + _RESPONSE_OVERHEAD)
        history: History | None = stored.history
        while history is not None:
            was_held = history.holders > 0
            history.holders += change
            if was_held == (history.holders > 0):
                break
            self.used_bytes += change * history.memory
            history = history.earlier


def _not_found(kind: str, name: str, field: str) -> HttpError:
    return HttpError(404, f"{field}: no {kind} is stored with the id {short_repr(name)}", field)
