"""Two Mosaic GPU kernels for Gated DeltaNet layers: a pass over prompts and trees, and the commit.

A state's columns are independent. So a program holds a few columns of one head's state in
registers, and runs the rule token by token: each state is read once, and written only when it is
kept. A node whose parent is not the row before it starts again from the root's state, and replays
its ancestors. `ops/recurrent/xla.py` is the reference.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from eaglejax.ops.attention.tiling import Index, divide
from eaglejax.ops.recurrent.layout import HeadShape, Inputs, Outputs, Rows, States, Trace
from eaglejax.ops.recurrent.plan import CONTINUES, NO_SLOT, CommitPlan, PassPlan, Paths, Runs
from eaglejax.pallas.attention.mosaic_jobs import Ref
from eaglejax.pallas.attention.mosaic_refs import interpreted, launch, load, store

THREADS, COLUMNS, KEY_LANES = 128, 32, 8
LARGEST_KEY = 128  # a larger one would not fit in registers
PROGRAMS = 2048  # enough to fill the card. A step with more sequences gives each program several

# A warp has whole columns, 8 of them, so that a sum over the keys needs no shared memory.
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((KEY_LANES, COLUMNS), (KEY_LANES, 8), (2,))),
    warp_dims=(-4,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)

State = Float32[Array, "key_size columns"]
Key = Float32[Array, "key_size"]
Value = Float32[Array, "columns"]


def unsupported_reason(head: HeadShape) -> str | None:
    if head.key_size % KEY_LANES or head.key_size > LARGEST_KEY:
        return f"its key size must be a multiple of {KEY_LANES}, up to {LARGEST_KEY}"
    if head.value_size % COLUMNS or head.channels % THREADS:
        return f"its value size must be a multiple of {COLUMNS}, and a head's inputs of {THREADS}"
    return None


def run_pass(
    pool: States, inputs: Inputs, rows: Rows, plan: PassPlan, interpret: Any = None
) -> tuple[States, Outputs, Outputs]:
    """Return the pool, each row's output, and each node's update. Other rows may hold anything."""
    if interpret is True:
        return interpreted(run_pass, (pool, rows.values, rows.values), pool, inputs, rows, plan)
    like = jax.ShapeDtypeStruct(rows.values.shape, jnp.float32)
    (outputs, updates), pool = _launch(
        _pass, "delta_rule", pool, plan.runs, inputs, rows, (like, like), interpret
    )
    return pool, outputs, updates


def commit(pool: States, trace: Trace, plan: CommitPlan, interpret: Any = None) -> States:
    """Return the pool, with each state advanced to the end of its accepted path."""
    if interpret is True:
        return interpreted(commit, pool, pool, trace, plan)
    arguments = pool, plan.paths, trace.inputs, trace[1:], (), interpret
    return _launch(_commit, "delta_rule_commit", *arguments)[1]


class Program(NamedTuple):
    """One program's part of one sequence's work."""

    pool: Any  # `States`, as references
    inputs: Ref  # of the convolution
    source: Index  # the slot of the sequence's state
    head: Index
    member: Index  # of the head's group
    block: Index  # of columns

    def key(self, ref: Ref, row: Index) -> Key:
        return load(ref.at[row, self.head], LAYOUT.reduce(1))

    def scalar(self, ref: Ref, row: Index) -> Float32[Array, ""]:
        return ref[row, self.head, self.member]

    def value(self, ref: Ref, row: Index) -> Value:
        return load(self.columns(ref, row), LAYOUT.reduce(0))

    def trace(self, row: Index, keys: Ref, log_decay: Ref, updates: Ref) -> tuple:
        """Load the arguments of `_advanced`."""
        return self.key(keys, row), self.scalar(log_decay, row), self.value(updates, row)

    def columns(self, ref: Ref, index: Index) -> Ref:
        whole = [slice(None)] * (len(ref.shape) - 4)
        return ref.at[index, self.head, self.member, *whole, pl.ds(self.block * COLUMNS, COLUMNS)]

    def walk(self, length: Index, row_of: Callable, fetch: Callable, run: Callable) -> State:
        """Advance the sequence's state through `row_of(i)` for each i, and return it.

        `run(state, row, fetch(i))` gives the next state, and the slot in which to store it, if any.
        Each token is fetched while the one before it runs.
        """

        def advance(i: Index, carry: tuple) -> tuple:
            state, token, saved_slot, saved_at = carry
            following = fetch(jnp.minimum(i + 1, length - 1))
            state, slot = run(state, row_of(i), token)

            @pl.when(slot != NO_SLOT)
            def save() -> None:
                store(self.columns(self.pool.matrix, slot), state)
                since = i + 1 - saved_at
                self._save_recent(slot, saved_slot, since, lambda n: row_of(saved_at + n))

            # A snapshot may overwrite the source, so the next save builds on the latest one.
            latest = zip((saved_slot, saved_at), (slot, i + 1), strict=True)
            return state, following, *(jnp.where(slot == NO_SLOT, *each) for each in latest)

        state = load(self.columns(self.pool.matrix, jnp.maximum(self.source, 0)), LAYOUT)
        state = plgpu.layout_cast(jnp.where(self.source == NO_SLOT, 0.0, state), LAYOUT)
        return lax.fori_loop(0, length, advance, (state, fetch(0), self.source, jnp.int32(0)))[0]

    def _save_recent(self, slot: Index, earlier: Index, count: Index, row_of: Callable) -> None:
        """Store the convolution's last inputs: those of slot `earlier`, then of `count` rows."""
        _, _, kept, channels = self.pool.recent.shape
        read = partial(load, layout=plgpu.Layout.WG_STRIDED((channels,), vec_size=1))

        @pl.when((self.member == 0) & (self.block == 0))
        def save() -> None:
            old, recent = self.pool.recent.at[jnp.maximum(earlier, 0), self.head], []
            for i in (count - back for back in range(kept, 0, -1)):
                before = read(old.at[kept + jnp.minimum(i, -1)])
                before = jnp.where(earlier == NO_SLOT, jnp.zeros_like(before), before)
                new = read(self.inputs.at[row_of(jnp.maximum(i, 0)), self.head])
                recent.append(jnp.where(i < 0, before, new))
            for tap, row in enumerate(recent):
                store(self.pool.recent.at[slot, self.head, tap], row)


