"""Time `LLM` on a model with recurrent, latent or expert layers, beside the floor of its bytes.

The floor is the time to read, at a copy's bandwidth, the weights as they are held, the KV and the
states. It assumes that tokens choose experts evenly. A model too large for the device loses layers.
A long prompt is timed too, with no floor.
"""

from collections.abc import Iterator
from functools import partial

import jax

from benchmarks.device.bandwidth import copy_bandwidth
from benchmarks.device.callers import random_llm
from benchmarks.device.harness import median
from benchmarks.device.report import Row
from benchmarks.device.sizes import LAYERS, Format, Sizes
from eaglejax.decode.weight_format import Device
from eaglejax.measure.bounds import Workload
from eaglejax.measure.shapes import abstract_models
from eaglejax.models.sharding import bytes_on_each_device

WEIGHTS_SHARE = 0.8  # of the device's memory, which leaves room for a head, states and KV
FEWEST_LAYERS = 4  # with one of each kind
# Steps this large prefill the last prompt before the first answer ends.
STEP_TOKENS = 2048


def measure(sizes: Sizes, case: str) -> Iterator[Row]:
    kind, chosen, most_floors = LAYERS[case]
    name, rate = getattr(sizes, kind), copy_bandwidth(sizes)
    layers = layers_that_fit(name, chosen, Device.of(jax.devices()[0]).memory)
    limits = {"max_num_seqs": max(sizes.layer_batches), "max_num_batched_tokens": STEP_TOKENS}
    with chosen.preset(name, layers) as preset:
        for nodes, batches in ((1, sizes.layer_batches), (sizes.nodes[0], (1,))):
            with random_llm(preset, nodes > 1, enable_prefix_caching=False, **limits) as llm:
                for batch in batches:
                    taken = llm.round(nodes, batch, sizes.context, sizes.rounds)
                    work, models = Workload(None, 1, batch, sizes.context), llm.loaded.models
                    read = (
                        work.propose(models, taken.tree) + work.verify(models, taken.tree)
                        if nodes > 1
                        else work.plain(models.target)
                    ).bytes
                    yield {
                        "Layers": layers,
                        "Batch": batch,
                        "Nodes": taken.tree.size,
                        "ms": taken.seconds * 1e3,
                        "Read, MB": read / 1e6,
                        "Floor, ms": read / rate * 1e3,
                        "Floors": taken.seconds * rate / read,
                        "Target, floors": most_floors if nodes == 1 else None,
                        "Dispatch, ms": taken.dispatch_seconds * 1e3,
                        "Kernels": llm.kernels,
                    }
                if nodes == 1:
                    seconds = median(partial(llm.seconds, 1, sizes.long_prompt, 1, {}))
                    yield {"Layers": layers, "Prompt": sizes.long_prompt, "ms": seconds * 1e3}


def layers_that_fit(name: str, chosen: Format, memory: int) -> int:
    """Count the preset's first layers that fit in `memory`. If that is 0, for unknown, all do."""
    with chosen.preset(name) as preset:
        target = abstract_models(preset, None, "auto").target
    count, excess = len(target.layers), bytes_on_each_device(target) - WEIGHTS_SHARE * memory
    while memory and excess > 0 and count > FEWEST_LAYERS:
        count -= 1
        excess -= bytes_on_each_device(target.layers[count])
    return count
