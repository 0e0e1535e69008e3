"""Compiling the engine's steps ahead of time for an absent device, and inspecting the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding

from eaglejax.config import PLAIN, TreeShape
from eaglejax.cpu.prepack import distinct_arrays
from eaglejax.decode.setup import ACCELERATOR
from eaglejax.decode.state import RoundSettings
from eaglejax.decode.weight_format import Device
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.buffers import Buffers
from eaglejax.engine.inputs import StepInputs
from eaglejax.engine.loading import LoadedModels, prepared
from eaglejax.engine.memory import Hardware, fit_capacity
from eaglejax.engine.params import MAX_LOGPROBS
from eaglejax.engine.programs import FlatState, lower, step_weights
from eaglejax.engine.steps import PROPOSE, ROUND, VERIFY, Step
from eaglejax.errors import EaglejaxError, one_line
from eaglejax.kvcache.specs import Spec, StateSpec
from eaglejax.measure.bounds import Bound, Workload, logical_shape, shard_shapes, weight_leaves
from eaglejax.measure.devices import Accelerator
from eaglejax.measure.hlo import Program
from eaglejax.measure.launches import (
    ATTENTION_KERNEL,
    MATMUL_KERNELS,
    Launches,
    Span,
    TargetLayer,
    count_launches,
)
from eaglejax.mesh import MODEL
from eaglejax.models.config import LayerConfig
from eaglejax.models.deltanet import Dynamics
from eaglejax.models.mla import latent_layers
from eaglejax.models.sharding import bytes_on_each_device, place
from eaglejax.ops.matmul.streaming_weight import StreamingWeight
from eaglejax.quantised import QuantisedWeight


@dataclass(frozen=True)
class StepReport:
    """What one compiled step costs and wastes. Bytes are per device."""

    step: str
    batch: int
    bound: Bound
    temporary_bytes: int
    attention_kernels: int  # calls of the Pallas attention kernel
    product_kernels: int  # calls of the quantised and MoE matmul kernels
    pools_in_place: bool
    copies: list[str]  # of a pool or a weight matrix; these three lists name HLO instructions
    vocabulary_sorts: list[str]
    vocabulary_gathers: list[str]
    collectives: dict[str, int]
    launches: Launches | None  # on a GPU


@dataclass(frozen=True)
class RoundBound:
    """Roofline times for a speculative round and a plain step, at one batch size.

    For a GPU there are estimates too, which add the cost of launching each kernel.
    """

    batch: int
    round_seconds: float
    plain_seconds: float
    round_estimate: Span | None
    plain_estimate: Span | None


@dataclass(frozen=True)
class Report:
    """The result of `eaglejax compile`."""

    tree: TreeShape
    weight_bytes: int
    memory_bytes: int
    kv_tokens: int  # in the pool that the engine would make
    sliding_kv_tokens: dict[int, int]  # by window, for those with smaller pools of their own
    fits: bool
    steps: list[StepReport]
    rounds: list[RoundBound]


class AotEngine:
    """Lowers and compiles an `Engine`'s steps for these devices, from shapes alone."""

    def __init__(
        self, loaded: LoadedModels, args: EngineArgs, kind: Accelerator, devices: Sequence[Any]
    ) -> None:
        self._kind, self._mesh = kind, Mesh(np.array(devices), (MODEL,))
        self.abstract_mesh = self._mesh.abstract_mesh  # from which kernels learn the device's kind
        self._replicated: jax.sharding.Sharding = make_single_device_sharding(devices[0])
        target, head = loaded.target, loaded.head
        if len(devices) > 1:
            self._replicated = NamedSharding(self._mesh, jax.P())
            target, head = place((target, head), self._mesh)
        target, head = self._placed_model((target, head))
        for layer in latent_layers((target, head)):
            layer.pad_rows_for(kind.platform)
        with jax.sharding.use_abstract_mesh(self.abstract_mesh):
            placed = replace(loaded, target=target, head=head)
            self._loaded = prepared(placed, args, Device(kind.platform, kind.memory))
        self._models, trees = self._loaded.models, loaded.trees_for(ACCELERATOR)
        # The arrays have room for the largest tree, but the report is of the usual one.
        self._tree = loaded.trees_for(replace(ACCELERATOR, timed_trees=()))[-1]
        hardware = Hardware(ACCELERATOR, [(kind.memory, 0)])
        self._capacity = capacity = fit_capacity(args, self._models, trees, hardware=hardware)
        self._inputs = StepInputs.of(self._models, capacity, trees[-1], ACCELERATOR)
        self._settings = RoundSettings(
            trees[-1],
            args.attention_backend,
            ACCELERATOR.logit_rows,
            MAX_LOGPROBS,
            args.logprobs_mode,
            ACCELERATOR.batches_states,
            graph_loops=True,
            fewest_tokens=ACCELERATOR.fewest_step_tokens,
        )
        buffers = jax.eval_shape(Buffers.empty, self._models, self._inputs)
        state = replace(buffers.state, cache=self._models.abstract_cache(capacity.sizes))
        self._buffers = self._placed(replace(buffers, state=state))

    def calls(self, batches: Sequence[int], context: int) -> list[tuple[Step, int]]:
        """List the programs of a round at each batch size. Raise if a batch would not fit."""
        capacity, tree = self._capacity, self._tree
        most = min(capacity.sequences, capacity.step_tokens // tree.size)
        if max(batches) > most:
            raise EaglejaxError(
                f"a step holds at most {most} trees of {tree.size} nodes, not {max(batches)}: "
                "raise max_num_seqs and max_num_batched_tokens"
            )
        if not capacity.holds(max(batches), context):
            sliding = "".join(f" ({n:,} in windows of {w:,})" for w, n in self._sliding.items())
            raise EaglejaxError(
                f"{max(batches)} sequences of {context:,} tokens do not fit: the context limit is "
                f"{capacity.max_model_len:,}, and the pool holds {capacity.pool_tokens:,}{sliding}"
            )
        return [(step, batch) for batch in batches for step in self._steps(batch)]

    def lower(self, step: Step, batch: int, tree: TreeShape | None = None) -> jax.stages.Lowered:
        """Lower the program that runs `batch` trees. They are the usual tree by default."""
        size = self._inputs.size(batch, batch * (tree or self._tree).size, batch)
        arguments = self._models, self._settings, FlatState(self._buffers)
        with jax.sharding.use_abstract_mesh(self.abstract_mesh):
            return lower(step, size, *arguments, platform=self._kind.platform)

    def pools(self, step: Step) -> list[tuple[int, ...]]:
        """Return the per-device shapes of the KV pools that the step is given."""
        cache = self._buffers.state.cache
        return shard_shapes(cache.draft_part() if step is PROPOSE else cache)

    def compile(
        self, step: Step, batch: int, context: int, tree: TreeShape | None = None
    ) -> StepReport:
        lowered, work = self.lower(step, batch, tree), self._workload(batch, context)
        tree = tree or self._tree
        halves = {
            PROPOSE: [work.propose],
            VERIFY: [work.verify],
            ROUND: [work.propose, work.verify],
        }
        bound = sum((half(self._models, tree) for half in halves[step]), Bound())
        try:
            compiled: Any = lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise EaglejaxError(f"{step.name} does not fit: {one_line(error)[:300]}") from error
        program, pools = Program(compiled.as_text()), self.pools(step)
        matmuls = sum(map(program.kernels, MATMUL_KERNELS))
        launches = None
        if self._kind.platform == "cuda":
            launches = count_launches(program, self._layers(step), tree.depth, bound.seconds)
        return StepReport(
            step.name,
            batch,
            bound,
            temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
            attention_kernels=program.kernels(ATTENTION_KERNEL),
            product_kernels=matmuls,
            pools_in_place=sum(shape in pools for shape in program.aliased()) == len(pools),
            copies=self._copies(program, pools),
            vocabulary_sorts=program.spanning(["sort"], self.vocabularies),
            vocabulary_gathers=program.spanning(["gather", "all-gather"], self.vocabularies),
            collectives=program.collectives(),
            launches=launches,
        )

    def report(self, steps: list[StepReport], context: int) -> Report:
        """Sum up compiled steps. For a GPU's estimates, this compiles the plain steps too."""
        weights = bytes_on_each_device(self._models)
        temporaries = max(step.temporary_bytes for step in steps)
        needed = weights + bytes_on_each_device(self._buffers) + temporaries
        rounds = [
            self._round([step for step in steps if step.batch == batch], batch, context)
            for batch in dict.fromkeys(step.batch for step in steps)
        ]
        memory, tokens = self._kind.memory, self._capacity.pool_tokens
        fits = needed <= memory
        return Report(self._tree, weights, memory, tokens, self._sliding, fits, steps, rounds)

    @property
    def _sliding(self) -> dict[int, int]:
        capacity = self._capacity
        return {window: pages * capacity.page_size for window, pages in capacity.sliding}

    @property
    def vocabularies(self) -> set[int]:
        """The target's and the head's vocabulary sizes, both whole and per device."""
        target, head = self._loaded.target, self._loaded.head
        outputs = target.output_layer, head and head.output_layer(target)
        return {shape[0] for m in weight_leaves(outputs) for shape in (logical_shape(m), m.shape)}

    def _steps(self, batch: int) -> tuple[Step, ...]:
        inputs = self._inputs
        size = inputs.size(batch, batch * self._tree.size, batch)
        if size in inputs.round_sizes:
            return (ROUND,)
        return (PROPOSE, VERIFY) if size.drafting else (VERIFY,)

    def _round(self, steps: list[StepReport], batch: int, context: int) -> RoundBound:
        plain = steps
        if self._kind.platform == "cuda" and self._tree.size > 1:
            plain = [self.compile(VERIFY, batch, context, PLAIN)]
        return RoundBound(
            batch,
            sum(step.bound.seconds for step in steps),
            self._workload(batch, context).plain(self._loaded.target).seconds,
            self._estimate(steps),
            self._estimate(plain),
        )

    def _estimate(self, steps: list[StepReport]) -> Span | None:
        if self._kind.platform != "cuda":
            return None
        return sum((step.launches.seconds for step in steps if step.launches), Span())

    def _layers(self, step: Step) -> list[TargetLayer]:
        places = {id(array): i for i, array in enumerate(step_weights(step, self._models))}
        cache = self._buffers.state.cache
        states: dict[Spec, set[tuple[int, ...]]] = {
            spec: set(shard_shapes(pools))
            for spec, pools in zip(cache.group_specs, cache.groups, strict=True)
            if isinstance(spec, StateSpec)
        }
        return [
            TargetLayer(
                _layer_kind(layer.config),
                {places[id(array)] for array in jax.tree.leaves(layer) if id(array) in places},
                states.get(layer.kv_spec, ()),
            )
            for layer in self._models.target.layers
        ]

    def _copies(self, program: Program, pools: list[tuple[int, ...]]) -> list[str]:
        """Name the instructions that copy a pool or a weight matrix, or that dequantise one.

        Of a quantised matrix only the codes count, since a matmul's sums outnumber its scales.
        """
        whole = Dynamics | QuantisedWeight | StreamingWeight
        nodes = jax.tree.leaves(self._models, lambda node: isinstance(node, whole))
        matrices = [node for node in nodes if not isinstance(node, Dynamics) and node.ndim >= 2]
        stored = shard_shapes(list(map(_codes, matrices)))
        quantised = [m for m in matrices if isinstance(m, QuantisedWeight | StreamingWeight)]
        unpacked = {math.prod(logical_shape(m)[-2:]) for m in quantised}
        found = program.copies({*pools, *stored}) + program.unpackings(unpacked)
        return list(dict.fromkeys(found))

    def _workload(self, batch: int, context: int) -> Workload:
        return Workload(self._kind, self._mesh.size, batch, context, self._capacity.kv_dtype)

    def _placed(self, arrays: Any) -> Any:
        """Replace arrays with their shapes, replicated unless they have a sharding already."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=getattr(x, "sharding", None) or self._replicated
            ),
            arrays,
        )

    def _placed_model(self, model: Any) -> Any:
        """Like `_placed`, but an array that several layers share stays one argument."""
        arrays, rebuild = distinct_arrays(model)
        return rebuild(self._placed(arrays))


def _layer_kind(config: LayerConfig) -> str:
    mixer = "recurrent" if config.recurrent else "latent" if config.latent else "attention"
    return f"{mixer} with experts" if config.experts else mixer


def _codes(weight: Any) -> Any:
    """Return the arrays that hold a matrix, without any scales."""
    if isinstance(weight, StreamingWeight):
        return weight.packed.words, _codes(weight.stored)
    return weight.codes if isinstance(weight, QuantisedWeight) else weight
