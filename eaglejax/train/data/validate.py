"""Validating all of `--data` before the long work starts, and reporting what is skipped or cut."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from eaglejax.errors import EaglejaxError
from eaglejax.train.data.dataset import Example, read_examples

LINES_SHOWN = 10


class Shortfall(Enum):
    """Why an example is skipped or truncated."""

    NO_ANSWER = "skipped, as no answer to learn follows a prompt"
    NO_ROOM = "skipped, as the prompt leaves no room within --max-length"
    UNWRITTEN = "skipped, as the chat template writes nothing for the answer"
    CUT = "cut at --max-length, or at an EOS in the text"


@dataclass(frozen=True)
class DatasetSummary:
    """What validation found in `--data`. `digest` identifies its examples."""

    examples: int
    digest: str
    shortfalls: dict[Shortfall, list[str]]  # the file and line of each affected example
    unused_keys: list[str]

    @property
    def usable(self) -> int:
        skipped = (len(at) for why, at in self.shortfalls.items() if why is not Shortfall.CUT)
        return self.examples - sum(skipped)

    @property
    def listing(self) -> str:
        both = ((why, source) for why, sources in self.shortfalls.items() for source in sources)
        return "".join(f"{Path(source).name}: {why.value}\n" for why, source in both)

    def summary(self) -> Iterator[str]:
        for why, sources in self.shortfalls.items():
            lines = list(dict.fromkeys(source.rpartition(", ")[2] for source in sources))
            more = f" and {len(lines) - LINES_SHOWN:,} more" if len(lines) > LINES_SHOWN else ""
            shown = ", ".join(lines[:LINES_SHOWN]) + more
            yield f"{len(sources):,} of {self.examples:,} answers {why.value} ({shown})"


def validate_dataset(
    path: Path, regenerate: bool, shortfall_of: Callable[[Example], Shortfall | None]
) -> DatasetSummary:
    """Read, render and hash every example, and raise at the first bad record.

    Even one that only the chat template refuses must fail here: fixing it later would change the
    digest, and so invalidate the corpus.
    """
    if path.exists() and not path.is_file():
        raise EaglejaxError(f"--data must be a file that can be read twice, and {path} is not")
    count, digest, shortfalls = 0, hashlib.sha256(), defaultdict(list)
    unused_keys: set[str] = set()
    for example in read_examples(path, regenerate):
        count += 1
        unused_keys.update(example.unused_keys)
        content = [example.prompt, example.answer, example.template_kwargs]
        try:
            digest.update(json.dumps(content, ensure_ascii=False).encode())
        except UnicodeEncodeError:
            raise EaglejaxError(f"{example.source}: the text is not valid Unicode") from None
        if shortfall := shortfall_of(example):
            shortfalls[shortfall].append(example.source)
    found = DatasetSummary(count, digest.hexdigest()[:16], dict(shortfalls), sorted(unused_keys))
    if found.usable < 2:
        problem = f"{path} needs at least two prompts or answers, as one is held out"
        raise EaglejaxError("; ".join([f"{problem}, and has {found.usable}", *found.summary()]))
    return found
