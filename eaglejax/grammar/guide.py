"""One answer's grammar, as the engine sees it: questions go out, and answers may come late."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from multiprocessing import connection as connections

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.messages import Failure, Follow, Grammar, Mask, MaskedTree, Offer
from eaglejax.grammar.processes import Processes

PATIENCE = 0.05  # seconds that a whole batch may wait for one answer
# A grammar that takes longer than this for each answer runs up a debt. Past the credit it gets no
# drafts, and nobody waits for it.
ALLOWANCE, CREDIT = 0.005, 0.05


class Guide:
    """`text` goes on growing, and the grammar applies from `start`. Only `wait_for` blocks."""

    def __init__(
        self, processes: Processes, grammar: Grammar, text: Sequence[int], start: int
    ) -> None:
        self.failure: str | None = None
        self.mask: Mask = b""  # of the next token, once it is `ready`
        self.tree: MaskedTree | None = None  # the answer to an `offer` since then
        self.deadline = 0.0  # for the last question, by `time.monotonic`
        self._processes, self._grammar, self._text, self._start = processes, grammar, text, start
        self._connection: connections.Connection | None = None
        self._followed = start
        self._unanswered: deque[Follow | Offer] = deque()
        self._debt, self._drafts = 0.0, True

    @property
    def busy(self) -> bool:
        return bool(self._unanswered)

    @property
    def ready(self) -> bool:
        return bool(self.mask) and self._followed == len(self._text)

    def follow(self) -> None:
        """Ask for the next token's mask, unless that has been done."""
        is_new = self._connection is None
        if self.failure is None and (is_new or self._followed < len(self._text)):
            tokens = list(self._text[self._start if is_new else self._followed :])
            self._followed, self.mask, self.tree = len(self._text), b"", None
            self._ask(Follow(tokens, self._grammar if is_new else None))

    def offer(self, offer: Offer) -> None:
        if self._drafts and self._debt < CREDIT:
            self._ask(offer)

    def fileno(self) -> int:
        assert self._connection is not None
        return self._connection.fileno()

    def listen(self) -> None:
        """Take the answer that has come."""
        assert self._connection is not None
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            answer = Failure("its process was ended from outside")
        if isinstance(answer, Failure):
            return self._fail(answer.cause)
        self._debt = max(self._debt + answer.seconds - ALLOWANCE, 0)
        if isinstance(self._unanswered.popleft(), Follow):
            self.mask = answer.value
        elif not self.busy:  # or else the text has moved on
            self.tree = answer.value

    def close(self) -> None:
        if (connection := self._connection) is not None:
            self._connection = None
            connection.close() if self.busy else self._processes.take_back(connection)
        self._unanswered.clear()

    def _ask(self, question: Follow | Offer) -> None:
        self._unanswered.append(question)
        try:
            self._connection = self._connection or self._processes.lend()
        except EaglejaxError as error:
            return self._fail(str(error))
        except (EOFError, OSError) as error:
            return self._fail(f"no process could be started for it ({error!r})")
        with suppress(OSError):  # it has died, and `listen` will tell why
            self._connection.send(question)
        self.deadline = time.monotonic() + PATIENCE * (self._debt < CREDIT)

    def _fail(self, cause: str) -> None:
        """Plain decoding might never have gone where a draft did, so that is no failure yet."""
        on_a_draft = isinstance(self._unanswered[0], Offer)
        self.close()
        if on_a_draft:
            self._drafts = False  # `follow` starts a new process
        else:
            self.failure = cause


def wait_for(guides: Iterable[Guide]) -> None:
    """Take the answers that have come, and those that come by their deadlines."""
    busy = list(guides)
    while busy := [guide for guide in busy if guide.busy]:
        if not wait_for_any(busy, max(guide.deadline for guide in busy) - time.monotonic()):
            return


def wait_for_any(guides: Sequence[Guide], seconds: float | None) -> bool:
    """Whether any answered. All must be busy."""
    by_socket = {guide.fileno(): guide for guide in guides}
    answered: list = connections.wait(by_socket, seconds)
    for descriptor in answered:
        by_socket[descriptor].listen()
    return bool(answered)
