"""`weight_format`: which form the matrices take on each device, for the engine and `generate`.

On Hopper, quantised matrices and experts are packed for the streaming matmul, and bfloat16 ones are
packed in 12 bits. On any accelerator that can read int8, a head is rounded to it: drafts change no
answer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from flax import nnx

from eaglejax.decode.setup import local_device
from eaglejax.decode.state import Models
from eaglejax.errors import EaglejaxError, unknown_name
from eaglejax.kvcache.specs import Spec
from eaglejax.models.packing import (
    Dense,
    Prepare,
    matrix_groups,
    pack_experts,
    pack_matrices,
    round_matrices,
    split_expansions,
)
from eaglejax.models.sharding import bytes_on_each_device
from eaglejax.models.target import Target
from eaglejax.ops import dispatch
from eaglejax.ops.matmul import LoraWeight, streaming
from eaglejax.ops.matmul.quantised import MEMORY_BOUND_TOKENS
from eaglejax.ops.matmul.streaming_weight import PLANES, Format, Plain
from eaglejax.ops.moe import hopper
from eaglejax.ops.moe.kernel import KERNELS
from eaglejax.quantised import QuantisedWeight

AUTO, STORED, TWELVE_BITS = WEIGHT_FORMATS = "auto", "stored", "12bit"
TWELVE_BIT_SHARE = 12 / 16
USUAL_UTILIZATION = 0.9
MOST_ROOM = 0.8  # the share that weights and KV may fill: a step's temporaries need the rest
# How much padding may enlarge a matrix. Twelve bits have little to gain, and other codes much.
MOST_GROWTH_12_BITS, MOST_GROWTH = 1.125, 2
# Packing moves the bytes of about 3 steps, and a round then saves a quarter of one. So it is repaid
# in some 12 rounds at full bandwidth, or twice that at half, and a round yields about 4 tokens.
REPAYING_TOKENS = 96


def check_weight_format(name: str) -> None:
    if name not in WEIGHT_FORMATS:
        raise unknown_name("weight_format", name, WEIGHT_FORMATS)


class Device(NamedTuple):
    """What the choice needs to know of a device."""

    platform: str  # as lowering names it, such as "cuda"
    memory: int  # the bytes that JAX may use, or 0 if it does not say
    in_use: int = 0  # of those, by arrays other than the models' weights

    @classmethod
    def of(cls, device: Any) -> "Device":
        report = device.memory_stats() or {}
        memory, in_use = (report.get(key, 0) for key in ("bytes_limit", "bytes_in_use"))
        return cls(dispatch.platform_of(device), memory, in_use)

    @property
    def room(self) -> int:
        return self.memory - self.in_use

    def for_engine(self, gpu_memory_utilization: float) -> "Device":
        """Count as in use what a share below the usual one leaves to others."""
        spared = self.memory * (1 - gpu_memory_utilization / USUAL_UTILIZATION)
        return self._replace(in_use=max(self.in_use, int(spared)))

    def holds_two_copies(self, target: Target, kv_bytes: int = 0) -> bool:
        """Whether stored and packed weights take under half the room, and leave a KV cache its own.

        `update_weights` needs the other half.
        """
        both = (1 + TWELVE_BIT_SHARE) * bytes_on_each_device(target)
        return both < self.room / 2 and both + kv_bytes < MOST_ROOM * self.room


@dataclass(frozen=True)
class Packing:
    """What is done to the matrices of a target and its head. The default is nothing."""

    has_kernel: bool = False  # the device can run the streaming matmul
    forces_12_bits: bool = False  # whatever the device and the shapes
    keeps_stored: bool = False  # bfloat16 matrices stay beside their 12 bits, for large steps
    rounds_head: bool = False
    splits_expansions: bool = False  # latent attention's `kv_b_proj`
    expert_codes: frozenset[str] = frozenset()  # the formats in which experts are packed

    @classmethod
    def choose(cls, name: str, target: Target, device: Device, kv_bytes: int = 0) -> "Packing":
        """Choose for a `weight_format`. The target's weights may be only shapes."""
        platform = device.platform
        if name == STORED:
            return cls()
        if name == TWELVE_BITS and platform == "tpu":
            raise EaglejaxError(
                f"a TPU has no kernel for weight_format={TWELVE_BITS!r}, and would unpack a whole "
                f"matrix for each matmul: use {AUTO!r}, or quantization='int8' to save memory"
            )
        if name == TWELVE_BITS:
            _check_bfloat16(target)
        is_narrow = target.config.dtype == "bfloat16"
        has_kernel = is_narrow and platform == "cuda" and _has_streaming_kernel()
        reads_int8 = platform == "tpu" or (
            platform == "cuda" and dispatch.gpu_card()[1] >= dispatch.TRITON_CAPABILITY
        )
        expert_codes = frozenset(PLANES if has_kernel else ())  # they never need a stored copy
        has_room = device.holds_two_copies(target, kv_bytes)
        if not has_room and any(map(_has_fp8_inputs, _matrices(target))):
            has_kernel = False  # their large steps need the stored copy
        return cls(
            has_kernel=has_kernel,
            forces_12_bits=name == TWELVE_BITS,
            keeps_stored=has_kernel and has_room,
            rounds_head=is_narrow and reads_int8,
            splits_expansions=_splits_expansions(target, device),
            expert_codes=expert_codes,
        )

    @property
    def packs(self) -> bool:
        return self.has_kernel or self.forces_12_bits

    @property
    def for_prefill(self) -> "Packing":
        """The part that helps large steps too. Other matrices are faster there as stored."""
        return Packing(splits_expansions=self.splits_expansions, expert_codes=self.expert_codes)

    def apply(self, target: Target, head: Any, prepare: Prepare = lambda layers: None) -> None:
        """Convert the models in place. What is converted already stays as it is."""
        if self.rounds_head and head is not None:
            _copy_output_layer(head, target)
            round_matrices(head, prepare)
        for model in filter(None, (target, head)):
            if self.splits_expansions:
                split_expansions(model, target.config.dtype, prepare)
            if self.packs:
                pack_matrices(model, self._wants, self._keeps, prepare)
            if self.expert_codes or self.forces_12_bits:
                pack_experts(model, self._wants_experts, prepare)

    def copy_of(self, models: Models) -> Models:
        """Return converted models, and leave the given ones alone."""
        copy = jax.tree.map(lambda weight: weight, models)
        self.apply(copy.target, getattr(copy.drafter, "head", None))
        return copy

    def _wants(self, format: Format, growth: float) -> bool:
        failure = partial(_matmul_failure, format)
        return self._is_worth_packing(format, growth, self.has_kernel, failure)

    def _wants_experts(self, format: Format, growth: float, activation: str | None) -> bool:
        failure = partial(hopper.selftest_failure, format, activation)
        return self._is_worth_packing(format, growth, format.codes in self.expert_codes, failure)

    def _is_worth_packing(
        self, format: Format, growth: float, has_kernel: bool, failure: Callable[[], str | None]
    ) -> bool:
        is_12_bits = format.codes == "12bit"
        if is_12_bits and self.forces_12_bits:
            return True
        if not has_kernel or growth > (MOST_GROWTH_12_BITS if is_12_bits else MOST_GROWTH):
            return False
        # Once the stored copy is gone, a kernel that fails its self-test has no fast fallback.
        if reason := failure():
            dispatch.warn_once(f"{format.codes} weights stay as they are stored: {reason}")
        return reason is None

    def _keeps(self, weight: Plain) -> bool:
        return self.keeps_stored and (
            _has_fp8_inputs(weight) or not isinstance(weight, QuantisedWeight)
        )


