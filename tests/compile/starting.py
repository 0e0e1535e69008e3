"""One start, in a process of its own with four devices. Prints what it did, as JSON."""

import json
import sys
from collections import Counter
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import eaglejax
from eaglejax.compile.cache import CompileCache
from eaglejax.compile.key import describe
from eaglejax.models.target import Target

PROMPT = [1, 2, 3, 4]
CHAIN = {"num_speculative_tokens": 3}
events = Counter()


@contextmanager
def part(report, name):
    events.clear()
    report[name] = {}
    yield report[name]
    report[name] |= {
        "compiled": events["/jax/core/compile/backend_compile_duration"],
        "jax_hits": events["/jax/compilation_cache/cache_hits"],
        "jax_misses": events["/jax/compilation_cache/cache_misses"],
        "traced": events["traced"],
    }


def engine(folder):
    head = {"model": f"{folder}/head", **CHAIN}
    llm = eaglejax.LLM(f"{folder}/target", head, max_num_seqs=1, max_num_batched_tokens=4)
    params = eaglejax.SamplingParams(temperature=0.5, seed=1, max_tokens=8)
    return llm.generate({"prompt_token_ids": PROMPT}, params)[0].outputs[0].token_ids


def in_a_users_jit(folder):
    target = eaglejax.load_target(f"{folder}/target")
    head = eaglejax.load_head(f"{folder}/head", target)

    @jax.jit
    def rollout(target, head, ids, lengths):
        options = {"max_new_tokens": 8, "temperature": 0, "speculative_config": CHAIN}
        return eaglejax.generate(target, head, ids, lengths, **options).tokens

    return rollout(target, head, np.int32([PROMPT]), np.int32([len(PROMPT)])).tolist()[0]


def on_other_devices(prime):
    """One program on the last device, and on meshes in two orders: its result, and where it is."""
    devices, results = jax.devices(), []
    meshes = [Mesh(chosen, ("model",)) for chosen in (devices[2:], devices[:0:-2])]
    split = [NamedSharding(mesh, PartitionSpec("model")) for mesh in meshes]
    for place in (devices[-1], *split):
        x = jax.device_put(np.float32([4, 3, 2, 1]), place)
        lower = jax.jit(lambda x: x / x.sum()).trace(x).lower
        if prime:
            lower().compile()
            jax.clear_caches()  # in memory, so that the one on disk could serve it
        y = CompileCache(devices[-1]).program("share", describe(x=x), lower)(x)
        results.append({part.device.id: part.data.tolist() for part in y.addressable_shards})
    return results


def main(folder, jax_cache, turn):
    jax.config.update("jax_num_cpu_devices", 4)
    jnp.ones(3) + 1  # an array, and a compile, before any cache is set up
    jax.config.update("jax_compilation_cache_dir", jax_cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.monitoring.register_event_listener(lambda event, **_: events.update([event]))
    jax.monitoring.register_event_duration_secs_listener(lambda e, _, **__: events.update([e]))
    run = Target.run
    Target.run = lambda *arguments: (events.update(["traced"]), run(*arguments))[1]

    report, settings = {}, dict(jax.config.values)
    with part(report, "engine") as seen:
        seen["result"] = engine(folder)
    with part(report, "generate") as seen:
        seen["result"] = in_a_users_jit(folder)
    with part(report, "devices") as seen:
        seen["result"] = on_other_devices(prime=turn == "base")
    report["changed"] = [name for name in settings if jax.config.values[name] != settings[name]]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
