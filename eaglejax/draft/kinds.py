"""Each kind of head: its config, its weights, and the drafter that runs them."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from flax import nnx

from eaglejax.draft.assistant import AssistantDrafter
from eaglejax.draft.assistant_head import Assistant, AssistantConfig
from eaglejax.draft.block import BlockDrafter
from eaglejax.draft.block_head import BlockConfig, BlockHead
from eaglejax.draft.eagle import EagleDrafter
from eaglejax.draft.head import Head, HeadConfig
from eaglejax.draft.mtp import MtpDrafter
from eaglejax.draft.mtp_head import MtpConfig, MtpHead
from eaglejax.draft.parallel_eagle import ParallelEagleDrafter
from eaglejax.draft.protocol import Drafter, Trainee
from eaglejax.errors import EaglejaxError

AnyConfig = HeadConfig | MtpConfig | AssistantConfig | BlockConfig
AnyHead = Head | MtpHead | Assistant | BlockHead
TrainableConfig = HeadConfig | BlockConfig
TrainableHead = Head | BlockHead


class Kind(NamedTuple):
    head: Callable[[Any, nnx.Rngs], AnyHead]
    drafter: Callable[[Any], Drafter]


def _eagle_drafter(head: Head) -> Drafter:
    return (ParallelEagleDrafter if head.config.is_parallel else EagleDrafter)(head)


KINDS: dict[type, Kind] = {
    HeadConfig: Kind(Head, _eagle_drafter),
    MtpConfig: Kind(MtpHead, MtpDrafter),
    AssistantConfig: Kind(Assistant, AssistantDrafter),
    BlockConfig: Kind(BlockHead, BlockDrafter),
}


def build_head(config: AnyConfig, rngs: nnx.Rngs) -> AnyHead:
    return KINDS[type(config)].head(config, rngs)


def drafter_of(head: AnyHead) -> Drafter:
    return KINDS[type(head.config)].drafter(head)


def methods_of(config: AnyConfig) -> tuple[str, ...]:
    """DSpark's trainer also makes heads with no Markov bias, which go by either name."""
    is_dspark_too = isinstance(config, BlockConfig) and config.shifted
    return (config.method, "dspark") if is_dspark_too else (config.method,)


def trainee_of(head: AnyHead) -> Trainee:
    drafter: Any = drafter_of(head)
    if drafter.loss is None:
        raise EaglejaxError(
            f"{head.config.title} heads cannot be trained here: only EAGLE, DFlash and DSpark can"
        )
    return drafter


def trainable(head: AnyHead) -> TrainableHead:
    trainee_of(head)
    return cast(TrainableHead, head)
