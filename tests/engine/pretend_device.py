"""The round's reads and writes in plain Python, to try the scheduler on thousands of steps.

A slot holds the text up to and including its own token, and a recurrent state the text that it has
taken in. So any wrong read shows. Like a runner in another process, it knows only what a pickled
`SchedulerOutput` tells it.
"""

import pickle
from collections import defaultdict
from dataclasses import dataclass, field

from eaglejax.engine.scheduler_output import SampledToken, StepResult

TARGET, DRAFT, GUESS = "target", "draft", "a rejected guess"


def next_token(text):
    return hash(tuple(text)) % 3


@dataclass
class Row:
    index: int
    text: list
    computed: int
    shared: int
    max_length: int
    tables: dict = field(default_factory=lambda: defaultdict(dict))
    first_held: list = ()


class PretendDevice:
    def __init__(self, sizes, random):
        self.sizes, self.random = sizes, random
        self.rows, self.slots, self.states = {}, {}, {}

    def run(self, step, running):
        """As on a device, all of a step's writes come before its reads.

        `running` serves only to check that no page is used after it was freed.
        """
        pickled = pickle.dumps(step)
        assert b"engine.request" not in pickled
        step = pickle.loads(pickled)
        for new in step.new:
            assert new.computed == max(new.shared - self.sizes.rerun_tokens, 0)
            text = list(new.token_ids)
            self.rows[new.row] = Row(new.row, text, new.computed, new.shared, new.max_length)
        for table, row, start, entries in step.table_updates:
            self.rows[row].tables[table].update(enumerate(entries, start))
        for each in running:
            self.rows[each.row].first_held = each.pages.first_held

        scheduled = {each: self.rows[each.row] for each in step.scheduled}
        live = {each: row for each, row in scheduled.items() if len(row.text) < row.max_length}
        starts = [(row, row.computed) for row in live.values()]
        for each, row in live.items():
            if each.tree_size > 1:
                self._propose(row, step.shape)
        results = {each: self._verify(row, each) for each, row in live.items()}
        if self.sizes.snapshots:
            self._recur(starts)
        for row, start in starts:
            self._read(row, TARGET, start, row.computed)
            self._read(row, DRAFT, start + 1, row.computed + 1)
        return [results.get(each, StepResult([], [], 0)) for each in step.scheduled]

    def _recur(self, starts):
        """In any order of sequences, since a device promises none."""
        size, early = self.sizes.page_size, self.sizes.rerun_tokens
        for row, start in self.random.sample(starts, len(starts)):
            snapshots = row.tables[len(self.sizes.tables)]
            homes = {(entry + 1) * size - early: slot for entry, slot in snapshots.items()}
            assert not start or self.states[homes.get(start, row.index)] == row.text[:start]
            for computed in range(start + 1, row.computed + 1):
                if computed in homes or computed == row.computed:
                    self.states[homes.get(computed, row.index)] = row.text[:computed]

    def _propose(self, row, shape):
        root = row.computed
        self._read(row, DRAFT, root, root + 1)
        self._read(row, TARGET, root - 2, root)  # a drafter with no KV sees `window + 1` slots
        self._write(row, DRAFT, root + 1, root + 1 + shape.draft_slots, GUESS)

    def _verify(self, row, scheduled):
        start, emitted = row.computed, []
        self._write(row, TARGET, start + scheduled.known, start + scheduled.tokens, GUESS)
        for _ in range(self.random.randint(1, scheduled.tree_size) if scheduled.tree_size else 0):
            if len(row.text) < row.max_length:
                row.text.append(next_token(row.text))
                emitted.append(SampledToken(row.text[-1], 0.0, 1, ()))
        row.computed += scheduled.known + max(len(emitted) - 1, 0)
        self._write(row, TARGET, max(start, row.shared), row.computed)
        self._write(row, DRAFT, start + 1, min(row.computed + 1, row.max_length - 1))
        return StepResult([], emitted, max(len(emitted) - 1, 0))

    def _write(self, row, model, start, end, value=None):
        for table in range(len(self.sizes.tables)):
            for slot in range(start, end):
                self.slots[self._place(row, model, table, slot)] = value or row.text[: slot + 1]

    def _read(self, row, model, first_query, end):
        for table, (window, _) in enumerate(self.sizes.tables):
            oldest = first_query - window + 1 if window else 0
            for slot in range(max(oldest, model == DRAFT), min(end, row.max_length - 1)):
                assert self.slots[self._place(row, model, table, slot)] == row.text[: slot + 1]

    def _place(self, row, model, table, slot):
        entry, offset = divmod(slot, self.sizes.page_size)
        assert entry >= row.first_held[table], "this page was given back"
        return model, table, row.tables[table][entry], offset
