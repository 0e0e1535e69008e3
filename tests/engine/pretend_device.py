"""The round's reads and writes in plain Python, to try the scheduler on thousands of steps.

A slot holds the text up to and including its own token, and a recurrent state the text that it has
taken in. So any wrong read shows.
"""

from dataclasses import dataclass

from eaglejax.engine.request import SampledToken
from eaglejax.engine.schedule import Result

TARGET, DRAFT, GUESS = "target", "draft", "a rejected guess"


def next_token(text):
    return hash(tuple(text)) % 3


@dataclass
class Row:
    text: list
    computed: int
    shared: int
    max_length: int


class PretendDevice:
    def __init__(self, sizes, random):
        self.sizes, self.random = sizes, random
        self.rows, self.slots, self.states = {}, {}, {}

    def run(self, schedule):
        """As on a device, all of a step's writes come before its reads."""
        for seat in schedule.admitted:
            request, start = seat.request, max(seat.shared - self.sizes.rerun_tokens, 0)
            self.rows[seat] = Row(list(request.token_ids), start, seat.shared, request.max_length)
        live = [w for w in schedule.work if len(self.rows[w.seat].text) < w.seat.request.max_length]
        starts = {work: self.rows[work.seat].computed for work in live}
        for work in live:
            if work.tree_size > 1:
                self._propose(work.seat, schedule.shape)
        results = {work: self._verify_and_extend(work) for work in live}
        if self.sizes.snapshots:
            self._recur(starts)
        for work, start in starts.items():
            end = self.rows[work.seat].computed
            self._read(work.seat, TARGET, start, end)
            self._read(work.seat, DRAFT, start + 1, end + 1)
        return [results.get(work, Result([], [], 0)) for work in schedule.work]

    def _recur(self, starts):
        """In any order of sequences, since a device promises none."""
        for work, start in self.random.sample(list(starts.items()), len(starts)):
            seat, row = work.seat, self.rows[work.seat]
            held = seat.pages.snapshots.held
            size, early = self.sizes.page_size, self.sizes.rerun_tokens
            homes = {pages * size - early: slot for pages, slot in held.items()}
            own = f"row {seat.row}"
            assert not start or self.states[homes.get(start, own)] == row.text[:start]
            for computed in range(start + 1, row.computed + 1):
                if computed in homes or computed == row.computed:
                    self.states[homes.get(computed, own)] = row.text[:computed]

    def _propose(self, seat, shape):
        root = self.rows[seat].computed
        self._read(seat, DRAFT, root, root + 1)
        self._read(seat, TARGET, root - 2, root)  # a drafter with no KV sees `window + 1` slots
        self._write(seat, DRAFT, root + 1, root + 1 + shape.draft_slots, GUESS)

    def _verify_and_extend(self, work):
        row = self.rows[work.seat]
        start, emitted = row.computed, []
        self._write(work.seat, TARGET, start + work.known, start + work.tokens, GUESS)
        for _ in range(self.random.randint(1, work.tree_size) if work.tree_size else 0):
            if len(row.text) < row.max_length:
                row.text.append(next_token(row.text))
                emitted.append(SampledToken(row.text[-1], 0.0, 1, ()))
        row.computed += work.known + max(len(emitted) - 1, 0)
        self._write(work.seat, TARGET, max(start, row.shared), row.computed)
        self._write(work.seat, DRAFT, start + 1, min(row.computed + 1, row.max_length - 1))
        return Result([], emitted, max(len(emitted) - 1, 0))

    def _write(self, seat, model, start, end, value=None):
        text = self.rows[seat].text
        for table in range(len(self.sizes.tables)):
            for slot in range(start, end):
                self.slots[self._place(seat, model, table, slot)] = value or text[: slot + 1]

    def _read(self, seat, model, first_query, end):
        row = self.rows[seat]
        for table, (window, _) in enumerate(self.sizes.tables):
            oldest = first_query - window + 1 if window else 0
            for slot in range(max(oldest, model == DRAFT), min(end, row.max_length - 1)):
                assert self.slots[self._place(seat, model, table, slot)] == row.text[: slot + 1]

    def _place(self, seat, model, table, slot):
        entry, offset = divmod(slot, self.sizes.page_size)
        assert entry >= seat.pages.first_held[table], "this page was given back"
        return model, table, seat.pages.page_ids[table][entry], offset
