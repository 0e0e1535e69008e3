"""Sizing the batch and the KV pools to the device's memory, where the user has not set them.

One budget is divided between the full page table, each sliding window, and recurrent states.
"""

import logging
import os
import sys
from bisect import bisect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from eaglejax.config import COMPILED, Eager, TreeShape
from eaglejax.decode.setup import ACCELERATOR, CPU, DeviceDefaults, device_defaults
from eaglejax.decode.state import Models
from eaglejax.engine.args import EngineArgs
from eaglejax.errors import (
    EaglejaxError,
)
from eaglejax.kvcache.specs import PoolSizes, Spec, window_slots
from eaglejax.models.sharding import bytes_on_each_device, model_devices
from eaglejax.ops.attention.layout import FP8_BITS, MAX_PAGE_BYTES

log = logging.getLogger(__name__)

CPU_POOL_BYTES = 384 * 2**20
CPU_POOL_TOKENS = 4096  # the least, where the bytes above hold fewer
CPU_SNAPSHOTS = 4  # likewise
NODES_SHARE = 1 / 8  # of what the weights leave, for the traces of a step's nodes
FEWEST_STEP_TOKENS = 128
EAGER_COPIES = 3  # op by op, a pool is copied at each update, and is not updated in place
TABLE_ENTRIES = 2**17  # of the page table, for an accelerator's usual batch
FP8_POOL_BYTES = 2**31  # of one layer: the most that the Triton kernel's offsets reach
# By the memory that JAX has of an accelerator: how many times the default batch and step may grow.
GROWTH = {56 * 2**30: 4, 28 * 2**30: 2}
LEAST_POOL = 3 / 4  # of the KV pool, which a larger batch and step must leave
FULLEST = 0.9  # of a device, counting other arrays too, unless `gpu_memory_utilization` is higher
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# When memory is short, sliding pools are sized as if no sequence were longer than this many
# windows. Sized for the longest context, they would let few short requests run at once.
PLANNED_WINDOWS = 8
SPARE_SNAPSHOTS = 8  # beside a prefix cache's two for each sequence: its prompt and its answer


