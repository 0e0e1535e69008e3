"""`eaglejax.generate`: the round in a `lax.while_loop`, as one traceable function."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int32, PRNGKeyArray

from eaglejax.compile.options import compiler_options
from eaglejax.config import TreeShape
from eaglejax.decode.arguments import (
    batch_sampler,
    checked_models,
    checked_pad_id,
    checked_prompts,
    checked_stop_ids,
    known_value,
)
from eaglejax.decode.round import propose, verify
from eaglejax.decode.sample import outside_vocabulary, sampling_error
from eaglejax.decode.setup import DeviceDefaults, device_defaults, initial_state, round_settings
from eaglejax.decode.state import (
    RAW,
    Models,
    RoundSettings,
    Sequences,
    State,
    VerifyPlan,
    check_logprobs_mode,
)
from eaglejax.decode.token_budget import TokenBudget
from eaglejax.decode.weight_format import AUTO, Packing, check_weight_format, packing_for_call
from eaglejax.draft.registry import AnyHead
from eaglejax.draft.tree import Tree
from eaglejax.errors import check_integer
from eaglejax.kvcache.paged import Decoding, Ragged, ring_tables
from eaglejax.kvcache.specs import PoolSizes, window_slots
from eaglejax.mesh import (
    DATA,
    axis_size,
    batch_spec,
    maybe_shard_map,
    mesh_of,
    reshard_explicit,
    split_if_even,
)
from eaglejax.models.sharding import weight_specs
from eaglejax.models.target import Target
from eaglejax.ops.attention import check_backend


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Generation:
    """What `generate` returns: each prompt's new tokens, padded on the right."""

    tokens: Int32[Array, "batch new"]
    logprobs: Float[Array, "batch new"]  # as `logprobs_mode` says; 0 in the padding
    lengths: Int32[Array, "batch"]  # new tokens, EOS included
    rounds: Int32[Array, "batch"]  # after the prefill
    failed: Bool[Array, "batch"]  # no valid token could be sampled: it has none, and NaN logprobs


# The result, and the first invalid id of each failed row, from which its error is chosen.
Decoded = tuple[Generation, Int32[Array, "batch"]]


class Loop(NamedTuple):
    """The carry of the decoding loops."""

    state: State
    logprobs: Float[Array, "batch capacity"]  # entry t is for token t + 1
    rounds: Int32[Array, "batch"]

    @property
    def unfinished(self) -> Bool[Array, "batch"]:
        return ~self.state.sequences.finished


def generate(
    target: Target,
    head: AnyHead | None,
    prompt_ids: ArrayLike,
    prompt_lengths: ArrayLike,
    *,
    key: PRNGKeyArray | None = None,
    max_new_tokens: int = 64,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    eos_token_ids: Collection[int] | ArrayLike | None = None,
    pad_token_id: ArrayLike = 0,
    speculative_config: Mapping[str, Any] | None = None,
    attention_backend: str = "auto",
    logprobs_mode: str = RAW,
    weight_format: str = AUTO,
) -> Generation:
    """Continue right-padded prompts. Works inside `jax.jit` and `lax.scan`; has no gradient.

    The sampling settings may be traced, and may be one value or one for each row. The tokens are
    those of plain decoding (`head=None`), whatever the head and the tree. With
    `logprobs_mode="processed_logprobs"`, logprobs are from the distribution that was sampled.
    Logits that are not finite, or an id outside the vocabulary, raise an error; under a trace,
    which cannot, they set `failed`. On an accelerator, a long call first makes a packed copy of
    the weights, unless `weight_format="stored"`.
    """
    models, budget = checked_models("generate", target, head, speculative_config, prompt_ids)
    check_backend(attention_backend)
    check_logprobs_mode(logprobs_mode)
    check_weight_format(weight_format)
    check_integer("max_new_tokens", max_new_tokens, 1)
    defaults = device_defaults()

    tokens, lengths = checked_prompts(prompt_ids, prompt_lengths, max_new_tokens, target.config)
    stop_ids = checked_stop_ids(eos_token_ids, target.config)
    sampler = batch_sampler(len(lengths), key, temperature, top_k, top_p, min_p)
    sequences = Sequences.of_prompts(tokens, lengths, max_new_tokens, stop_ids, sampler)
    settings = round_settings(models, budget.largest, defaults, attention_backend, logprobs_mode)
    # Under any transformation that compiles, even constant prompts are traced by now.
    is_outermost = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(sequences))
    packing = packing_for_call(weight_format, models, max_new_tokens, sequences.tokens.size)
    static = settings, budget, max_new_tokens, defaults, packing
    pad_id = checked_pad_id(pad_token_id)
    out, invalid_ids = _jitted(is_outermost)(models, sequences, pad_id, *static)
    if (failed := known_value(out.failed)) is not None and failed.any():
        row = failed.argmax()
        raise sampling_error(int(np.asarray(invalid_ids)[row]), target.config, f"prompt {row}")
    return out


