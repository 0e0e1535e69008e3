"""Dividing one memory budget between the full table, each window, and recurrent states.

How much the engine holds at once, fitted to the device where the user has not said.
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
from eaglejax.decode.setup import CPU, DeviceDefaults, device_defaults
from eaglejax.decode.state import RAW, Models, check_logprobs_mode
from eaglejax.errors import (
    INT32_MAX,
    EaglejaxError,
    check_flag,
    check_integer,
    check_number,
    check_seed,
)
from eaglejax.kvcache.specs import PoolSizes, Spec, window_slots
from eaglejax.models.sharding import bytes_on_each_device, model_devices
from eaglejax.ops.attention import check_backend
from eaglejax.ops.attention.layout import MAX_PAGE_BYTES

# When memory is short, sliding pools are sized as if no sequence were longer than this many
# windows. Sized for the longest context, they would let few short requests run at once.
PLANNED_WINDOWS = 8
SPARE_SNAPSHOTS = 8  # beside a prefix cache's two for each sequence: its prompt and its answer


def state_slots(affordable: int, sequences: int, prefix_caching: bool) -> tuple[int, int]:
    """How many sequences and snapshots get a state. If short, snapshots keep a third."""
    wanted = 2 * sequences * prefix_caching + SPARE_SNAPSHOTS
    slots = max(affordable, 2)
    snapshots = min(max(slots - sequences, -(-slots // 3)), wanted)
    return min(sequences, slots - snapshots), snapshots


@dataclass(frozen=True)
class Demand:
    """What the engine could use, and what that costs."""

    token_bytes: Mapping[int | None, int]  # of all layers with each window, on each device
    page_size: int
    sequences: int
    context: int
    step_tokens: int
    largest: TreeShape

    def affordable(self, budget: int, most: int) -> int:
        """Pages of the full table, up to `most`, that leave the sliding pools their share."""
        return bisect(range(1, most + 1), budget, key=self.cost)

    def sizes(self, pages: int, budget: int) -> PoolSizes:
        """With the full table settled, the sliding pools take what they can use of the rest."""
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
        """A window, the round in flight and the next one for each; and a chunk of some prompt."""
        slots = window_slots(window) + self.largest.size + self.largest.lookahead
        each = -(-slots // self.page_size) + 1  # a window need not start where a page does
        chunk = min(self.step_tokens, sequences * window // 2)
        return sequences * each + chunk // self.page_size


log = logging.getLogger(__name__)

CPU_POOL_BYTES = 384 * 2**20
CPU_POOL_TOKENS = 4096  # the least, where the bytes above hold fewer
CPU_SNAPSHOTS = 4  # likewise
NODES_SHARE = 1 / 8  # of what the weights leave, for the traces of a step's nodes
FEWEST_STEP_TOKENS = 128
EAGER_COPIES = 3  # op by op, a pool is copied at each update, and is not updated in place
TABLE_ENTRIES = 2**17  # half of a TPU's scalar memory
FULLEST = 0.9  # of a device, counting other arrays too, unless `gpu_memory_utilization` is higher
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    sequences: int
    step_tokens: int
    page_size: int
    pages: int
    sliding: tuple[tuple[int, int], ...] = ()  # as in `PoolSizes`
    rerun_tokens: int = 1  # of a prefix hit, whose states the drafter needs
    snapshots: int = 0  # of recurrent states

    @property
    def sizes(self) -> PoolSizes:
        states = self.sequences, self.snapshots, self.rerun_tokens
        return PoolSizes(self.page_size, self.pages, self.sliding, *states)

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
    defaults: DeviceDefaults
    memories: list[tuple[int, int]]  # the bytes that JAX has of each device, and those in use

    @classmethod
    def here(cls, models: Models) -> "Hardware":
        sharding = getattr(jax.tree.leaves(models)[0], "sharding", None)
        return cls.of(sharding.addressable_devices if sharding else jax.local_devices()[:1])

    @classmethod
    def of(cls, devices: Collection[Any]) -> "Hardware":
        """CPU devices share the host's memory. Any other that reports no limit is left out."""
        memories = []
        for device in devices:
            if (report := device.memory_stats() or {}).get("bytes_limit"):
                memories.append((report["bytes_limit"], report.get("bytes_in_use", 0)))
            elif device.platform == "cpu":
                memories.append((_host_bytes() // len(devices), 0))
        return cls(device_defaults(), memories)


@dataclass(frozen=True)
class EngineOptions:
    """`LLM`'s arguments of these names."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int | None = None
    num_blocks: int | None = None
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    attention_backend: str = "auto"
    seed: int | None = None
    logprobs_mode: str = RAW

    def __post_init__(self) -> None:
        for name in ("max_num_seqs", "max_num_batched_tokens", "block_size", "num_blocks"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1, INT32_MAX)
        if self.max_model_len is not None:
            check_integer("max_model_len", self.max_model_len, 2)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        check_flag("enable_prefix_caching", self.enable_prefix_caching)
        check_flag("enforce_eager", self.enforce_eager)
        check_backend(self.attention_backend)
        check_logprobs_mode(self.logprobs_mode)
        check_seed(self.seed)

    def fit(
        self,
        models: Models,
        trees: Sequence[TreeShape],
        eager: Eager = COMPILED,
        hardware: Hardware | None = None,
    ) -> Capacity:
        """`trees` are those that the engine may use, small to large."""
        hardware = hardware or Hardware.here(models)
        defaults, positions = hardware.defaults, models.target.config.max_positions
        context = self.max_model_len or positions
        if context > positions:
            raise EaglejaxError(f"max_model_len {context} exceeds the model's limit of {positions}")
        sequences = self.max_num_seqs or defaults.max_num_seqs
        step_tokens = self.max_num_batched_tokens or self._step_tokens(
            models, hardware, max(defaults.max_num_batched_tokens, 2 * sequences * trees[0].size)
        )
        page_size = self.block_size or _page_size(models, defaults.page_size, sequences * context)
        token_bytes = _token_bytes(models, eager)
        demand = Demand(token_bytes, page_size, sequences, context, step_tokens, trees[-1])
        spare, snapshots = self._spare_bytes(models, demand, hardware), 0
        if models.has_states:
            each = sum(spec.bytes_per_sequence for spec in _own_specs(models))
            each *= EAGER_COPIES if eager.target else 1
            sequences, snapshots = self._state_slots(each, demand, spare, hardware)
            spare -= (sequences + snapshots) * each
        sizes = self._pool_sizes(models, replace(demand, sequences=sequences), spare, hardware)
        pools = page_size, sizes.pages, sizes.sliding, models.drafter.rerun_tokens, snapshots
        return Capacity(context, sequences, step_tokens, *pools)

    def _step_tokens(self, models: Models, hardware: Hardware, tokens: int) -> int:
        """Halved while a step's nodes would hold too much until their commit."""
        smallest = min((total for total, _ in hardware.memories), default=sys.maxsize)
        room = self.gpu_memory_utilization * smallest - bytes_on_each_device(models)
        each = sum(spec.bytes_per_node for spec in _own_specs(models))
        while each and tokens >= 2 * FEWEST_STEP_TOKENS and tokens * each > NODES_SHARE * room:
            tokens //= 2
        return tokens

    def _state_slots(
        self, each: int, demand: Demand, spare: int, hardware: Hardware
    ) -> tuple[int, int]:
        """States get half of the budget at most, or what a stated `num_blocks` leaves."""
        budget = spare - demand.cost(self.num_blocks) if self.num_blocks else spare // 2
        sequences, snapshots = state_slots(
            budget // each, demand.sequences, self.enable_prefix_caching
        )
        if sequences < demand.sequences:
            log.info("memory holds the recurrent states of %d sequences at once", sequences)
        if hardware.defaults is CPU:
            snapshots = min(snapshots, max(CPU_POOL_BYTES // each, CPU_SNAPSHOTS))
        return sequences, snapshots

    def _pool_sizes(
        self, models: Models, demand: Demand, spare: int, hardware: Hardware
    ) -> PoolSizes:
        page_size = demand.page_size
        each = demand.context + demand.largest.lookahead + page_size
        pages = demand.affordable(spare, self.num_blocks or demand.sequences * each // page_size)
        if pages < (self.num_blocks or 1):
            raise self._no_room(pages, models, hardware)
        if hardware.defaults is CPU and self.num_blocks is None:
            modest = min(spare, CPU_POOL_BYTES // model_devices(models))
            least = (self.max_model_len or CPU_POOL_TOKENS) // page_size + 1
            pages = max(demand.affordable(modest, pages), min(least, pages))
            spare = min(spare, max(modest, demand.cost(pages, CPU_POOL_TOKENS // page_size + 1)))
        return demand.sizes(pages, spare)

    def _no_room(self, pages: int, models: Models, hardware: Hardware) -> EaglejaxError:
        total, in_use = min(hardware.memories, key=lambda memory: memory[0] - memory[1])
        message = (
            f"{self.num_blocks or 1} KV pages do not fit: gpu_memory_utilization "
            f"{self.gpu_memory_utilization}, of the {total / 2**30:.1f} GiB that JAX has, "
            f"leaves room for {pages} beside the weights"
        )
        if (others := in_use - bytes_on_each_device(models)) > total // 20:
            message += f" and {others / 2**30:.1f} GiB of other arrays; close() any earlier LLM"
        if models.has_states:
            message += "; recurrent layers also need room for each of max_num_batched_tokens"
        return EaglejaxError(message)

    def _spare_bytes(self, models: Models, demand: Demand, hardware: Hardware) -> int:
        """The allowed share of a device, less its part of the weights and a step's temporaries.

        As in vLLM the share is this engine's own, so a trainer's arrays do not count against it.
        """
        if not hardware.memories:
            if self.num_blocks is None:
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
        weights, share = bytes_on_each_device(models), self.gpu_memory_utilization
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
    """One device's part of each."""
    return [spec.share(model_devices(models)) for spec in models.kv_specs]


def _page_size(models: Models, size: int, table_tokens: int) -> int:
    """Doubled until the page table is small, or a page is as large as a kernel can take."""
    widest = max(spec.bytes_per_token for spec in _own_specs(models))
    while table_tokens > TABLE_ENTRIES * size and 2 * size * widest <= MAX_PAGE_BYTES:
        size *= 2
    return size


def _token_bytes(models: Models, eager: Eager) -> Counter[int | None]:
    """What a token takes on each device, by window."""
    devices, token_bytes = model_devices(models), Counter[int | None]()
    for model, is_eager in ((models.target, eager.target), (models.drafter, eager.drafter)):
        for spec in model.kv_specs:
            copies = EAGER_COPIES if is_eager else 1
            token_bytes[spec.window] += copies * spec.share(devices).bytes_per_token
    return token_bytes
