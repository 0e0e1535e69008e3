"""Reference counts and the prefix cache for one page table, like vLLM's block pool."""

import hashlib
from array import array
from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable, Reversible, Sequence


def page_hash(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Hash a page with the hash before it. SHA-256, since a collision would leak a prompt."""
    return hashlib.sha256(previous + array("i", token_ids).tobytes()).digest()


def salt_hash(salt: str | None) -> bytes:
    """The hash that precedes a first page. It is longer than a page's, so it never equals one."""
    return b"" if salt is None else hashlib.sha512(salt.encode(errors="surrogatepass")).digest()


def common_pages(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    """Count the leading pages that two sequences share. Once their hashes differ, they stay so."""
    return bisect(range(min(len(first), len(second))), False, key=lambda i: first[i] != second[i])


class PageAllocator:
    """Hands out page ids. A page is in use, evictable (unused but cached), or free.

    Free pages go first. Then evictable ones do, least recently used first.
    """

    def __init__(self, pages: int) -> None:
        self._ref_counts = [0] * pages
        self._free = list(reversed(range(pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def used(self) -> int:
        return len(self._ref_counts) - self.available

    @property
    def has_free(self) -> bool:
        return bool(self._free)

    @property
    def evictable(self) -> Reversible[int]:
        """The unused but cached pages, in the order in which they would be evicted."""
        return self._evictable.keys()

    def references(self, page: int) -> int:
        return self._ref_counts[page]

    def find_cached(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the cached pages for these hashes, up to the first miss."""
        pages = []
        for digest in hashes:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def can_allocate(self, fresh: int, shared: Sequence[int] = ()) -> bool:
        return fresh + sum(page in self._evictable for page in shared) <= self.available

    def allocate(self, fresh: int, shared: Sequence[int] = ()) -> list[int]:
        """Take a reference to the `shared` pages and to `fresh` more. Ask `can_allocate` first."""
        for page in shared:
            self._evictable.pop(page, None)
        pages = [*shared, *(self._pop_page() for _ in range(fresh))]
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def free(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page. One that has none left becomes evictable, or free."""
        # Last page first, so that a prefix outlives the pages that are useless without it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            if page in self._hash_of:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def cache(self, page: int, digest: bytes) -> None:
        """Record a full page under its hash. Neither target nor drafter may write to it again."""
        if digest not in self._page_of:
            self._page_of[digest], self._hash_of[page] = page, digest

    def evict_first(self, page: int) -> None:
        """Put a page at the front of the queue for eviction, if it is in it."""
        if page in self._evictable:
            self._evictable.move_to_end(page, last=False)

    def evict(self, page: int) -> None:
        """Drop a page from the cache. It becomes free, unless it is in use."""
        del self._page_of[self._hash_of.pop(page)]
        if page in self._evictable:
            del self._evictable[page]
            self._free.append(page)

    def _pop_page(self) -> int:
        if not self._free:
            self.evict(next(iter(self._evictable)))
        return self._free.pop()
