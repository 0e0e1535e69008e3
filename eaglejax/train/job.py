"""The flags of `eaglejax train`, and the budgets and export layout that follow from them."""

import math
import os
import re
import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

from eaglejax.checkpoint.quantised.rounding import check_quantization_name
from eaglejax.config import MAX_TREE_SIZE
from eaglejax.draft.registry import TrainableConfig
from eaglejax.errors import EaglejaxError, check_flag, check_integer, check_number, unknown_name
from eaglejax.models.config import TargetConfig
from eaglejax.train.methods import METHODS, recipe_of
from eaglejax.train.methods.recipe import HeadSizes

LAYOUTS = ("speculators", "specforge", "eaglejax")  # "auto" takes the first that fits
CORPUS_MINUTES = 60
TRAIN_MINUTES = 30
SHORTEST_LENGTH = 16


class Budget(NamedTuple):
    """A limit on a stage's work and on its time. The stage stops at whichever comes first."""

    amount: float  # of tokens or steps
    seconds: float

    @classmethod
    def of(cls, amount: int | None, minutes: float | None, default_minutes: float) -> "Budget":
        return cls(amount or math.inf, 60 * (minutes or (math.inf if amount else default_minutes)))

    def spent(self, amount: float, seconds: float) -> float:
        """Return the fraction of the budget that is used, from 0 to 1."""
        return min(max(amount / self.amount, seconds / self.seconds), 1.0)


@dataclass(frozen=True)
class Job:
    """The validated arguments of `eaglejax train`, one field for each flag."""

    model: str
    output: Path
    revision: str | None = None
    dtype: str = "auto"
    quantization: str | None = None
    data: Path | None = None
    trust_special_tokens: bool = False
    regenerate: bool = False
    corpus_minutes: float | None = None
    corpus_tokens: int | None = None
    train_minutes: float | None = None
    train_steps: int | None = None
    max_length: int = 512
    from_head: str | None = None
    method: str | None = None
    head_width: int | None = None
    head_layers: int | None = None
    head_drafts: int | None = None
    layout: str = "auto"
    tensor_parallel_size: int | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name in ("corpus_minutes", "train_minutes"):
            if (minutes := getattr(self, name)) is not None:
                check_number(_flag(name), minutes, 0, above=True)
        counts = "corpus_tokens", "train_steps", "head_width", "head_layers", "tensor_parallel_size"
        for name in counts:
            if (count := getattr(self, name)) is not None:
                check_integer(_flag(name), count, 1)
        check_integer("--max-length", self.max_length, SHORTEST_LENGTH)
        check_flag("--trust-special-tokens", self.trust_special_tokens)
        check_quantization_name(self.quantization)
        if self.layout not in ("auto", *LAYOUTS):
            raise unknown_name("layout", self.layout, ("auto", *LAYOUTS))
        if self.regenerate and self.data is None:
            raise EaglejaxError("--regenerate needs --data, whose answers it replaces")
        if self.method is not None and self.method not in METHODS:
            raise unknown_name("method", self.method, METHODS)
        if self.head_drafts is not None:
            check_integer("--head-drafts", self.head_drafts, 2, MAX_TREE_SIZE - 1)
        for name in ("head_width", "head_layers", "head_drafts"):
            if self.from_head is not None and getattr(self, name) is not None:
                raise EaglejaxError(f"--from-head keeps its own shape: leave out {_flag(name)}")

    @property
    def head_sizes(self) -> HeadSizes:
        return HeadSizes(self.head_width, self.head_layers, self.head_drafts, self.layout)

    @property
    def corpus_budget(self) -> Budget:
        default = math.inf if self.data else CORPUS_MINUTES
        return Budget.of(self.corpus_tokens, self.corpus_minutes, default)

    @property
    def train_budget(self) -> Budget:
        return Budget.of(self.train_steps, self.train_minutes, TRAIN_MINUTES)

    @property
    def command(self) -> str:
        """The command line for the model card, with local paths replaced by placeholders."""
        public = {"model": public_name(self.model), "output": "DIR", "data": self.data and "FILE"}
        if self.from_head is not None and _is_local(self.from_head):
            public["from_head"] = "HEAD"
        words = ["eaglejax train"]
        for field in fields(self):
            value = public.get(field.name, getattr(self, field.name))
            if value != field.default and field.name != "overwrite":
                words.append(_flag(field.name))
                words += [] if value is True else [shlex.quote(str(value))]
        return " ".join(words)


def choose_layout(requested: str, head: TrainableConfig, target: TargetConfig) -> str:
    """Resolve "auto", or check that the requested export layout can describe the head exactly."""
    unsupported = recipe_of(head).unsupported
    for layout in LAYOUTS if requested == "auto" else (requested,):
        if layout == "eaglejax" or not (features := unsupported(layout, head, target)):
            return layout
    raise EaglejaxError(
        f"the {layout} layout cannot hold a head with {' or '.join(features)}: leave out --layout"
    )


def public_name(model: str) -> str:
    """Return a model's Hub name, or just its folder's name, since a path may be private."""
    return hub_name(model) or Path(model).expanduser().resolve().name


def hub_name(model: str) -> str | None:
    """Return a model's Hub name, or None for a folder that is not in the Hub's cache."""
    if not _is_local(model):
        return model
    path = Path(model).expanduser().resolve()
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", path.as_posix())
    return cached[1].replace("--", "/") if cached else None


def _is_local(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
