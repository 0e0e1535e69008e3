"""The grammars of an engine's requests. A request whose mask is late sits the step out.

Between `propose` and `verify`, in a step with a grammar: the one time the host sees a tree.
"""

import threading
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any

import jax
import numpy as np

from eaglejax.decode.state import GrammarBitmask
from eaglejax.draft.tree import Tree
from eaglejax.engine.request import Request
from eaglejax.engine.schedule import SchedulerOutput
from eaglejax.errors import EaglejaxError, GrammarError
from eaglejax.grammar.client import PATIENCE, GrammarClient, Processes, wait_for, wait_for_any
from eaglejax.grammar.limits import COMPILE_SECONDS, COMPILES_SLOWLY
from eaglejax.grammar.messages import Failure, Grammar, MaskedTree, Offer, Vocabulary
from eaglejax.tokenizer.tokenizer import Tokenizer

VERDICTS_KEPT = 32


class Grammars:
    """Any thread may call `check`. The rest is for the one that steps the engine."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: tuple[int, ...]
    ) -> None:
        self._lacking = "a tokenizer" if tokenizer is None else None if eos_ids else "an EOS token"
        self._processes = Processes(partial(_vocabulary, tokenizer, vocab_size, eos_ids))
        self._verdicts: dict[Grammar, Failure | None] = {}
        self._lock = threading.Lock()  # for those
        self._guided: dict[Request, GrammarClient] = {}

    def check(self, grammar: Grammar, seconds: float = COMPILE_SECONDS) -> bool:
        """Refuse one that does not compile, or has no first token.

        False if it needs more `seconds` to tell, and the limit has more.
        """
        if self._lacking:
            raise EaglejaxError(
                f"structured_outputs needs {self._lacking}, and this model has none"
            )
        with self._lock:
            is_known, failure = grammar in self._verdicts, self._verdicts.get(grammar)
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
        """Get the next token's mask for these, and give up the processes of all others."""
        wanted = {r: r.grammar for r in requests if r.grammar and not r.finished}
        if not wanted and not self._guided:
            return
        for request in self._guided.keys() - wanted:
            request.guide = None
            self._guided.pop(request).close()
        for request, grammar in wanted.items():
            if request not in self._guided:
                guide = GrammarClient(
                    self._processes, grammar, request.token_ids, request.prompt_length
                )
                request.guide = self._guided[request] = guide
            self._guided[request].follow()
        wait_for(self._guided.values())
        for request, guide in self._guided.items():
            if guide.failure is not None:
                request.fail_grammar(guide.failure.cause)

    def idle(self) -> None:
        """Pass a little time, or less if a late answer comes."""
        if busy := [guide for guide in self._guided.values() if guide.busy]:
            wait_for_any(busy, PATIENCE)

    def close(self) -> None:
        self.prepare(())
        self._processes.close()

    def _try(self, grammar: Grammar, seconds: float) -> Failure | None:
        with closing(GrammarClient(self._processes, grammar, (), 0, seconds)) as guide:
            while not guide.ready and guide.failure is None:
                guide.follow()
                if guide.busy:
                    wait_for_any([guide], None)
        return guide.failure

    def _keep(self, grammar: Grammar, failure: Failure | None) -> None:
        with self._lock:
            self._verdicts[grammar] = failure
            if len(self._verdicts) > VERDICTS_KEPT:
                del self._verdicts[next(iter(self._verdicts))]


def _vocabulary(tokenizer: Tokenizer | None, size: int, eos_ids: tuple[int, ...]) -> Vocabulary:
    assert tokenizer is not None
    tokenizer.encode("")  # this turns off any padding or truncation that its file asks for
    pipeline = tokenizer.pipeline
    added = pipeline.get_added_tokens_decoder().keys() - tokenizer.special_ids
    added_text = {token: pipeline.decode([token]) for token in added}
    return Vocabulary(pipeline.to_str(), size, eos_ids, added_text)


def constrained(
    schedule: SchedulerOutput, drafted: Tree, blank: GrammarBitmask
) -> tuple[Tree, GrammarBitmask]:
    """Host arrays. A tree whose grammar does not answer in time is cut down to its root."""
    tree: Any = jax.tree.map(np.array, jax.device_get(drafted))
    guides = {work: guide for work in schedule.guided if (guide := work.seat.request.guide)}
    for work, guide in guides.items():
        if work.tree_size > 1:
            parts = tree.tokens, tree.parents, tree.scores
            tokens, parents, scores = (part[work.seat.row].tolist() for part in parts)
            guide.offer(Offer(tokens, parents, scores, work.tree_size, schedule.shape.floor))
    wait_for(guides.values())

    allowed: Any = blank
    end = 0
    for work, guide in guides.items():
        grown = guide.tree or MaskedTree([0], [0], [guide.mask])
        row, size = work.seat.row, len(grown.tokens)
        tree.tokens[row, :size], tree.parents[row, :size] = grown.tokens, grown.parents
        tree.sizes[row], allowed.first_rows[row] = size, end
        allowed.bits[end : end + size] = [np.frombuffer(mask, "<u4") for mask in grown.masks]
        end += size
    return tree, allowed
