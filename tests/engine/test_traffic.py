"""The real engine under random traffic, for each kind of cache."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from eaglejax.config import PLAIN, TreeShape
from eaglejax.decode.setup import CPU
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.programs import Programs
from eaglejax.engine.steps import INIT_STATE, ROUND, VERIFY
from eaglejax.kvcache.paged import Decoding
from tests import oracle
from tests.drafting import Stepper, chain
from tests.engine.engines import (
    DEPTH,
    GREEDY,
    LIMIT,
    OPTIONS,
    PAGE,
    SAMPLING_OPTIONS,
    TREE,
    assert_all_pages_return,
    draft_kv,
    draft_table,
    make_engine,
)
from tests.goldens import PARALLEL_CASES, golden
from tests.tiny import LATENT, RECURRENT, tiny_pair

ARRIVAL = {
    "story": st.integers(0, 1),
    "length": st.integers(1, 23),
    "n": st.integers(1, 3),
    "seed": st.integers(0, 3),
    "max_tokens": st.integers(1, 30),
    "options": st.sampled_from([{}, {}, {"temperature": 1}, *SAMPLING_OPTIONS]),
}


class Traffic(RuleBasedStateMachine):
    """Arrivals, cancels and changes of tree, on a tiny pool and in tiny chunks."""

    case, most_tokens = "eagle3-original", 32

    def models(self):
        """The target, the head, and the head's longest draft."""
        case = golden(self.case)
        depth = min(DEPTH, case.depth) if case.head.config.is_parallel else DEPTH
        return case.target, case.head, depth

    @initialize(
        pages=st.integers(6, 30),
        step_tokens=st.integers(1, 32),
        caching=st.booleans(),
        first=st.fixed_dictionaries(ARRIVAL),
    )
    def start(self, pages, step_tokens, caching, first):
        target, head, self.depth = self.models()
        pair = LoadedModels(target, head, replace(TREE, num_speculative_tokens=self.depth))
        smaller = {"pages": pages, "step_tokens": min(step_tokens, self.most_tokens)}
        if pair.models.has_states:
            smaller["snapshots"] = 1 + pages % 5
        options = replace(OPTIONS, max_num_batched_tokens=self.most_tokens)
        self.engine = make_engine(pair, caching, options, **smaller)
        self.limit, self.requests = min(LIMIT, pages * PAGE), []
        (self.tree,) = pair.trees
        self.engine.policy.choose = lambda batch, measurable: self.tree
        self.engine.policy.observe = lambda *seen: None
        self.arrive(**first)  # Hypothesis leaves some rules out of each run, and often this one

    @rule(**ARRIVAL)
    def arrive(self, story, length, n, seed, max_tokens, options):
        prompt = golden().prompts[story]["token_ids"][:length]  # so that prefixes are shared
        max_tokens = max(max_tokens, options.get("min_tokens", 0))
        params = replace(GREEDY, n=n, seed=seed, max_tokens=max_tokens, **options)
        samples = self.engine.rules.samples(prompt, params)
        self.engine.submit(samples)
        self.requests += samples

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def cancel(self, data):
        data.draw(st.sampled_from(self.requests)).cancel()

    @rule(depth=st.integers(0, DEPTH), size=st.integers(2, 8), floor=st.sampled_from([0, 0.2]))
    def change_tree(self, depth, size, floor):
        shape = TreeShape(min(depth, self.depth), 2, size, floor)
        self.tree = self.engine.loaded.models.drafter.shapes(shape, ())[0] if depth else PLAIN

    @rule(steps=st.integers(1, 6))
    def step(self, steps):
        for _ in range(steps):
            self.engine.step()

    @rule()
    def draft_kv_equals_a_fresh_prefill(self):
        pair = self.engine.loaded
        for seat in self.engine.scheduler.running[-1:]:
            state = jax.device_get(self.engine.runner.state.sequences)
            text = state.tokens[seat.row, : state.computed[seat.row] + 1].tolist()
            if len(text) > max(seat.shared, 1):
                expected = Stepper(pair.target, pair.head, text, chain(1)).draft_kv()
                slots = np.arange(len(text) - 1) + pair.models.drafter.token_shift
                held = slots >= seat.pages.first_held[draft_table(self.engine)] * PAGE
                found = draft_kv(self.engine, seat, slots[held])
                np.testing.assert_allclose(found, expected[:-1][held], atol=1e-4, equal_nan=False)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        assert_all_pages_return(self.engine)
        for request in self.requests:
            output, prompt = request.output, request.token_ids[: request.prompt_length]
            params = replace(request.params, seed=request.params.seed + output.index)
            limit = len(request.token_ids) if output.finish_reason == "abort" else self.limit
            target, found = self.engine.loaded.target, output.token_ids
            assert found == oracle.decode(target, prompt, params, limit, likely=found)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=30, stateful_step_count=25)


class MixedTraffic(Traffic):
    """A recurrent layer and a latent one, under an MTP layer whose spec is the latter's."""

    most_tokens = 8  # each size of step is a compile

    def models(self):
        return *tiny_pair(RECURRENT, LATENT), DEPTH


TestMixedTraffic = MixedTraffic.TestCase
TestMixedTraffic.settings = settings(max_examples=20, stateful_step_count=25)


@pytest.mark.exhaustive
def test_mixed_traffic_with_several_trees_in_a_step():
    machine = type("Traffic", (MixedTraffic,), {"most_tokens": 32})
    run_state_machine_as_test(machine, settings=settings(max_examples=60, stateful_step_count=25))


@pytest.mark.exhaustive
def test_mixed_traffic_in_an_accelerators_programs(monkeypatch):
    """Its states are batched, and steps that only decode have programs with no loop over them."""
    defaults = replace(CPU, batches_states=True, fuses_round=True, fewest_step_tokens=8)
    monkeypatch.setattr("eaglejax.engine.runner.device_defaults", lambda: defaults)
    used, run = set(), Programs.run
    monkeypatch.setattr(Programs, "run", lambda *given: used.add(given[1:3]) or run(*given))
    run_state_machine_as_test(MixedTraffic, settings=TestMixedTraffic.settings)
    arrival = {"story": 0, "length": 9, "seed": 0, "max_tokens": 12, "options": {}}
    for samples, depth in (1, 0), (2, 0), (1, DEPTH):  # each kind of step, whatever was drawn
        scripted = MixedTraffic()
        scripted.start(pages=30, step_tokens=8, caching=True, first=arrival | {"n": samples})
        scripted.change_tree(depth, size=8, floor=0)
        scripted.teardown()

    limits = {size.decoding for step, size in used if step in (ROUND, VERIFY)}
    assert limits == {None, Decoding(1, 1), Decoding(8, 1), Decoding(1, 8)}
    warmed = {job.args[:2] for job in scripted.engine.runner.compile_jobs()}
    assert {step for step, _ in used - warmed} == {INIT_STATE}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PARALLEL_CASES)
def test_traffic_with_a_head_that_drafts_in_one_pass(name):
    machine = type("Traffic", (Traffic,), {"case": name})
    run_state_machine_as_test(machine, settings=settings(max_examples=12, stateful_step_count=25))
