"""Samples tokens so that speculative decoding gives exactly the tokens of plain decoding.

The token at position t is `argmax(processed logits + gumbel(key, t, token id))`. That is the
Gumbel-max trick, which gives an exact sample from the softmax. The noise is a hash of those three
values, not a stream of random numbers, so once a request has its key, each token is a function of
the tokens before it. Batch, tree and schedule do not appear in the formula.

So verification needs no rejection sampling. The target samples at every tree node, and accepts a
draft token only if it equals the sample at its parent. Every emitted token is the target's own
sample, whatever was drafted, up to rounding in the logits.

To be accepted often, the drafter adds the same noise to its own logits (`Sampler.perturb`), and so
predicts the sample rather than the likeliest token. At temperature 1:

    token    noise    target's logit    drafter's logit
    sky       0.9     -0.5 ->  0.4      -0.9 ->  0.0      both pick "sky", so it is accepted
    sun       0.2     -1.2 -> -1.0      -0.7 -> -0.5

Top-k and top-p take a few passes over the logits: see `filters.py`. Nothing sorts the vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, UInt32

from eaglejax.sampling import filters, filters_cpu
from eaglejax.sampling.noise import gumbel
from eaglejax.sampling.select import Floats, Ints, Scores, argmax, pick

__all__ = ["MIN_TEMPERATURE", "Sampler", "Scores", "argmax", "gumbel", "pick", "usable_temperature"]

Values = TypeVar("Values", np.ndarray, Array)

MIN_TEMPERATURE = 0.01  # vLLM lifts a lower one to this
MAX_TEMPERATURE = 1e12  # already uniform; much higher, and float32 loses the tokens' order


def _by_platform(cpu: Callable[..., Array], default: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *arrays: jax.lax.platform_dependent(*arrays, cpu=cpu, default=default)


_kth_largest = _by_platform(filters_cpu.kth_largest, filters.kth_largest)
_best_in_nucleus = _by_platform(filters_cpu.best_in_nucleus, filters.best_in_nucleus)
_cut_to_nucleus = _by_platform(filters_cpu.cut_to_nucleus, filters.cut_to_nucleus)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """Sampling settings by row of logits, in vLLM's order: temperature, min-p, top-k, top-p."""

    key: UInt32[Array, "rows 2"]
    temperature: Floats  # from `usable_temperature`
    top_k: Ints  # 0 or less: no limit
    top_p: Floats
    min_p: Floats

    def take(self, rows: Int32[Array, "picked"]) -> "Sampler":
        return jax.tree.map(lambda setting: setting[rows], self)

    def sample(self, logits: Scores, positions: Ints) -> Ints:
        """Sample the token at each row's position. A row at temperature 0 takes its argmax."""

        def noisy(scores: Scores) -> Scores:
            noise = gumbel(self.key, positions, jnp.arange(logits.shape[-1]))
            return scores + jnp.where(self.temperature[:, None] > 0, noise, 0)

        def filtered() -> Ints:
            scores = self._scores(logits)
            return _best_in_nucleus(scores, noisy(scores), self._top_p)

        has_filter = (self.top_k > 0) | (self.top_p < 1) | (self.min_p > 0)
        way = jnp.where(self.temperature > 0, 1 + has_filter, 0).max()
        ways = lambda: argmax(logits), lambda: argmax(noisy(self._scaled(logits))), filtered
        return jax.lax.switch(way, ways)

    def perturb(self, logits: Scores, positions: Ints, token_ids: Int32[Array, "vocab"]) -> Scores:
        """Add the target's noise to a drafter's logits, so that both favour the same token."""

        def noisy() -> Scores:
            return logits + self.temperature[:, None] * gumbel(self.key, positions, token_ids)

        # On an accelerator, a branch costs more than noise that is fused into its consumer.
        return jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond((self.temperature > 0).any(), noisy, lambda: logits),
            default=noisy,
        )

    def distribution(self, logits: Scores, drawn: Ints) -> Scores:
        """Return the processed logits that `sample` drew from, with cut tokens at minus infinity.

        Nothing is cut from a greedy row, as in vLLM.
        """
        return _cut_to_nucleus(self._scores(logits), drawn, self._top_p)

    def _scaled(self, logits: Scores) -> Scores:
        """Apply the temperature, with the best score shifted to 0."""
        divisor = jnp.where(self.temperature > 0, self.temperature, 1)
        return (logits - logits.max(-1, keepdims=True)) / divisor[:, None]

    def _scores(self, logits: Scores) -> Scores:
        """Apply temperature, min-p and top-k."""
        warm, scores = self.temperature > 0, self._scaled(logits)  # warm: not greedy
        kth = _kth_largest(scores, self.top_k * warm)
        floor = jnp.maximum(jnp.log(self.min_p * warm), kth)
        return jnp.where(scores >= floor[:, None], scores, -jnp.inf)

    @property
    def _top_p(self) -> Floats:
        return jnp.where(self.temperature > 0, self.top_p, 1)


def usable_temperature(temperature: Values) -> Values:
    """Clip a positive temperature to the usable range, before float32 rounds 1e-50 to 0."""
    return temperature.clip(MIN_TEMPERATURE, MAX_TEMPERATURE) * (temperature > 0)