def state_slots(affordable: int, sequences: int, prefix_caching: bool) -> tuple[int, int]:
    """Divide the states between sequences and snapshots. If they are few, snapshots get a third."""
    wanted = 2 * sequences * prefix_caching + SPARE_SNAPSHOTS
    slots = max(affordable, 2)
    snapshots = min(max(slots - sequences, -(-slots // 3)), wanted)
    return min(sequences, slots - snapshots), snapshots


@dataclass(frozen=True)
class Demand:
    """The KV that the engine could use, and what pools of each size would cost in bytes."""

    token_bytes: Mapping[int | None, int]  # of all layers with each window, on each device
    page_size: int
    sequences: int
    context: int
    step_tokens: int
    largest: TreeShape

    def affordable(self, budget: int, most: int) -> int:
        """Count the full table's pages, up to `most`, that leave sliding pools their share."""
        return bisect(range(1, most + 1), budget, key=self.cost)

    def sizes(self, pages: int, budget: int) -> PoolSizes:
        """Size the sliding pools to what the full table's `pages` leave of the budget."""
        extent = bisect(range(1, pages + 1), budget, key=partial(self.cost, pages))
        return self._sizes(pages, extent)

    def cost(self, pages: int, extent: int = 0) -> int:
        sizes = self._sizes(pages, extent)
        return self.page_size * sum(sizes.pages_of(w) * n for w, n in self.token_bytes.items())

    def _sizes(self, pages: int, extent: int) -> PoolSizes:
        """Each sliding pool has its share of `pages`, or `extent` pages if that is more."""

        def sliding_pages(window: int) -> int:
            share = pages * window // min(self.context, PLANNED_WINDOWS * window)
            least, most = self._needed(window, 1), self._needed(window, self.sequences)
            return min(max(share, extent, least), most)

        windows = (window for window in self.token_bytes if window is not None)
        return PoolSizes.of(self.page_size, pages, ((w, sliding_pages(w)) for w in windows))

    def _needed(self, window: int, sequences: int) -> int:
        """Count pages for each sequence's window and two rounds, and for one prefill chunk."""
        slots = window_slots(window) + self.largest.size + self.largest.lookahead
        each = -(-slots // self.page_size) + 1  # a window need not start where a page does
        chunk = min(self.step_tokens, sequences * window // 2)
        return sequences * each + chunk // self.page_size


@dataclass(frozen=True)
class Capacity:
    """How much an engine holds at once."""

    max_model_len: int
    sequences: int
    step_tokens: int
    page_size: int
    pages: int
    sliding: tuple[tuple[int, int], ...] = ()  # as in `PoolSizes`
    rerun_tokens: int = 1  # of a prefix hit, whose states the drafter needs
    snapshots: int = 0  # of recurrent states
    kv_dtype: str | None = None

    @property
    def sizes(self) -> PoolSizes:
        states = self.sequences, self.snapshots, self.rerun_tokens
        return PoolSizes(self.page_size, self.pages, self.sliding, *states, self.kv_dtype)

    @property
    def pool_tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def longest(self) -> int:
        return min(self.max_model_len, self.pool_tokens)

    def holds(self, sequences: int, length: int) -> bool:
        return length <= self.max_model_len and all(
            sequences * min(length, window or length) <= pages * self.page_size
            for window, pages in self.sizes.tables
        )


@dataclass(frozen=True)
class Hardware:
    """The devices that an engine is sized for."""

    defaults: DeviceDefaults
    memories: list[tuple[int, int]]  # the bytes that JAX has of each device, and those in use

    @property
    def smallest(self) -> int:
        """The least memory that JAX has of any device, or 0 if none reports it."""
        return min((total for total, _ in self.memories), default=0)

    @property
    def growths(self) -> list[int]:
        """The factors by which the default batch and step may grow, largest first."""
        allowed = [growth for least, growth in GROWTH.items() if self.smallest >= least]
        return [] if self.defaults is CPU else allowed

    @classmethod
    def here(cls, models: Models) -> "Hardware":
        sharding = getattr(jax.tree.leaves(models)[0], "sharding", None)
        return cls.of(sharding.addressable_devices if sharding else jax.local_devices()[:1])

    @classmethod
    def of(cls, devices: Collection[Any]) -> "Hardware":
        """Read the devices' memory. CPUs share the host's; others with no limit are left out."""
        memories = []
        for device in devices:
            if (report := device.memory_stats() or {}).get("bytes_limit"):
                memories.append((report["bytes_limit"], report.get("bytes_in_use", 0)))
            elif device.platform == "cpu":
                memories.append((_host_bytes() // len(devices), 0))
        return cls(device_defaults(), memories)


def fit_capacity(
    args: EngineArgs,
    models: Models,
    trees: Sequence[TreeShape],
    eager: Eager = COMPILED,
    hardware: Hardware | None = None,
) -> Capacity:
    """Choose the engine's sizes. `trees` are those that it may draft, small to large.

    On a large accelerator the default batch and step grow, if their temporaries and recurrent
    states leave most of the pool, and room for as long a request.
    """
    hardware = hardware or Hardware.here(models)
    fit = partial(_fit, args, models, trees, eager, hardware)
    capacity = fit(1)
    least_pool = max(LEAST_POOL * capacity.pool_tokens, capacity.longest)
    for growth in hardware.growths:
        with suppress(EaglejaxError):  # it leaves no room for a pool
            if (grown := fit(growth)).pool_tokens >= least_pool:
                capacity = grown
                break
    if capacity.sequences < (args.max_num_seqs or hardware.defaults.max_num_seqs):
        log.info("memory holds the recurrent states of %d sequences at once", capacity.sequences)
    return capacity


def _fit(
    args: EngineArgs,
    models: Models,
    trees: Sequence[TreeShape],
    eager: Eager,
    hardware: Hardware,
    growth: int,
) -> Capacity:
    """Size the pools for a default batch and step that are `growth` times the device's usual."""
    defaults, positions = hardware.defaults, models.target.config.max_positions
    context = args.max_model_len or positions
    if context > positions:
        raise EaglejaxError(f"max_model_len {context} exceeds the model's limit of {positions}")
    sequences = args.max_num_seqs or growth * defaults.max_num_seqs
    wanted = max(growth * defaults.max_num_batched_tokens, 2 * sequences * trees[0].size)
    step_tokens = args.max_num_batched_tokens or _step_tokens(args, models, hardware, wanted)
    page_size = args.block_size or _page_size(args, models, defaults.page_size, sequences, context)
    token_bytes = _token_bytes(args, models, eager)
    demand = Demand(token_bytes, page_size, sequences, context, step_tokens, trees[-1])
    spare, snapshots = _spare_bytes(args, models, demand, hardware), 0
    if models.has_states:
        states = [spec.bytes_per_sequence for spec in _own_specs(models)]
        # In a batch, XLA also holds a copy of one layer's states.
        each = sum(states) + max(states) * defaults.batches_states
        each *= EAGER_COPIES if eager.target else 1
        sequences, snapshots = _state_slots(args, each, demand, spare, hardware)
        spare -= (sequences + snapshots) * each
    sizes = _pool_sizes(args, models, replace(demand, sequences=sequences), spare, hardware)
    pools = page_size, sizes.pages, sizes.sliding, models.drafter.rerun_tokens, snapshots
    return Capacity(context, sequences, step_tokens, *pools, _pool_dtype(args, hardware))


def _pool_dtype(args: EngineArgs, hardware: Hardware) -> str | None:
    """Return `PoolSizes.kv_dtype`. A CPU holds FP8 as bits, unless it interprets a kernel."""
    is_xla_on_cpu = hardware.defaults is CPU and args.attention_backend in ("auto", "xla")
    return FP8_BITS.name if args.kv_dtype and is_xla_on_cpu else args.kv_dtype


def _step_tokens(args: EngineArgs, models: Models, hardware: Hardware, tokens: int) -> int:
    """Halve a step's tokens while recurrent layers would need too much memory for its nodes."""
    smallest = hardware.smallest or sys.maxsize
    room = args.gpu_memory_utilization * smallest - bytes_on_each_device(models)
    each = sum(spec.bytes_per_node for spec in _own_specs(models))
    while each and tokens >= 2 * FEWEST_STEP_TOKENS and tokens * each > NODES_SHARE * room:
        tokens //= 2
    return tokens


def _state_slots(
    args: EngineArgs, each: int, demand: Demand, spare: int, hardware: Hardware
) -> tuple[int, int]:
    """Count the recurrent states that fit in half the budget, or in what `num_blocks` leaves."""
    budget = spare - demand.cost(args.num_blocks) if args.num_blocks else spare // 2
    sequences, snapshots = state_slots(budget // each, demand.sequences, args.enable_prefix_caching)
    if hardware.defaults is CPU:
        snapshots = min(snapshots, max(CPU_POOL_BYTES // each, CPU_SNAPSHOTS))
    return sequences, snapshots


def _pool_sizes(
    args: EngineArgs, models: Models, demand: Demand, spare: int, hardware: Hardware
) -> PoolSizes:
    page_size = demand.page_size
    each = demand.context + demand.largest.lookahead + page_size
    useful = demand.sequences * each // page_size
    if args.kv_dtype:
        widest = max(spec.stored_as(args.kv_dtype).bytes_per_token for spec in _own_specs(models))
        useful = min(useful, FP8_POOL_BYTES // (widest * page_size or 1))
    pages = demand.affordable(spare, args.num_blocks or useful)
    if pages < (args.num_blocks or 1):
        raise _no_room(args, pages, models, hardware)
    if hardware.defaults is CPU and args.num_blocks is None:
        modest = min(spare, CPU_POOL_BYTES // model_devices(models))
        least = (args.max_model_len or CPU_POOL_TOKENS) // page_size + 1
        pages = max(demand.affordable(modest, pages), min(least, pages))
        spare = min(spare, max(modest, demand.cost(pages, CPU_POOL_TOKENS // page_size + 1)))
    return demand.sizes(pages, spare)


def _no_room(args: EngineArgs, pages: int, models: Models, hardware: Hardware) -> EaglejaxError:
    total, in_use = min(hardware.memories, key=lambda memory: memory[0] - memory[1])
    message = (
        f"{args.num_blocks or 1} KV pages do not fit: gpu_memory_utilization "
        f"{args.gpu_memory_utilization}, of the {total / 2**30:.1f} GiB that JAX has, "
        f"leaves room for {pages} beside the weights"
    )
    if (others := in_use - bytes_on_each_device(models)) > total // 20:
        message += f" and {others / 2**30:.1f} GiB of other arrays; close() any earlier LLM"
    if models.has_states:
        message += "; recurrent layers also need room for each of max_num_batched_tokens"
    return EaglejaxError(message)


def _spare_bytes(args: EngineArgs, models: Models, demand: Demand, hardware: Hardware) -> int:
    """Return the bytes for pools: a device's allowed share, less weights and temporaries.

    As in vLLM the share is this engine's own, so a trainer's arrays do not count against it.
    """
    if not hardware.memories:
        if args.num_blocks is None:
            raise EaglejaxError(
                "the device reports no memory limit, as with XLA_PYTHON_CLIENT_ALLOCATOR="
                "platform, so gpu_memory_utilization cannot size the pools: state num_blocks"
            )
        return sys.maxsize
    config, step_tokens = models.target.config, demand.step_tokens
    widest = max(2 * layer.intermediate_size + 8 * layer.hidden_size for layer in config.layers)
    drafted = demand.sequences * models.drafter.cost(models.target, demand.largest).logits
    verified = 8 * min(hardware.defaults.logit_rows, step_tokens) * config.vocab_size
    temporaries = 4 * (2 * step_tokens * widest + max(verified, drafted))
    nodes = min(step_tokens, demand.sequences * demand.largest.size)
    temporaries += nodes * sum(spec.bytes_per_node for spec in _own_specs(models))
    weights, share = bytes_on_each_device(models), args.gpu_memory_utilization
    return min(
        int(min(share * total - weights, max(share, FULLEST) * total - in_use)) - temporaries
        for total, in_use in hardware.memories
    )


def _host_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is none, or it says "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _own_specs(models: Models) -> list[Spec]:
    """Return one device's part of each layer's cache spec."""
    devices = model_devices(models)
    return [spec.share(devices) for spec in models.kv_specs]


def _page_size(args: EngineArgs, models: Models, size: int, sequences: int, context: int) -> int:
    """Double the page size until the table is small, or a kernel could take no larger page.

    Each sequence wastes part of a page, so a grown batch gets a larger table, not larger pages.
    """
    usual = min(sequences, ACCELERATOR.max_num_seqs)
    table_tokens = max(usual, sequences // max(GROWTH.values())) * context
    widest = max(spec.stored_as(args.kv_dtype).bytes_per_token for spec in _own_specs(models))
    while table_tokens > TABLE_ENTRIES * size and 2 * size * widest <= MAX_PAGE_BYTES:
        size *= 2
    return size


def _token_bytes(args: EngineArgs, models: Models, eager: Eager) -> Counter[int | None]:
    """Return the bytes of KV that a token takes on each device, by window."""
    devices, token_bytes = model_devices(models), Counter[int | None]()
    for model, is_eager in ((models.target, eager.target), (models.drafter, eager.drafter)):
        for spec in model.kv_specs:
            copies = EAGER_COPIES if is_eager else 1
            own = spec.share(devices).stored_as(args.kv_dtype)
            token_bytes[spec.window] += copies * own.bytes_per_token
    return token_bytes
