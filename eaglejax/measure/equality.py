"""Whether two decoders gave the same tokens, up to what rounding can explain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from eaglejax.engine.batch import Batch
from eaglejax.engine.core import Engine
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.request import Request
from eaglejax.measure.runs import Run

NEAR_TIE = 1e-3


@dataclass(frozen=True)
class Equality:
    identical: int
    near_ties: int  # outputs that part where the two tokens' scores are within NEAR_TIE
    different: int

    @property
    def equal(self) -> bool:
        return self.different == 0

    def __str__(self) -> str:
        if not self.equal:
            return (
                f"NO: {self.different} of {self.identical + self.near_ties + self.different} differ"
            )
        return f"yes, but {self.near_ties} parted at a near tie" if self.near_ties else "yes"


def compare(plain_engine: Engine, plain: Sequence[Run], speculative: Sequence[Run]) -> Equality:
    pairs = [
        pair
        for runs in zip(plain, speculative, strict=True)
        for pair in zip(runs[0].requests, runs[1].requests, strict=True)
    ]
    unequal = [pair for pair in pairs if pair[0].token_ids != pair[1].token_ids]
    near_ties = sum(_part_at_a_near_tie(plain_engine, *pair) for pair in unequal)
    return Equality(len(pairs) - len(unequal), near_ties, len(unequal) - near_ties)


def _part_at_a_near_tie(engine: Engine, first: Request, second: Request) -> bool:
    for position, tokens in enumerate(zip(first.token_ids, second.token_ids, strict=False)):
        if tokens[0] != tokens[1]:
            return all(_wins_with_a_nudge(engine, first, position, token) for token in tokens)
    return False  # one stopped early


def _wins_with_a_nudge(engine: Engine, request: Request, position: int, token: int) -> bool:
    """The sampler itself decides, so that the noise, the filters and the penalties all count."""
    params, length = request.params, position - request.prompt_length + 1
    bias = dict(params.logit_bias or {})
    bias[token] = bias.get(token, 0) + NEAR_TIE * (params.temperature or 1)
    nudged = replace(
        params, n=1, max_tokens=length, min_tokens=min(params.min_tokens, length), logit_bias=bias
    )
    batch = Batch(engine, [Prompt(request.token_ids[: request.prompt_length])], nudged)
    (again,) = batch.requests
    # It resumes, as after a preemption: penalties tell the prompt from the output.
    again.key, again.token_ids = request.key, request.token_ids[:position]
    (delta,) = batch.rounds()
    return delta.token_ids == [token]
