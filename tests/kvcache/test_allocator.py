from eaglejax.kvcache.allocator import PageAllocator, page_hash


def cached(allocator, *names):
    pages = allocator.allocate(len(names))
    for page, name in zip(pages, names, strict=True):
        allocator.cache(page, name)
    allocator.free(pages)
    return pages


def test_free_pages_go_first_then_the_least_recently_used_from_its_end():
    allocator = PageAllocator(5)
    first, second = cached(allocator, b"a", b"ab"), cached(allocator, b"x", b"xy")
    allocator.free(allocator.allocate(0, first))
    allocator.allocate(2)
    assert allocator.find_cached([b"a", b"ab"]) == first
    assert allocator.find_cached([b"x", b"xy"]) == second[:1]


def test_a_shared_page_is_held_until_its_last_holder_leaves():
    allocator = PageAllocator(2)
    pages = cached(allocator, b"a")
    holders = [allocator.allocate(0, pages), allocator.allocate(0, pages)]
    allocator.free(holders.pop())
    assert allocator.available == 1
    allocator.free(holders.pop())
    assert allocator.available == 2


def test_a_cached_page_cannot_be_both_shared_and_evicted():
    allocator = PageAllocator(2)
    pages = cached(allocator, b"a")
    assert allocator.can_allocate(1, pages)
    assert not allocator.can_allocate(2, pages)


def test_a_hash_covers_the_text_before_its_page():
    assert page_hash(page_hash(b"", [1]), [3]) != page_hash(page_hash(b"", [2]), [3])