@cache
def _jitted(is_outermost: bool) -> Callable[..., Decoded]:
    options = compiler_options() if is_outermost else None
    static = "settings", "budget", "new_tokens", "defaults", "packing"
    return jax.jit(_generate, static_argnames=static, compiler_options=options)


def _generate(
    models: Models,
    prompts: Sequences,
    pad_token_id: Int32[Array, ""],
    settings: RoundSettings,
    budget: TokenBudget,
    new_tokens: int,
    defaults: DeviceDefaults,
    packing: Packing,
) -> Decoded:
    """Run `_decode`. On a mesh, each index of the data axis decodes its own rows, in its own pools.

    The results are whole on every device, so that any process can read them, unless the prompts'
    type states a split.
    """
    models, prompts = jax.lax.stop_gradient((models, prompts))

    def decode(models: Models, prompts: Sequences, pad_token_id: Array) -> Decoded:
        static = settings, budget, new_tokens, defaults, packing
        return _decode(models, prompts, pad_token_id, *static)

    if (mesh := mesh_of((models, prompts))) is None:
        return decode(models, prompts, pad_token_id)

    batch = len(prompts.lengths)
    rows = np.arange(batch + -batch % axis_size(mesh, DATA)) % batch  # repeats make it divide
    split = P(split_if_even(mesh, DATA, len(rows)))
    padded = prompts if len(rows) == batch else jax.tree.map(lambda x: x[rows], prompts)
    specs = weight_specs(models, mesh), split, P()

    def decode_and_share(*arguments: Any) -> Decoded:
        own = decode(*arguments)
        whole = jax.lax.all_gather(own, DATA, tiled=True) if DATA in split else own
        return jax.tree.map(lambda column: column[:batch], whole)

    results = maybe_shard_map(decode_and_share, mesh, specs, P())(models, padded, pad_token_id)
    return reshard_explicit(results, mesh, batch_spec(prompts.tokens))