def _launch(
    body: Callable[..., None],
    name: str,
    pool: States,
    work: Runs | Paths,
    inputs: Inputs,
    tokens: tuple,
    outputs: tuple,
    interpret: Any,
) -> tuple[tuple[Array, ...], States]:
    """Call `body` for each block of columns of each live sequence's state."""
    _, heads, group, _, value_size = pool.matrix.shape
    blocks = value_size // COLUMNS
    each = heads * group * blocks
    at_once = min(len(work.sources), pl.cdiv(PROGRAMS, each))

    def kernel(given: tuple, pool: list[Ref], *written: Ref) -> None:
        work, inputs, tokens = given
        rest, block = divide(lax.axis_index("program"), blocks)
        rest, member = divide(rest, group)
        first, head = divide(rest, heads)

        @pl.loop(0, divide(work.live[0] - first + at_once - 1, at_once)[0])
        def run(turn: Index) -> None:
            sequence = first + turn * at_once
            program = Program(States(*pool), inputs, work.sources[sequence], head, member, block)
            body(program, work, sequence, tokens, *written)

    given = work, inputs, tokens
    results, updated = launch(kernel, name, at_once * each, given, list(pool), outputs, interpret)
    return results, States(*updated)


def _pass(
    program: Program, runs: Runs, sequence: Index, rows: Rows, outputs: Ref, updates: Ref
) -> None:
    start, root, end = (ref[sequence] for ref in (runs.starts, runs.roots, runs.ends))

    def fetch(row: Index) -> tuple:
        gates = (program.scalar(ref, row) for ref in (rows.log_decay, rows.strength))
        return program.key(rows.keys, row), program.value(rows.values, row), *gates

    def fetch_prompt_token(i: Index) -> tuple:
        return program.key(rows.queries, start + i), runs.saves[start + i], fetch(start + i)

    def run_prompt_token(state: State, row: Index, fetched: tuple) -> tuple[State, Index]:
        query, slot, token = fetched
        state, _ = _delta_step(state, *token)
        store(program.columns(outputs, row), _read(state, query))
        return state, slot

    at_root = program.walk(root - start, lambda i: start + i, fetch_prompt_token, run_prompt_token)

    def run_node(row: Index, previous: State) -> State:
        replays, query, token = runs.replays[row], program.key(rows.queries, row), fetch(row)

        def replay(depth: Index, state: State) -> State:
            ancestor = runs.paths[row, depth]
            return _advanced(state, *program.trace(ancestor, rows.keys, rows.log_decay, updates))

        known = jnp.where(replays == CONTINUES, previous, at_root)
        parent = lax.fori_loop(0, replays, replay, known)
        state, update = _delta_step(parent, *token)
        store(program.columns(outputs, row), _read(state, query))
        store(program.columns(updates, row), update)
        return state

    if runs.paths.shape[1] > 1:
        lax.fori_loop(root, end, run_node, at_root)


def _commit(program: Program, paths: Paths, sequence: Index, trace: tuple) -> None:
    def fetch(depth: Index) -> tuple:
        return program.trace(paths.rows[sequence, depth], *trace), paths.saves[sequence, depth]

    def fold(state: State, _: Index, fetched: tuple) -> tuple[State, Index]:
        token, slot = fetched
        return _advanced(state, *token), slot

    program.walk(paths.lengths[sequence], lambda depth: paths.rows[sequence, depth], fetch, fold)


def _delta_step(
    state: State, key: Key, value: Value, log_decay: Array, strength: Array
) -> tuple[State, Value]:
    """Return the state after one token, and the token's update u."""
    update = (value - _read(state, key) * jnp.exp(log_decay)) * strength
    return _advanced(state, key, log_decay, update), update


def _advanced(state: State, key: Key, log_decay: Array, update: Value) -> State:
    added = _spread(key, state.shape, 0) * _spread(update, state.shape, 1)
    return state * jnp.exp(log_decay) + added


def _read(state: State, key: Key) -> Value:
    return (state * _spread(key, state.shape, 0)).sum(0)


def _spread(vector: Key | Value, shape: tuple[int, ...], axis: int) -> State:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), LAYOUT)
