from eaglejax.kvcache.ledger import Ledger
from eaglejax.kvcache.sizes import PoolSizes

HASHES = [bytes([page]) for page in range(10)]


def ledger_after_reading(pages):
    """Pages of 4 and a window of 6, so a hit needs its last 2 pages in the sliding table."""
    ledger = Ledger(PoolSizes(4, 40, sliding=((6, 12),)))
    lease = ledger.open([], 0, 4 * pages)
    assert ledger.grow(lease, 4 * pages)
    ledger.publish(lease, HASHES, 4 * pages)
    return ledger, lease


def test_a_hit_holds_every_full_page_but_only_the_windows_sliding_ones():
    ledger, lease = ledger_after_reading(10)
    ledger.close(lease)
    hit = ledger.open(HASHES, ledger.match(HASHES), 41)
    assert ledger.held == [11, 3]
    assert hit.rows[0][:10] == lease.rows[0][:10]
    assert hit.rows[1][8:10] == lease.rows[1][8:10]


def test_a_hit_falls_back_to_the_last_window_that_is_still_cached():
    ledger, lease = ledger_after_reading(10)
    ledger.slide(lease, computed=40)  # all but pages 8 and 9
    evict = ledger.allocators[1].take
    evict(2 + 3)  # the free pages, then 7, 6 and 5
    assert [ledger.match(HASHES[:n]) for n in (10, 9, 5)] == [10, 5, 5]
    evict(5)
    assert [ledger.match(HASHES[:n]) for n in (10, 9)] == [10, 0]


def test_a_table_that_is_short_of_pages_leaves_the_others_untouched():
    ledger, lease = ledger_after_reading(10)
    assert ledger.held == [11, 10]
    assert not ledger.grow(lease, 13 * 4)
    assert ledger.grow(lease, 11 * 4)
    assert ledger.open([], 0, 20) is None
    assert ledger.held == [11, 11]
