"""Each kind of head: its config, its weights, and the drafter that runs them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx

from eaglejax.draft.assistant import AssistantDrafter
from eaglejax.draft.assistant_head import Assistant, AssistantConfig
from eaglejax.draft.eagle import EagleDrafter
from eaglejax.draft.head import Head, HeadConfig
from eaglejax.draft.mtp import MtpDrafter
from eaglejax.draft.mtp_head import MtpConfig, MtpHead
from eaglejax.draft.protocol import Drafter
from eaglejax.errors import EaglejaxError

AnyConfig = HeadConfig | MtpConfig | AssistantConfig
AnyHead = Head | MtpHead | Assistant


class Kind(NamedTuple):
    head: Callable[[Any, nnx.Rngs], AnyHead]
    drafter: Callable[[Any], Drafter]


KINDS: dict[type, Kind] = {
    HeadConfig: Kind(Head, EagleDrafter),
    MtpConfig: Kind(MtpHead, MtpDrafter),
    AssistantConfig: Kind(Assistant, AssistantDrafter),
}


def build_head(config: AnyConfig, rngs: nnx.Rngs) -> AnyHead:
    return KINDS[type(config)].head(config, rngs)


def drafter_of(head: AnyHead) -> Drafter:
    return KINDS[type(head.config)].drafter(head)


def trainable(head: AnyHead) -> Head:
    if not isinstance(head, Head):
        raise EaglejaxError("an MTP head cannot be trained here: only EAGLE heads can")
    return head
