"""Random outlines of user turns, from `outlines.yaml`."""

import re
from functools import cache
from importlib import resources
from random import Random
from typing import Any, NamedTuple

import yaml


class Gap(NamedTuple):
    """A part that the target writes: up to `until`, or if that is empty, to the turn's end."""

    until: str


Outline = list[str | Gap]


def draw_outlines(random: Random) -> tuple[Outline, Outline]:
    """For a first turn, and for one that could follow its answer."""
    kinds = list(_catalogue()["kinds"].values())
    (kind,) = random.choices(kinds, [kind["share"] for kind in kinds])
    follow_ups = kind.get("follow-ups", _catalogue()["follow-ups"])
    return _draw(kind["outlines"], random), _draw(follow_ups, random)


def _draw(outlines: list[str], random: Random) -> Outline:
    parts = re.split(r"<<(.*?)>>", random.choice(outlines), flags=re.DOTALL)
    return [Gap(part) if i % 2 else _fill_words(part, random) for i, part in enumerate(parts)]


def _fill_words(text: str, random: Random) -> str:
    def draw(slot: re.Match[str]) -> str:
        return _fill_words(str(random.choice(_catalogue()["words"][slot[1]])), random)

    return re.sub(r"\{([\w ]+)\}", draw, text)


@cache
def _catalogue() -> dict[str, Any]:
    return yaml.safe_load(resources.files(__package__).joinpath("outlines.yaml").read_text("utf-8"))
