"""The grammars of an engine's requests. A request whose mask is late sits the step out."""

from collections.abc import Iterable
from functools import lru_cache, partial

from eaglejax.engine.request import Request
from eaglejax.errors import EaglejaxError, GrammarError
from eaglejax.grammar.guide import PATIENCE, Guide, wait_for, wait_for_any
from eaglejax.grammar.messages import Grammar, Vocabulary
from eaglejax.grammar.processes import Processes
from eaglejax.models.tokenizer import Tokenizer

CHECKS_KEPT = 32


class Grammars:
    """Any thread may call `check`. The rest is for the one that steps the engine."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: tuple[int, ...]
    ) -> None:
        self._lacking = "a tokenizer" if tokenizer is None else None if eos_ids else "an EOS token"
        self._processes = Processes(partial(_vocabulary, tokenizer, vocab_size, eos_ids))
        self._try = lru_cache(CHECKS_KEPT)(partial(_try, self._processes))
        self._guided: dict[Request, Guide] = {}

    def check(self, grammar: Grammar) -> None:
        """Refuse one that does not compile, or has no first token. This may take seconds."""
        if self._lacking:
            raise EaglejaxError(
                f"structured_outputs needs {self._lacking}, and this model has none"
            )
        self._try(grammar)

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
                guide = Guide(self._processes, grammar, request.token_ids, request.prompt_length)
                request.guide = self._guided[request] = guide
            self._guided[request].follow()
        wait_for(self._guided.values())
        for request, guide in self._guided.items():
            if guide.failure is not None:
                request.fail_grammar(guide.failure)

    def idle(self) -> None:
        """Pass a little time, or less if a late answer comes."""
        if busy := [guide for guide in self._guided.values() if guide.busy]:
            wait_for_any(busy, PATIENCE)

    def close(self) -> None:
        self.prepare(())
        self._processes.close()


def _try(processes: Processes, grammar: Grammar) -> None:
    guide = Guide(processes, grammar, (), 0)
    try:
        guide.follow()
        if guide.busy:
            wait_for_any([guide], None)
    finally:
        guide.close()
    if guide.failure is not None:
        raise GrammarError.because(guide.failure)


def _vocabulary(tokenizer: Tokenizer | None, size: int, eos_ids: tuple[int, ...]) -> Vocabulary:
    assert tokenizer is not None
    pipeline = tokenizer.pipeline
    tokenizer.encode("")  # this turns off any padding or truncation that its file asks for
    return Vocabulary(pipeline.to_str(), pipeline.get_vocab_size(), size, eos_ids)
