"""Parses and checks `speculative_config`, and describes the shape of a draft tree."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from eaglejax.errors import (
    EaglejaxError,
    check_aux_layers,
    check_flag,
    check_integer,
    check_names,
    short_repr,
    unknown_name,
)

MAX_TREE_SIZE = 64
METHODS = ("dflash", "dspark", "eagle", "eagle3", "mtp", "ngram")
# vLLM's older names for "mtp", one for each family. As there, the checkpoint decides the family.
MTP_ALIASES = tuple(
    f"{family}_mtp"
    for family in """
        bailing_hybrid bailing_hybrid_v3 deepseek dots3_note ernie exaone4_5 exaone_moe gemma4
        glm4_moe glm4_moe_lite glm5_next glm_ocr hy_v3 hy_v4 inkling kimi_k3 longcat_flash mimo
        mimo_v2 minimax_m3 nemotron_h pangu_ultra_moe qwen3_5 qwen3_next qwen4_exp step3p5 step5
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class TreeShape:
    """The limits of a draft tree. A chain has width 1, and plain decoding size 1."""

    depth: int  # the longest draft
    width: int  # children of a node, and nodes that get children, at each level
    size: int  # nodes that the target scores, the root included
    min_probability: float = 0.0  # a less likely candidate is not worth a node
    block: int = 0  # the slots that drafting writes, if it is one pass and not one for each level

    @property
    def floor(self) -> float:
        """`min_probability` as a logprob."""
        return math.log(self.min_probability) if self.min_probability else -math.inf

    @property
    def draft_slots(self) -> int:
        """Cache slots that growing the tree takes. The last level is never run."""
        return max(self.depth - 1, 0) * self.width

    @property
    def lookahead(self) -> int:
        """How many slots past a sequence's last token a round may write."""
        return max(self.size, self.block or self.draft_slots)


PLAIN = TreeShape(depth=0, width=1, size=1)


@dataclass(frozen=True)
class SpeculativeConfig:
    """The keys of `speculative_config`, checked. None leaves the choice to eaglejax."""

    method: str | None = None
    parallel_drafting: bool | None = None
    model: str | os.PathLike[str] | None = None
    num_speculative_tokens: int | None = None
    eagle_topk: int | None = None
    num_draft_tokens: int | None = None
    aux_layers: Sequence[int] | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    enforce_eager: bool | None = None
    draft_tensor_parallel_size: int | None = None

    @classmethod
    def parse(cls, keys: Mapping[str, Any]) -> "SpeculativeConfig":
        if not isinstance(keys, Mapping):
            raise EaglejaxError(
                f"speculative_config must be a dict of settings, not {short_repr(keys)}"
            )
        check_names("speculative_config key", keys, [field.name for field in fields(cls)])
        return cls(**{**keys, "method": "mtp"} if keys.get("method") in MTP_ALIASES else keys)

    def __post_init__(self) -> None:
        if self.method is not None and self.method not in METHODS:
            raise unknown_name("speculative method", self.method, METHODS)
        if self.model is not None and not isinstance(self.model, str | os.PathLike):
            raise EaglejaxError(
                f"a head's model is a Hub name or a folder, not {short_repr(self.model)}"
            )
        for name in ("num_speculative_tokens", "eagle_topk", "num_draft_tokens"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1, MAX_TREE_SIZE)
        for name in ("prompt_lookup_min", "prompt_lookup_max"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1, 64)
        if self.aux_layers is not None:
            check_aux_layers(self.aux_layers)
        self._check_shape()
        self._check_lookup()
        for name in ("enforce_eager", "parallel_drafting"):
            if (value := getattr(self, name)) is not None:
                check_flag(name, value)
        if self.draft_tensor_parallel_size is not None:
            check_integer("draft_tensor_parallel_size", self.draft_tensor_parallel_size, 1)

    @property
    def shape(self) -> TreeShape | None:
        """The configured tree, or None if the choice is left to eaglejax."""
        if (depth := self.num_speculative_tokens) is None:
            return None
        width = self.eagle_topk or 1
        return TreeShape(depth, width, self.num_draft_tokens or depth * width + 1)

    @property
    def lookup_range(self) -> tuple[int, int]:
        """The shortest and longest n-gram to match."""
        longest = self.prompt_lookup_max or max(8, self.prompt_lookup_min or 1)
        return self.prompt_lookup_min or min(2, longest), longest

    def _check_shape(self) -> None:
        if (shape := self.shape) is None:
            if self.eagle_topk or self.num_draft_tokens:
                raise EaglejaxError("eagle_topk and num_draft_tokens need num_speculative_tokens")
            return
        grown = 1 + shape.width + (shape.depth - 1) * shape.width**2
        if shape.size > min(grown, MAX_TREE_SIZE):
            raise EaglejaxError(
                f"a tree of depth {shape.depth} and width {shape.width} can have at most "
                f"{min(grown, MAX_TREE_SIZE)} nodes, not {shape.size}: lower num_draft_tokens"
            )

    def _check_lookup(self) -> None:
        shortest, longest = self.lookup_range
        if shortest > longest:
            raise EaglejaxError(f"prompt_lookup_min {shortest} exceeds prompt_lookup_max {longest}")
        if self.method != "ngram":
            return
        if self.model is not None or self.aux_layers is not None:
            raise EaglejaxError("method 'ngram' uses no head: leave out model and aux_layers")
        if (self.eagle_topk or 1) > 1:
            raise EaglejaxError("method 'ngram' drafts a chain: eagle_topk must be 1")


@dataclass(frozen=True)
class Eager:
    """Which of the two models run op by op, uncompiled."""

    target: bool
    drafter: bool

    @classmethod
    def of(cls, enforce_eager: bool, config: SpeculativeConfig | None) -> "Eager":
        """Resolve `enforce_eager`. The drafter follows the target, unless it has its own value."""
        own = None if config is None else config.enforce_eager
        return cls(enforce_eager, enforce_eager if own is None else own)


COMPILED = Eager(target=False, drafter=False)
