"""The kinds of draft head, and the choice of a drafter from a `speculative_config`.

A new kind of head goes in `KINDS`, `AnyConfig` and `AnyHead`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from flax import nnx

from eaglejax.config import SpeculativeConfig
from eaglejax.draft.assistant.drafter import AssistantDrafter
from eaglejax.draft.assistant.model import Assistant, AssistantConfig
from eaglejax.draft.base import Drafter, TrainableDrafter
from eaglejax.draft.block.drafter import BlockDrafter
from eaglejax.draft.block.model import BlockConfig, BlockHead
from eaglejax.draft.eagle.drafter import EagleDrafter, ParallelEagleDrafter
from eaglejax.draft.eagle.model import EagleHead, HeadConfig
from eaglejax.draft.mtp.drafter import MtpDrafter
from eaglejax.draft.mtp.model import MtpConfig, MtpHead
from eaglejax.draft.ngram import NgramDrafter, WithNgram
from eaglejax.errors import EaglejaxError
from eaglejax.models.sharding import check_divides, unsplit

AnyConfig = HeadConfig | MtpConfig | AssistantConfig | BlockConfig
AnyHead = EagleHead | MtpHead | Assistant | BlockHead
TrainableConfig = HeadConfig | BlockConfig
TrainableHead = EagleHead | BlockHead


class Kind(NamedTuple):
    """How to build one kind of head from its config, and a drafter from that head."""

    head: Callable[[Any, nnx.Rngs], AnyHead]
    drafter: Callable[[Any], Drafter]


def _eagle_drafter(head: EagleHead) -> Drafter:
    return (ParallelEagleDrafter if head.config.is_parallel else EagleDrafter)(head)


KINDS: dict[type, Kind] = {
    HeadConfig: Kind(EagleHead, _eagle_drafter),
    MtpConfig: Kind(MtpHead, MtpDrafter),
    AssistantConfig: Kind(Assistant, AssistantDrafter),
    BlockConfig: Kind(BlockHead, BlockDrafter),
}


def select_drafter(config: SpeculativeConfig | None, head: AnyHead | None) -> Drafter:
    """Return the drafter for a config and a head, or raise if they disagree.

    No config means plain decoding, and no head means n-gram lookup. A head drafts alone if the
    config gives a tree shape. Otherwise lookup adds its chain to the head's tree.
    """
    if config is None:
        return Drafter()
    lookup = NgramDrafter(*config.lookup_range)
    if head is None:
        if (
            config.method not in (None, "ngram")
            or config.aux_layers
            or config.parallel_drafting
            or (config.eagle_topk or 1) > 1
        ):
            raise EaglejaxError("this speculative_config needs a head, and there is none")
        return lookup
    if config.method not in (None, *methods_of(head.config)):
        raise EaglejaxError(f"method is {config.method!r}, but the head is {head.config.method!r}")
    if config.parallel_drafting not in (None, head.config.is_parallel):
        raise EaglejaxError(
            f"parallel_drafting is {config.parallel_drafting}, but this {head.config.title} head "
            f"drafts {'in one pass' if head.config.is_parallel else 'a token at a time'}"
        )
    if config.aux_layers is not None and tuple(config.aux_layers) != head.config.aux_layers:
        raise EaglejaxError("aux_layers differs from the head's: pass it to load_head instead")
    drafter = drafter_of(_sharded(head, config))
    if config.shape is None:
        return cast(Drafter, WithNgram(drafter, lookup))  # it forwards the other members
    if config.prompt_lookup_min or config.prompt_lookup_max:
        raise EaglejaxError("a stated tree is drafted by the head alone: leave out prompt_lookup_*")
    return drafter


def build_head(config: AnyConfig, rngs: nnx.Rngs) -> AnyHead:
    return KINDS[type(config)].head(config, rngs)


def drafter_of(head: AnyHead) -> Drafter:
    return KINDS[type(head.config)].drafter(head)


def methods_of(config: AnyConfig) -> tuple[str, ...]:
    """Return the values of `method` that fit a head.

    DSpark's trainer also makes heads with no Markov bias, which go by either name.
    """
    is_dspark_too = isinstance(config, BlockConfig) and config.shifted
    return (config.method, "dspark") if is_dspark_too else (config.method,)


def trainable_drafter(head: AnyHead) -> TrainableDrafter:
    """Return a head's drafter, or raise if eaglejax cannot train that kind of head."""
    drafter: Any = drafter_of(head)
    if drafter.loss is None:
        raise EaglejaxError(
            f"{head.config.title} heads cannot be trained here: only EAGLE, DFlash and DSpark can"
        )
    return drafter


def trainable(head: AnyHead) -> TrainableHead:
    """Return the head with its type narrowed, or raise if it cannot be trained."""
    trainable_drafter(head)
    return cast(TrainableHead, head)


def check_draft_size(config: SpeculativeConfig | None, devices: int) -> None:
    """Check `draft_tensor_parallel_size` against the target's, which is `devices`."""
    if config is not None and (size := config.draft_tensor_parallel_size) not in (None, 1, devices):
        allowed = "1" if devices == 1 else f"1 or {devices}"
        raise EaglejaxError(
            f"draft_tensor_parallel_size must be {allowed}, not {size}: "
            f"the target's tensor-parallel size is {devices}"
        )


def check_kv_sharing(head: AnyConfig, config: SpeculativeConfig | None, devices: int) -> None:
    """Check that a head that reads the target's KV can be sharded as that KV is."""
    if devices == 1 or not any(layer.shares_kv for layer in head.layers):
        return
    if config is not None and config.draft_tensor_parallel_size == 1:
        raise EaglejaxError(
            f"draft_tensor_parallel_size must be {devices}, not 1: this head reads the target's KV"
        )
    check_divides(head.layers, devices, "the head")


def _sharded(head: AnyHead, config: SpeculativeConfig) -> AnyHead:
    """Replicate the head if its tensor-parallel size is 1. By default, what divides is sharded."""
    size = config.draft_tensor_parallel_size
    check_divides(head.config.layers, size or 1, "the head")
    if size != 1:
        return head
    whole = unsplit(head)
    if not head.config.own_output:  # a copy of the target's output layer stays split as that is
        whole.lm_head = head.lm_head
    return whole