def packing_for_call(name: str, models: Models, new_tokens: int, kv_tokens: int) -> Packing:
    """Choose for one call of `generate`, which must make its own copy, beside the caller's."""
    device, kv_bytes = Device.of(local_device(models)), bytes_of_kv(models.kv_specs, kv_tokens)
    # Processes might disagree about what is in use, and they must compile one program.
    others = device.in_use - bytes_on_each_device(models) if jax.process_count() == 1 else 0
    device = device._replace(in_use=max(others, 0))
    if name != AUTO:
        return Packing.choose(name, models.target, device, kv_bytes)
    head_copy = bytes_on_each_device((models.drafter, models.target.output_layer))
    needed = bytes_on_each_device(models) + head_copy + kv_bytes
    is_short = new_tokens < REPAYING_TOKENS
    if needed > MOST_ROOM * device.room or (is_short and not _experts_lack_triton(models, device)):
        return Packing(splits_expansions=_splits_expansions(models.target, device))
    packing = Packing.choose(name, models.target, device, kv_bytes)
    # A round reads few of the experts, so 12 bits would not repay packing them all.
    codes = packing.expert_codes - {"12bit"} if packing.keeps_stored else frozenset()
    packing = replace(packing, has_kernel=packing.keeps_stored, expert_codes=codes)
    return packing.for_prefill if is_short else packing


def _experts_lack_triton(models: Models, device: Device) -> bool:
    """Whether quantised experts, unless packed, would run in a loop. No call is too short then."""
    has_experts = any(layer.experts for layer in models.target.config.layers)
    if not has_experts or device.platform != "cuda":
        return False
    return dispatch.triton_unsupported_reason("cuda", KERNELS["cuda"]) is not None


def bytes_of_kv(specs: Sequence[Spec], tokens: int) -> int:
    """Bound the bytes of so many tokens' KV, whatever the windows and the mesh."""
    return tokens * sum(spec.bytes_per_token for spec in specs)


def _has_streaming_kernel() -> bool:
    reason = streaming.missing_kernel_reason()
    if reason and dispatch.gpu_card()[1] == dispatch.HOPPER_CAPABILITY:
        dispatch.warn_once(f"weights stay as they are stored, which is slower: {reason}")
    return reason is None


def _splits_expansions(target: Target, device: Device) -> bool:
    """A CPU reads `kv_b_proj` as it is stored, one head at a time."""
    return device.platform != "cpu" and any(layer.latent for layer in target.config.layers)


def _matmul_failure(format: Format) -> str | None:
    narrow, wide = (streaming.selftest_failure(format, n) for n in (1, MEMORY_BOUND_TOKENS))
    return narrow or wide


def _matrices(target: Target) -> list[Plain]:
    return [layer.weight.get_value() for _, group in matrix_groups(target) for layer in group]


def _has_fp8_inputs(weight: Plain) -> bool:
    return isinstance(weight, QuantisedWeight) and weight.fp8_inputs


def _check_bfloat16(target: Target) -> None:
    def kind(weight: Any) -> str:
        if isinstance(weight, Dense):
            return str(weight.dtype)
        return "under a LoRA adapter" if isinstance(weight, LoraWeight) else "quantised"

    if others := sorted(set(map(kind, _matrices(target))) - {"bfloat16"}):
        raise EaglejaxError(
            f"weight_format={TWELVE_BITS!r} holds bfloat16 weights, but these are "
            f"{' and '.join(others)}: use {AUTO!r}"
        )


def _copy_output_layer(head: Any, target: Target) -> None:
    """Give a head that borrows an unquantised output layer a copy, to be rounded with the rest."""
    borrowed = head.output_layer(target)
    if head.lm_head is None and isinstance(borrowed.weight.get_value(), Dense):
        head.lm_head = nnx.data(jax.tree.map(lambda weight: weight, borrowed))
