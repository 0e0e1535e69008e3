"""One sequence stepped through the real round, with its drafts and draft logits in view."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from eaglejax.config import TreeShape
from eaglejax.decode.round import propose, verify
from eaglejax.decode.state import DraftPlan, Models, RoundSettings, Sequences, State, VerifyPlan
from eaglejax.draft import growth
from eaglejax.draft.block import drafter
from eaglejax.draft.registry import drafter_of
from eaglejax.draft.tree import Tree
from eaglejax.engine.steps import PROPOSE, ROUND
from eaglejax.kvcache.specs import PoolSizes
from eaglejax.sampling import Sampler
from tests import oracle

PAGE_SIZE = 4
CAPACITY = 192
CHUNK = 64

_seen = []


@partial(jax.jit, static_argnames="settings")
def _propose(*arguments, settings):
    """Reports the logits of each level, and of a selector's first choice; and their tokens."""
    likeliest, largest = growth._likeliest, drafter.largest

    def report(logits, ids):
        seen = logits, jnp.broadcast_to(ids, logits.shape)
        jax.debug.callback(lambda *x: _seen.append(jax.tree.map(np.array, x)), *seen, ordered=True)
        return logits

    def watched(logits, owners, positions, live, sampler, ids, width):
        return likeliest(report(logits, ids), owners, positions, live, sampler, ids, width)

    with (
        mock.patch.object(growth, "_likeliest", watched),
        mock.patch.object(drafter, "largest", lambda x, **sizes: largest(report(x, -1), **sizes)),
    ):
        return propose(*arguments, settings)


_verify = jax.jit(verify, static_argnames="settings")


class Stepper:
    """The pool starts as NaN and its pages are out of order, so that a stray read shows."""

    def __init__(
        self, target, head, prompt, shape, temperature=0.0, seed=0, chunk=CHUNK, logit_rows=8
    ):
        self.models = Models(target, drafter_of(head))
        (shape,) = self.models.drafter.shapes(shape, ())
        self.settings = RoundSettings(shape, "auto", logit_rows)
        pages = (CAPACITY + shape.lookahead) // PAGE_SIZE + 1
        self.tables = np.random.default_rng(0).permutation(pages).astype(np.int32)[None, None]
        sequences = Sequences(
            tokens=np.pad(np.int32([prompt]), ((0, 0), (0, CAPACITY - len(prompt)))),
            lengths=np.int32([len(prompt)]),
            computed=np.int32([0]),
            shared=np.int32([0]),
            finished=np.array([False]),
            max_lengths=np.int32([CAPACITY]),
            stop_ids=np.int32([[]]),
            sampler=Sampler(
                np.uint32([[0, seed]]),
                np.float32([temperature]),
                top_k=np.int32([0]),
                top_p=np.float32([1]),
                min_p=np.float32([0]),
            ),
        )
        empty = self.models.empty_cache(PoolSizes(PAGE_SIZE, pages))
        cache = jax.tree.map(lambda pool: pool + jnp.nan, empty)
        self.state = State(sequences, cache, self.models.drafter.empty_state(1))
        for start in range(0, len(prompt), chunk):
            self.verify(Tree.roots(1, shape.size), min(chunk, len(prompt) - start))

    @property
    def tokens(self):
        sequences = jax.device_get(self.state.sequences)
        return sequences.tokens[0, : sequences.lengths[0]].tolist()

    def propose(self):
        """The tree, and the draft logits of each level."""
        shape = self.settings.largest
        plan = DraftPlan(
            np.int32([0]), np.int32([shape.size]), np.int32(shape.depth), np.float32(shape.floor)
        )
        _seen.clear()
        self.state, tree = _propose(
            self.models, self.state, self.tables, plan, settings=self.settings
        )
        tree = jax.device_get(tree)
        jax.effects_barrier()
        self.token_ids = [ids for _, ids in _seen]  # of those logits' columns
        return tree, [logits for logits, _ in _seen]

    def verify(self, tree, known=1):
        """How many drafts were accepted."""
        plan = VerifyPlan(np.int32([known]), np.array([False]), np.int32(0), CHUNK)
        self.state, output = _verify(
            self.models, self.state, self.tables, tree, plan, self.settings
        )
        return int(output.accepted[0])

    def draft_kv(self):
        """The head's rows for the text so far: `[slots, kv_heads, 2 * head_size]`."""
        pool = np.asarray(self.state.cache.pools(self.models.drafter.kv_specs)[0])
        slots = np.arange(len(self.tokens) - 1) + self.models.drafter.token_shift
        return pool[self.tables[0, 0, slots // PAGE_SIZE], :, slots % PAGE_SIZE]


def draft_logits(head, target, state):
    output, normed = head.read_out(target, state)
    return output.logits(normed)


def chain(depth):
    return TreeShape(depth, 1, depth + 1)


def chain_logits(target, head, prompt_ids, depth):
    """The target's first token, then the first round's greedy drafts and their logits."""
    stepper = Stepper(target, head, list(prompt_ids), chain(depth))
    tree, logits = stepper.propose()
    return stepper.tokens[-1], tree.tokens[0, 1:].tolist(), np.stack([level[0] for level in logits])


def eagle2(path_logits, ids, length, shape, temperature, key):
    """EAGLE-2 as its paper has it: expand the best of each level, then rerank all.

    `path_logits(path)` rates the tokens `ids`. Returns the tree's paths, and each level's best one.
    """
    frontier, everything, leaders = [(0.0, [])], [], []
    for depth in range(shape.depth):
        noise = temperature * oracle.noise(key, length + depth, max(ids) + 1)[ids]
        leaders.append(frontier[0][1])
        children = []
        for score, path in frontier:
            scores = oracle.log_softmax(path_logits(path) + noise)
            best = np.argsort(-scores)[: shape.width]
            children += [(score + scores[i], [*path, int(ids[i])]) for i in best]
        children = [child for child in children if child[0] > shape.floor]
        everything += children
        frontier = sorted(children, reverse=True)[: shape.width]
        if sum(np.exp(score) for score, _ in frontier) ** 3 < shape.min_probability:
            break
    return sorted(path for _, path in sorted(everything, reverse=True)[: shape.size - 1]), leaders


def paths_of(tree, row=0):
    paths = [[]]
    for node in range(1, tree.sizes[row]):
        paths.append([*paths[tree.parents[row, node]], int(tree.tokens[row, node])])
    return sorted(paths[1:])


def watch_trees(llm, monkeypatch):
    """A list that gains the text and the drafted paths of each tree."""
    programs, seen = llm._engine.runner.programs, []
    run = programs.run

    def watched(step, size, state, *inputs):
        if step not in (PROPOSE, ROUND):
            return run(step, size, state, *inputs)
        sequences = jax.tree.map(np.array, state.unflatten().state.sequences)
        run(step, size, state)
        tree = jax.tree.map(np.array, state.unflatten().tree)
        for row in np.flatnonzero(tree.sizes > 1):
            text = sequences.tokens[row, : sequences.lengths[row]].tolist()
            seen.append((text, paths_of(tree, row)))
        return None

    monkeypatch.setattr(programs, "run", watched)
    return seen


def watch_requests(llm, monkeypatch):
    """A list that gains each request that is submitted."""
    submit, seen = llm._engine.submit, []

    def watched(requests):
        requests = list(requests)
        seen.extend(requests)
        return submit(requests)

    monkeypatch.setattr(llm._engine, "submit", watched)
    return seen