def _decode(
    models: Models,
    prompts: Sequences,
    pad_token_id: Int32[Array, ""],
    settings: RoundSettings,
    budget: TokenBudget,
    new_tokens: int,
    defaults: DeviceDefaults,
    packing: Packing,
) -> Decoded:
    """Prefill, decode plainly while too many rows are unfinished for drafts to pay, then draft."""
    batch, capacity = prompts.tokens.shape
    width, page_size = capacity - new_tokens, defaults.page_size
    sizes, chunk = _rings(models.windows, batch, width, capacity, settings.largest, page_size)
    tables = ring_tables(sizes, batch)
    models = packing.for_prefill.copy_of(models)
    packed = packing.copy_of(models)  # for decoding, whose small steps gain from all of it
    roots, ones = Tree.roots(batch, 1), jnp.ones(batch, jnp.int32)

    def advance(models: Models, loop: Loop, tree: Tree, plan: VerifyPlan) -> Loop:
        computed = loop.state.sequences.computed
        state, output = verify(models, loop.state, tables, tree, plan, settings)
        rows = Ragged.pack(jnp.diff(output.starts), plan.tokens)
        places = jnp.where(rows.live, computed[rows.sequence] + rows.offset, capacity)
        logprobs = loop.logprobs.at[rows.sequence, places].set(output.sampled.logprobs, mode="drop")
        return Loop(state, logprobs, loop.rounds)

    def to_prefill(loop: Loop) -> Int32[Array, "batch"]:
        return jnp.clip(prompts.lengths - loop.state.sequences.computed, 0, chunk)

    def prefill(loop: Loop) -> Loop:
        """Prompts fill each pass in turn, so their padding costs neither time nor memory."""
        tokens = min(batch * chunk, defaults.max_num_batched_tokens)
        ends = jnp.minimum(to_prefill(loop).cumsum(), tokens)
        plan = VerifyPlan.of(jnp.diff(ends, prepend=0), tokens, alternatives=0)
        return advance(models, loop, roots, plan)

    def decoding(rows: int, nodes: int, tokens: int) -> VerifyPlan:
        return VerifyPlan.of(ones, tokens, alternatives=0, decoding=Decoding(rows, nodes))

    def plain_step(loop: Loop) -> Loop:
        return advance(
            packed, loop, roots, decoding(batch, 1, max(batch, defaults.fewest_step_tokens))
        )

    def speculative_step(loop: Loop) -> Loop:
        state, tree = propose(packed, loop.state, tables, budget.plan(loop.unfinished), settings)
        if budget.tokens < budget.drafting_rows * settings.largest.size:
            tree = tree.pruned(budget.tokens - loop.unfinished.sum(), budget.tokens)
        plan = decoding(budget.drafting_rows, settings.largest.size, budget.tokens)
        return advance(packed, loop._replace(state=state), tree, plan)

    def until_unfinished(rows: int, step: Callable[[Loop], Loop], start: Loop) -> Loop:
        def counted(loop: Loop) -> Loop:
            return step(loop._replace(rounds=loop.rounds + loop.unfinished))

        return jax.lax.while_loop(lambda loop: loop.unfinished.sum() > rows, counted, start)

    state = initial_state(models, prompts, sizes)
    loop = Loop(state, jnp.zeros((batch, capacity), jnp.float32), 0 * ones)
    loop = jax.lax.while_loop(lambda loop: to_prefill(loop).sum() > 0, prefill, loop)
    if budget.drafting_rows < batch:
        loop = until_unfinished(budget.drafting_rows, plain_step, loop)
    if budget.drafting_rows > 0:
        loop = until_unfinished(0, speculative_step, loop)
    return _results(
        loop, prompts.lengths, pad_token_id, new_tokens, models.target.config.vocab_size
    )


def _results(
    loop: Loop,
    starts: Int32[Array, "batch"],
    pad_token_id: Int32[Array, ""],
    new_tokens: int,
    vocab_size: int,
) -> Decoded:
    """Cut each row's new tokens and logprobs out of the final state."""
    done = loop.state.sequences
    places, each = starts[:, None] + jnp.arange(new_tokens), jnp.arange(len(starts))[:, None]
    tokens, written = done.tokens[each, places], places < done.lengths[:, None]
    invalid = written & outside_vocabulary(tokens, vocab_size)
    failed = invalid.any(-1)
    logprobs = jnp.where(written, loop.logprobs[each, places - 1], 0)
    generation = Generation(
        tokens=jnp.where(written & ~failed[:, None], tokens, pad_token_id),
        logprobs=jnp.where(failed[:, None], jnp.nan, logprobs),
        lengths=jnp.where(failed, 0, done.lengths - starts),
        rounds=loop.rounds,
        failed=failed,
    )
    return generation, tokens[each[:, 0], invalid.argmax(-1)]


def _rings(
    windows: Collection[int], batch: int, width: int, slots: int, shape: TreeShape, page_size: int
) -> tuple[PoolSizes, int]:
    """Size the pools for prompts of `width` that grow to `slots`, and choose the prefill chunk.

    There is no allocator here: a sliding-window layer reuses a fixed ring of pages. The ring holds
    the window and all that one pass writes, so long prompts are prefilled in chunks.
    """

    def pages(slots_each: int) -> int:
        return batch * -(-slots_each // page_size)

    chunk = min(width, max(min(windows, default=0) // 2, page_size))
    written = max(chunk, shape.lookahead) + 1  # a head may store each row one slot later
    rings = [(window, pages(window_slots(window) + written)) for window in windows]
    sizes = PoolSizes.of(page_size, pages(slots + shape.lookahead), rings)
    return replace(sizes, sequences=batch), chunk if sizes.sliding else width
