"""One table's pages: how many sequences hold each, and which hold a known prefix."""

import hashlib
from array import array
from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def page_hash(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a page by all the text up to its end. A collision would leak another's text."""
    return hashlib.sha256(previous + array("i", token_ids).tobytes()).digest()


def salt_hash(salt: str | None) -> bytes:
    """What precedes a text's first page. It is longer than a page's hash, so it is never one."""
    return b"" if salt is None else hashlib.sha512(salt.encode(errors="surrogatepass")).digest()


def common_pages(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    """How many leading pages two texts share. Once their hashes differ, they always do."""
    return bisect(range(min(len(first), len(second))), False, key=lambda i: first[i] != second[i])


class PageAllocator:
    """A page is held, or cached (unheld but published), or free. Cached ones go oldest first."""

    def __init__(self, pages: int) -> None:
        self._ref_counts = [0] * pages
        self._free = list(reversed(range(pages)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def find_cached(self, hashes: Iterable[bytes]) -> list[int]:
        """The published pages for as many leading hashes as have one."""
        pages = []
        for name in hashes:
            if name not in self._page_of:
                break
            pages.append(self._page_of[name])
        return pages

    def can_allocate(self, fresh: int, shared: Sequence[int] = ()) -> bool:
        return fresh + sum(page in self._cached for page in shared) <= self.available

    def allocate(self, fresh: int, shared: Sequence[int] = ()) -> list[int]:
        """Hold the `shared` pages and `fresh` more. Ask `can_allocate` first."""
        for page in shared:
            self._cached.pop(page, None)
        pages = [*shared, *(self._vacate() for _ in range(fresh))]
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def free(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives the pages that are useless without it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            if page in self._hash_of:
                self._cached[page] = None
            else:
                self._free.append(page)

    def cache(self, page: int, name: bytes) -> None:
        """Offer a full page, whose target and draft slots will not be written again."""
        if name not in self._page_of:
            self._page_of[name], self._hash_of[page] = page, name

    def evict_first(self, name: bytes) -> None:
        """If that page is cached, it goes first."""
        if (page := self._page_of.get(name, -1)) in self._cached:
            self._cached.move_to_end(page, last=False)

    def _vacate(self) -> int:
        if self._free:
            return self._free.pop()
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page
