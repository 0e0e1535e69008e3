"""Structured output in the engine: a grammar process for each request, and masks for its trees.

A request whose mask is late sits the step out, so a slow grammar holds up no other request.
"""

import threading
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import jax
import numpy as np

from eaglejax.decode.state import GrammarBitmask
from eaglejax.draft.tree import Tree
from eaglejax.engine.request import Request
from eaglejax.engine.scheduler_output import SchedulerOutput
from eaglejax.errors import EaglejaxError, GrammarError
from eaglejax.grammar.client import (
    MAX_WAIT_SECONDS,
    GrammarClient,
    GrammarWorkers,
    wait_for,
    wait_for_any,
)
from eaglejax.grammar.limits import COMPILE_SECONDS, COMPILES_SLOWLY
from eaglejax.grammar.messages import Failure, Grammar, MaskedTree, TreeRequest, Vocabulary
from eaglejax.tokenizer.tokenizer import Tokenizer

CHECKS_KEPT = 32


class Grammars:
    """The grammars of an engine's requests.

    Any thread may call `check`. The other methods are for the one that steps the engine.
    """

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: tuple[int, ...]
    ) -> None:
        self._lacking = "a tokenizer" if tokenizer is None else None if eos_ids else "an EOS token"
        self._processes = GrammarWorkers(partial(_vocabulary, tokenizer, vocab_size, eos_ids))
        self._checked: dict[Grammar, Failure | None] = {}
        self._lock = threading.Lock()  # guards `_checked`
        self._clients: dict[Request, GrammarClient] = {}

    def check(self, grammar: Grammar, seconds: float = COMPILE_SECONDS) -> bool:
        """Raise if a grammar does not compile, or allows no first token.

        Return False if `seconds` is too short to tell, and the full limit is longer.
        """
        if self._lacking:
            raise EaglejaxError(
                f"structured_outputs needs {self._lacking}, and this model has none"
            )
        with self._lock:
            is_known, failure = grammar in self._checked, self._checked.get(grammar)
        if not is_known:
            failure = self._try(grammar, seconds)
            if failure and failure.cause == COMPILES_SLOWLY and seconds < COMPILE_SECONDS:
                return False
            if not (failure and failure.from_outside):
                self._keep(grammar, failure)
        if failure:
            raise GrammarError.because(failure.cause)
        return True

    def prepare(self, requests: Iterable[Request]) -> None:
        """Fetch the next token's mask for these requests, and end the processes of all others."""
        wanted = {r: r.grammar for r in requests if r.grammar and not r.finished}
        if not wanted and not self._clients:
            return
        for request in self._clients.keys() - wanted:
            request.grammar_client = None
            self._clients.pop(request).close()
        for request, grammar in wanted.items():
            if request not in self._clients:
                client = GrammarClient(
                    self._processes, grammar, request.token_ids, request.prompt_length
                )
                request.grammar_client = self._clients[request] = client
            self._clients[request].follow()
        wait_for(self._clients.values())
        for request, client in self._clients.items():
            if client.failure is not None:
                request.fail_grammar(client.failure.cause)

    def idle(self) -> None:
        """Wait a little for a late mask, when there is nothing else to run."""
        if busy := [client for client in self._clients.values() if client.busy]:
            wait_for_any(busy, MAX_WAIT_SECONDS)

    def close(self) -> None:
        self.prepare(())
        self._processes.close()

    def _try(self, grammar: Grammar, seconds: float) -> Failure | None:
        with closing(GrammarClient(self._processes, grammar, (), 0, seconds)) as client:
            while not client.ready and client.failure is None:
                client.follow()
                if client.busy:
                    wait_for_any([client], None)
        return client.failure

    def _keep(self, grammar: Grammar, failure: Failure | None) -> None:
        with self._lock:
            self._checked[grammar] = failure
            if len(self._checked) > CHECKS_KEPT:
                del self._checked[next(iter(self._checked))]


def _vocabulary(tokenizer: Tokenizer | None, size: int, eos_ids: tuple[int, ...]) -> Vocabulary:
    assert tokenizer is not None
    tokenizer.encode("")  # this turns off any padding or truncation that its file asks for
    pipeline = tokenizer.pipeline
    added = pipeline.get_added_tokens_decoder().keys() - tokenizer.special_ids
    added_text = {token: pipeline.decode([token]) for token in added}
    return Vocabulary(pipeline.to_str(), size, eos_ids, added_text)


def constrain_trees(
    clients: Mapping[int, GrammarClient],
    step: SchedulerOutput,
    drafted: Tree,
    empty: GrammarBitmask,
) -> tuple[Tree, GrammarBitmask]:
    """Rebuild each constrained request's tree under its grammar, with a mask for each node.

    `clients` is by row, and the results are on the host. If a grammar does not answer in time, its
    tree is cut down to the root.
    """
    tree: Any = jax.tree.map(np.array, jax.device_get(drafted))
    constrained = [each for each in step.scheduled if each.constrained and each.row in clients]
    for each in constrained:
        if each.tree_size > 1:
            parts = (part[each.row].tolist() for part in (tree.tokens, tree.parents, tree.scores))
            tokens, parents, scores = parts
            clients[each.row].offer(
                TreeRequest(tokens, parents, scores, each.tree_size, step.shape.floor)
            )
    wait_for([clients[each.row] for each in constrained])

    allowed: Any = empty
    end = 0
    for each in constrained:
        row, client = each.row, clients[each.row]
        masked = client.tree or MaskedTree([0], [0], [client.mask])
        size = len(masked.tokens)
        tree.tokens[row, :size], tree.parents[row, :size] = masked.tokens, masked.parents
        tree.sizes[row], allowed.first_rows[row] = size, end
        allowed.bits[end : end + size] = [np.frombuffer(mask, "<u4") for mask in masked.masks]
        end += size
    return tree, allowed
