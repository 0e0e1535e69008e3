"""The program in which grammars run. It indexes a vocabulary once, then forks for each socket.

Each child replies to messages until its socket closes. If it dies, the parent sends the reason.
"""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from eaglejax.errors import one_line
from eaglejax.grammar.limits import cause_of_death, confine_this_process
from eaglejax.grammar.matcher import Matcher, TokenIndex
from eaglejax.grammar.messages import (
    Failure,
    Grammar,
    Mask,
    MaskedTree,
    MaskRequest,
    Reply,
    TreeRequest,
)
from eaglejax.grammar.tree import JSON_EXAMPLES, NgramPrior, constrain_tree

MAX_CAUSE = 300  # characters: llguidance may quote the whole grammar


def main(control: socket.socket) -> None:
    """Read the vocabulary from `control`, then fork a child for each socket that arrives on it."""
    # A service manager signals every process at once, while the server has calls to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with Connection(os.dup(control.fileno())) as engine:
        try:
            alphabet = TokenIndex(engine.recv())
        except ValueError as error:
            return engine.send(Failure(f"llguidance cannot use this tokenizer: {_cause(error)}"))
        engine.send(None)

    children: dict[int, Connection] = {}
    deaths = _readable_when_a_child_ends()
    while True:
        if deaths in wait([control, deaths]):
            os.read(deaths, 4096)
            _report_deaths(children)
            continue
        if not (descriptors := socket.recv_fds(control, 1, 1)[1]):  # the engine has gone
            os.killpg(0, signal.SIGKILL)
        connection = Connection(descriptors[0])
        if not (pid := os.fork()):
            control.close()
            children.clear()  # which closes the siblings' sockets
            confine_this_process()
            _answer_all(connection, alphabet)
            os._exit(0)
        children[pid] = connection


def _readable_when_a_child_ends() -> int:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return reader


def _answer_all(engine: Connection, alphabet: TokenIndex) -> None:
    """A child's loop: reply to each message, until the socket closes or the grammar fails."""
    with suppress(EOFError, OSError):
        while True:
            message = engine.recv()
            try:
                if isinstance(message, MaskRequest) and message.grammar:
                    matcher = Matcher(alphabet, message.grammar, message.compile_seconds)
                    examples = JSON_EXAMPLES if _has_json(message.grammar) else ()
                    prior = NgramPrior(map(alphabet.tokenizer.tokenize_str, examples))
                began = time.process_time()
                value = _answer(message, matcher, prior)
            except ValueError as error:
                return engine.send(Failure(_cause(error)))
            engine.send(Reply(value, time.process_time() - began))


def _has_json(grammar: Grammar) -> bool:
    return grammar.kind == "json" or any(map(_has_json, grammar.parts))


def _answer(
    message: MaskRequest | TreeRequest, matcher: Matcher, prior: NgramPrior
) -> Mask | MaskedTree:
    if isinstance(message, TreeRequest):
        return constrain_tree(matcher, prior, message)
    matcher.advance(message.tokens)
    prior.learn(message.tokens)
    return matcher.allowed()[0]


def _report_deaths(children: dict[int, Connection]) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with children.pop(ended[0]) as connection, suppress(OSError):
                os.set_blocking(connection.fileno(), False)  # the engine may not be reading
                connection.send(cause_of_death(ended[1]))


def _cause(error: Exception) -> str:
    return one_line(error)[:MAX_CAUSE]


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
