"""The processes in which grammars run. A thread could neither be stopped nor crash alone.

One answer's grammar, as the engine sees it: questions go out, and answers may come late.
"""

import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing import connection as connections
from multiprocessing.connection import Connection

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.limits import ANSWER_SECONDS, COMPILE_SECONDS, MEAN_TOKEN_SECONDS
from eaglejax.grammar.messages import Failure, Follow, Grammar, Mask, MaskedTree, Offer, Vocabulary

KEPT_IDLE = 4  # a new process takes several times as long as a usual schema does to compile


class Processes:
    """Nothing starts before the first grammar, and nothing outlives this object or its process."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._parent: _Parent | None = None
        self._idle: list[Connection] = []

    def lend(self) -> Connection:
        with self._lock:
            while self._idle:
                if not (connection := self._idle.pop()).poll():  # else it was killed meanwhile
                    return connection
            if self._parent is None or not self._parent.is_running:
                self._parent = _Parent(self._vocabulary())
            return self._parent.fork()

    def take_back(self, connection: Connection) -> None:
        """It must owe no answer."""
        with self._lock:
            if len(self._idle) < KEPT_IDLE:
                return self._idle.append(connection)
        connection.close()

    def close(self) -> None:
        with self._lock:
            self._idle.clear()
            if self._parent is not None:
                self._parent.end()


class _Parent:
    """Runs `parent.py`. A fork of this process would inherit JAX's threads and devices."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "eaglejax.grammar.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a crash may quote the grammar
                env=os.environ | _environment(),
                process_group=0,  # so that Ctrl-C leaves it to finish the open calls
            )
        self.end = weakref.finalize(self, _end, self._control, self._process, os.getpid())
        self._control.settimeout(None)
        with Connection(os.dup(self._control.fileno())) as connection:
            connection.send(vocabulary)
            if failure := connection.recv():
                raise EaglejaxError(failure.cause)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> Connection:
        """Does not wait for the child."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(None)  # whatever the program's default is
            theirs.settimeout(None)
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            return Connection(ours.detach())


def _environment() -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TOKENIZERS_PARALLELISM": "false"}


def _end(control: socket.socket, process: subprocess.Popen, owner: int) -> None:
    if os.getpid() == owner:  # not in a fork, such as a data loader's
        control.shutdown(socket.SHUT_RDWR)
        control.close()
        process.wait()


PATIENCE = 0.05  # seconds that a whole batch may wait for one answer
# A grammar that takes longer than this for each answer runs up a debt. Past the credit it gets no
# drafts, and nobody waits for it.
ALLOWANCE, CREDIT = 0.005, 0.05


class GrammarClient:
    """`text` goes on growing, and the grammar applies from `start`. Only `wait_for` blocks."""

    def __init__(
        self,
        processes: Processes,
        grammar: Grammar,
        text: Sequence[int],
        start: int,
        compile_seconds: float = COMPILE_SECONDS,
    ) -> None:
        self.failure: Failure | None = None
        self.mask: Mask = b""  # of the next token, once it is `ready`
        self.tree: MaskedTree | None = None  # the answer to an `offer` since then
        self.deadline = 0.0  # for the last question, by `time.monotonic`
        self._processes, self._grammar, self._text, self._start = processes, grammar, text, start
        self._connection: connections.Connection | None = None
        self._followed = start
        self._unanswered: deque[Follow | Offer] = deque()
        self._compile_seconds = compile_seconds
        self._seconds = self._debt = 0.0
        self._drafts = self._may_restart = True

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
            self._ask(Follow(tokens, self._grammar if is_new else None, self._compile_seconds))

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
            answer = Failure("its process was ended from outside", from_outside=True)
        if isinstance(answer, Failure):
            self._fail(answer)
            return
        self._debt = max(self._debt + answer.seconds - ALLOWANCE, 0)
        if isinstance(self._unanswered[0], Offer):
            self.tree = answer.value if len(self._unanswered) == 1 else None  # or the text moved on
        elif self._overspends(answer.seconds):
            self._fail(Failure(f"it keeps taking more than {MEAN_TOKEN_SECONDS:g} seconds a token"))
            return
        else:
            self.mask = answer.value
        self._unanswered.popleft()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and self.busy:
            connection.close()
        elif connection is not None:
            self._processes.take_back(connection)
        self._unanswered.clear()

    def _overspends(self, seconds: float) -> bool:
        """A slow grammar delays no step, but it keeps a place in the batch from others."""
        self._seconds += seconds
        return self._seconds > ANSWER_SECONDS + MEAN_TOKEN_SECONDS * (self._followed - self._start)

    def _ask(self, question: Follow | Offer) -> None:
        self._unanswered.append(question)
        if self._connection is not None:
            _send(self._connection, question)
        else:
            try:
                self._connection = self._processes.lend()
                own = connections.Connection(os.dup(self.fileno()))
            except (EaglejaxError, EOFError, OSError) as error:
                self._may_restart = False
                self._fail(Failure(f"no process could be started: {error}", from_outside=True))
                return
            # A grammar, or a long answer so far, can fill the socket before the process reads it.
            threading.Thread(target=_send, args=(own, question), daemon=True).start()
        self.deadline = time.monotonic() + PATIENCE * (self._debt < CREDIT)

    def _fail(self, failure: Failure) -> None:
        """Unless it is final, `follow` starts a new process."""
        on_a_draft = isinstance(self._unanswered[0], Offer)
        self.close()
        if on_a_draft:  # plain decoding might never have gone there
            self._drafts = False
        elif failure.from_outside and self._may_restart:
            self._may_restart = False
        else:
            self.failure = failure


def _send(connection: connections.Connection, question: Follow | Offer) -> None:
    with suppress(OSError):  # the process has died, and `listen` will tell why
        connection.send(question)


def wait_for(guides: Iterable[GrammarClient]) -> None:
    """Take the answers that have come, and those that come by their deadlines."""
    busy = list(guides)
    while busy := [guide for guide in busy if guide.busy]:
        if not wait_for_any(busy, max(guide.deadline for guide in busy) - time.monotonic()):
            return


def wait_for_any(guides: Sequence[GrammarClient], seconds: float | None) -> bool:
    """Whether any answered. All must be busy."""
    by_socket = {guide.fileno(): guide for guide in guides}
    answered: list = connections.wait(by_socket, seconds)
    for descriptor in answered:
        by_socket[descriptor].listen()
    return bool(answered)
