"""The engine's side of structured output: a client for each request, and a pool of processes.

A grammar can overflow the stack or run for minutes, and a thread could neither crash alone nor be
stopped. So each request gets a low-priority process, forked from one small parent.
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
from multiprocessing.connection import Connection, wait

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.limits import ANSWER_SECONDS, COMPILE_SECONDS, MEAN_TOKEN_SECONDS
from eaglejax.grammar.messages import (
    Failure,
    Grammar,
    Mask,
    MaskedTree,
    MaskRequest,
    TreeRequest,
    Vocabulary,
)

KEPT_IDLE = 4  # starting a process takes several times as long as compiling a typical schema

MAX_WAIT_SECONDS = 0.05  # seconds that a whole batch may wait for one reply
# The seconds by which each reply exceeds ALLOWANCE add up to a debt, which faster replies pay off.
# With a debt of MAX_DEBT or more, a grammar gets no drafts and the batch does not wait for it.
ALLOWANCE, MAX_DEBT = 0.005, 0.05


class GrammarClient:
    """Tracks one request's grammar, which runs in another process and may reply late.

    `text` is the request's growing list of tokens, and the grammar applies from index `start`.
    `follow` and `offer` send messages without blocking, and `wait_for` collects the replies.
    """

    def __init__(
        self,
        processes: "GrammarWorkers",
        grammar: Grammar,
        text: Sequence[int],
        start: int,
        compile_seconds: float = COMPILE_SECONDS,
    ) -> None:
        self.failure: Failure | None = None
        self.mask: Mask = b""  # of the next token, once it is `ready`
        self.tree: MaskedTree | None = None  # the reply to an `offer` made since that mask
        self.deadline = 0.0  # for the last reply, by `time.monotonic`
        self._processes, self._grammar, self._text, self._start = processes, grammar, text, start
        self._connection: Connection | None = None
        self._followed = start
        self._pending: deque[MaskRequest | TreeRequest] = deque()
        self._compile_seconds = compile_seconds
        self._seconds = self._debt = 0.0
        self._drafts = self._may_restart = True

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    @property
    def ready(self) -> bool:
        return bool(self.mask) and self._followed == len(self._text)

    def follow(self) -> None:
        """Ask for the next token's mask, unless that has been done."""
        is_new = self._connection is None
        if self.failure is None and (is_new or self._followed < len(self._text)):
            tokens = list(self._text[self._start if is_new else self._followed :])
            self._followed, self.mask, self.tree = len(self._text), b"", None
            self._submit(
                MaskRequest(tokens, self._grammar if is_new else None, self._compile_seconds)
            )

    def offer(self, offer: TreeRequest) -> None:
        """Ask for a draft tree's masks, unless this grammar is too slow or failed on a draft."""
        if self._drafts and self._debt < MAX_DEBT:
            self._submit(offer)

    def fileno(self) -> int:
        assert self._connection is not None
        return self._connection.fileno()

    def listen(self) -> None:
        """Receive one reply, which must have arrived."""
        assert self._connection is not None
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            reply = Failure("its process was ended from outside", from_outside=True)
        if isinstance(reply, Failure):
            self._fail(reply)
            return
        self._debt = max(self._debt + reply.seconds - ALLOWANCE, 0)
        if isinstance(self._pending[0], TreeRequest):
            self.tree = reply.value if len(self._pending) == 1 else None  # else it is stale
        elif self._over_budget(reply.seconds):
            self._fail(Failure(f"it keeps taking more than {MEAN_TOKEN_SECONDS:g} seconds a token"))
            return
        else:
            self.mask = reply.value
        self._pending.popleft()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and self.busy:
            connection.close()
        elif connection is not None:
            self._processes.take_back(connection)
        self._pending.clear()

    def _over_budget(self, seconds: float) -> bool:
        """Whether the masks are too slow overall. That delays no step, but holds a batch slot."""
        self._seconds += seconds
        return self._seconds > ANSWER_SECONDS + MEAN_TOKEN_SECONDS * (self._followed - self._start)

    def _submit(self, message: MaskRequest | TreeRequest) -> None:
        self._pending.append(message)
        if self._connection is not None:
            _send(self._connection, message)
        else:
            try:
                self._connection = self._processes.lend()
                own = Connection(os.dup(self.fileno()))
            except (EaglejaxError, EOFError, OSError) as error:
                self._may_restart = False
                self._fail(Failure(f"no process could be started: {error}", from_outside=True))
                return
            # A grammar, or a long output so far, can fill the socket before the process reads it.
            threading.Thread(target=_send, args=(own, message), daemon=True).start()
        self.deadline = time.monotonic() + MAX_WAIT_SECONDS * (self._debt < MAX_DEBT)

    def _fail(self, failure: Failure) -> None:
        """Record a failure. Unless it is final, the next `follow` starts a new process."""
        on_a_draft = isinstance(self._pending[0], TreeRequest)
        self.close()
        if on_a_draft:  # plain decoding might never reach that state, so give up only drafting
            self._drafts = False
        elif failure.from_outside and self._may_restart:
            self._may_restart = False
        else:
            self.failure = failure


def wait_for(clients: Iterable[GrammarClient]) -> None:
    """Receive the replies that have arrived, and those that arrive by their deadlines."""
    busy = list(clients)
    while busy := [client for client in busy if client.busy]:
        if not wait_for_any(busy, max(client.deadline for client in busy) - time.monotonic()):
            return


def wait_for_any(clients: Sequence[GrammarClient], seconds: float | None) -> bool:
    """Wait up to `seconds` for replies, and return whether any came. All clients must be busy."""
    by_socket = {client.fileno(): client for client in clients}
    answered: list = wait(by_socket, seconds)
    for descriptor in answered:
        by_socket[descriptor].listen()
    return bool(answered)


def _send(connection: Connection, message: MaskRequest | TreeRequest) -> None:
    with suppress(OSError):  # the process has died, and `listen` will tell why
        connection.send(message)


class GrammarWorkers:
    """A pool of grammar processes. It starts on first use, and ends with this object or process."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._parent: _Parent | None = None
        self._idle: list[Connection] = []

    def lend(self) -> Connection:
        """Return the connection to an idle process, or to a new one."""
        with self._lock:
            while self._idle:
                if not (connection := self._idle.pop()).poll():  # else it was killed meanwhile
                    return connection
            if self._parent is None or not self._parent.is_running:
                self._parent = _Parent(self._vocabulary())
            return self._parent.fork()

    def take_back(self, connection: Connection) -> None:
        """Keep a process for reuse, or end it. It must owe no reply."""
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
    """Runs `worker.py` in a new interpreter: a fork would inherit JAX's threads and devices."""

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
        """Ask for a new child, and return its connection without waiting for it."""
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
