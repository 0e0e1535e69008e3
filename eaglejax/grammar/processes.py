"""The processes in which grammars run. A thread could neither be stopped nor crash alone."""

import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.messages import Vocabulary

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
                [sys.executable, "-P", "-m", "eaglejax.grammar.parent", str(theirs.fileno())],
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
