"""Checking that two decoders gave the same tokens, up to what rounding can explain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp

from eaglejax.engine.batch import Batch
from eaglejax.engine.engine import Engine
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.request import Request
from eaglejax.measure.runs import Run
from eaglejax.sampling import MIN_TEMPERATURE

FINEST_TIE = 1e-3
TIE_EPSILONS = 96  # above the most that `benchmarks/flips.py` has seen rounding move a gap
FP8_TIE = 3.0  # likewise, where a last bit can send a key or a value to the next FP8 number


def near_tie(dtype: str, has_fp8_cache: bool = False) -> float:
    """Return the widest gap between two tokens' logits that rounding in `dtype` may close."""
    return max(FP8_TIE if has_fp8_cache else FINEST_TIE, TIE_EPSILONS * float(jnp.finfo(dtype).eps))


@dataclass(frozen=True)
class Equality:
    identical: int
    near_ties: int  # outputs that diverge where the two tokens' logits are within `near_tie`
    different: int

    @property
    def equal(self) -> bool:
        return self.different == 0

    def __str__(self) -> str:
        if not self.equal:
            total = self.identical + self.near_ties + self.different
            return f"NO: {self.different} of {total} differ"
        return f"yes, but {self.near_ties} parted at a near tie" if self.near_ties else "yes"


def compare(plain_engine: Engine, plain: Sequence[Run], speculative: Sequence[Run]) -> Equality:
    """Count the outputs that are identical, that diverge at a near tie, and that differ."""
    pairs = [
        pair
        for runs in zip(plain, speculative, strict=True)
        for pair in zip(runs[0].requests, runs[1].requests, strict=True)
    ]
    unequal = [pair for pair in pairs if pair[0].token_ids != pair[1].token_ids]
    near_ties = sum(_diverge_at_a_near_tie(plain_engine, *pair) for pair in unequal)
    return Equality(len(pairs) - len(unequal), near_ties, len(unequal) - near_ties)


def _diverge_at_a_near_tie(engine: Engine, first: Request, second: Request) -> bool:
    for position, (a, b) in enumerate(zip(first.token_ids, second.token_ids, strict=False)):
        if a != b:
            return all(_could_win(engine, first, position, *pair) for pair in ((a, b), (b, a)))
    return False  # one stopped early


def _could_win(engine: Engine, request: Request, position: int, token: int, other: int) -> bool:
    """Return whether the sampler picks `token` once a logit is moved by the tolerance.

    The real sampler decides, so that the noise, the filters and the penalties all count. Raising
    `token` settles a tie, or lets it through a filter. Only lowering `other` undoes a win that a
    filter barely allowed.
    """
    tolerance = near_tie(engine.loaded.target.config.dtype, engine.capacity.kv_dtype is not None)
    return any(
        _draw(engine, request, position, top_p, nudge) == token
        for top_p in _top_ps(request.params, tolerance)
        for nudge in ((token, tolerance), (other, -tolerance))
    )


def _top_ps(params: SamplingParams, tolerance: float) -> Iterator[float]:
    """Yield the top-p values to try, since rounding also moves the other tokens' share of it."""
    yield params.top_p
    if params.temperature > 0 and params.top_p < 1:
        factor = math.exp(min(tolerance / max(params.temperature, MIN_TEMPERATURE), 30))
        for odds in (params.top_p * factor, params.top_p / factor):
            yield odds / (odds + 1 - params.top_p) or params.top_p


def _draw(
    engine: Engine, request: Request, position: int, top_p: float, nudge: tuple[int, float]
) -> int:
    """Sample the token at `position` again, with `nudge` (a token and an amount) on its logits."""
    length = position - request.prompt_length + 1
    min_tokens = min(request.params.min_tokens, length)
    params = replace(request.params, n=1, max_tokens=length, min_tokens=min_tokens, top_p=top_p)
    batch = Batch(engine, [Prompt(request.token_ids[: request.prompt_length])], params)
    (again,) = batch.requests
    # It resumes, as after a preemption: penalties tell the prompt from the output.
    again.key, again.token_ids, again.nudge = request.key, request.token_ids[:position], nudge
    (delta,) = batch.rounds()
    return delta.token_ids[0]
