"""Time a round against a plain step on this device, with random weights at a preset's shapes.

    python benchmarks/round.py [--config llama-3.1-8b --context 1024 --batch 1 16]

Random weights accept nothing, so this gives the cost of a round alone: speculation pays once a
round yields more tokens than its ratio. The two take turns, and each line gives medians.
"""

import argparse
import statistics
import time
from dataclasses import replace

import jax
import numpy as np
from flax import nnx

from eaglejax import SamplingParams
from eaglejax.config import COMPILED
from eaglejax.decode.defaults import device_defaults
from eaglejax.engine.capacity import EngineOptions
from eaglejax.engine.pair import Pair
from eaglejax.engine.request import RequestRules
from eaglejax.engine.results import read_results
from eaglejax.engine.runner import Runner
from eaglejax.engine.schedule import Schedule, Seat, Work
from eaglejax.kvcache.ledger import Lease
from eaglejax.kvcache.paged import ring_tables
from eaglejax.measure.shapes import own_speculation, randomised, shaped_pair

PAIRS, STEPS = 5, 20
SAMPLING = {
    "greedy": SamplingParams(temperature=0, ignore_eos=True),
    "sampled": SamplingParams(temperature=0.7, top_p=0.9, seed=0, ignore_eos=True),
}


def random_pair(preset: str) -> Pair:
    pair = shaped_pair(preset, own_speculation(preset), "auto")
    target, head = randomised((pair.target, pair.head))
    # A head that is unsure stops early. This one is sure, and so grows its tree to full depth.
    for path, module in nnx.iter_modules(head) if head else ():
        if path[-1:] == ("norm",):  # the last before the logits, in every kind of head
            module.weight[...] *= 30
    return replace(pair, target=target, head=head)


class Decoder:
    """The engine's runner, with sequences that start on pages of random KV."""

    def __init__(self, pair: Pair, context: int, most: int) -> None:
        self.tree, self.context = pair.trees[-1], context
        longest = context + (STEPS + 1) * self.tree.size
        pages_each = -(-longest // device_defaults().page_size)
        options = EngineOptions(max_model_len=longest, num_blocks=most * pages_each)
        capacity = options.fit(pair.models, pair.trees)
        self.tables = np.asarray(ring_tables(capacity.sizes, most))
        self.rules = RequestRules(pair.target.config.vocab_size, (), longest, longest, None)
        self.runner = Runner(pair.models, capacity, self.tree, "auto", COMPILED)
        self.runner.state = replace(self.runner.state, cache=randomised(self.runner.state.cache))

    def seconds_a_step(self, batch: int, params: SamplingParams) -> float:
        seats = [self.seat(row, params) for row in range(batch)]
        work = [Work(seat, tree_size=self.tree.size) for seat in seats]
        step = Schedule([], work, self.tree)
        report = jax.block_until_ready(self.runner.dispatch(replace(step, admitted=seats)))
        start = time.perf_counter()
        for _ in range(STEPS):  # as the engine does, dispatch a step before reading the last
            previous, report = report, self.runner.dispatch(step)
            read_results(step, previous)
        read_results(step, report)
        return (time.perf_counter() - start) / STEPS

    def seat(self, row: int, params: SamplingParams) -> Seat:
        prompt = np.random.default_rng(row).integers(0, self.rules.vocab_size, self.context)
        (request,) = self.rules.samples(prompt.tolist(), params)
        lease = Lease(self.tables[:, row].tolist(), first=[0] * len(self.tables), published=0)
        known = self.context  # as if all cached: only the last token is still to run
        return Seat(request, row, lease, known, known - 1, prefilled=known, prefill_length=known)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", default="llama-3.1-8b", help="a preset")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    pair = random_pair(options.config)
    decoders = [Decoder(each, options.context, max(options.batch)) for each in (pair.plain(), pair)]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {vars(options)}")
    print(f"{decoders[1].tree}\n{'':20}{'plain, ms':>12}{'round, ms':>12}{'ratio':>8}", flush=True)
    for batch in options.batch:
        for name, params in SAMPLING.items():
            _compiling, *pairs = [
                [decoder.seconds_a_step(batch, params) for decoder in decoders]
                for _ in range(1 + PAIRS)
            ]
            plain, whole = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
            ratio = statistics.median(slow / fast for fast, slow in pairs)
            label = f"{name}, batch {batch}"
            print(f"{label:20}{plain:12.2f}{whole:12.2f}{ratio:8.2f}", flush=True)


if __name__ == "__main__":
    main()
