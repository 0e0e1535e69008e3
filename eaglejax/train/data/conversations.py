"""Random outlines of user turns, from `outlines.yaml`.

Scripts for conversations: from the user's data, or for the target to have with itself.
"""

import hashlib
import json
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from math import ceil
from random import Random
from typing import Any, NamedTuple

import yaml

from eaglejax.errors import EaglejaxError, about
from eaglejax.tokenizer.chat_template import Message, normalised
from eaglejax.tokenizer.control_tokens import unescaped
from eaglejax.tokenizer.files import fingerprint_text
from eaglejax.tokenizer.tokenizer import Tokenizer, TooLongError, shared_start
from eaglejax.train.data.dataset import Example
from eaglejax.train.data.validate import Shortfall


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


TURN_TOKENS = 100  # for a gap that runs to the end of the user's turn
PHRASE_TOKENS = 64  # for a gap that ends at some text
PROMPT_SHARE = 5 / 8  # of the longest conversation: a prompt this long has no more gaps filled
ANSWER_SHARE = 5 / 16  # of the longest conversation: 160 tokens of 512
SHORTEST_ROOM = 4  # for an answer: a prompt that leaves less is passed over
FOLLOW_UP_SHARE = 0.15  # of conversations, which go on to a second turn

# Users are hot, for variety. Answers are cool, since that is the text that gets drafted.
USER_TEMPERATURE = 1.1
ANSWER_TEMPERATURES = (0.0, 0.3, 0.6)

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class TurnRequest:
    """Asks the target to continue a prompt, to the end of its turn or until it writes `until`."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    until: str = ""
    answer: Sequence[int] = ()  # if there is one already, the target only reads it
    first_answer: int | None = None  # where in the prompt an earlier answer starts


class Reading(NamedTuple):
    """An example's ids, as the target would see them when served."""

    prompt: list[int]
    answer: Sequence[int] = ()  # through its EOS; empty if the target is to write it
    shortfall: Shortfall | None = None


# Yields cues, and is sent the text written for each. Its last cue is for an answer.
Script = Generator[TurnRequest, str, None]


class ConversationGenerator:
    def __init__(
        self, tokenizer: Tokenizer | None, max_length: int, eos_ids: Sequence[int]
    ) -> None:
        if tokenizer is None:
            raise EaglejaxError("this model has no tokenizer, which its corpus needs")
        self.tokenizer, self.max_length, self._eos_ids = tokenizer, max_length, eos_ids
        self._longest_prompt = int(PROMPT_SHARE * max_length)
        if _MARK not in self._render(_as_user(_MARK)):
            raise EaglejaxError("this model's chat template leaves out the user's words")

    @property
    def digest(self) -> str:
        """Of all that decides a conversation's ids."""
        backend = self.tokenizer.backend
        spelling = fingerprint_text(self.tokenizer.folder, backend), backend.chat_template
        trust = ["trusted"] if self.tokenizer.trust_special_tokens else []
        stated = json.dumps([*spelling, self._eos_ids, *trust])
        return hashlib.sha256(stated.encode()).hexdigest()[:16]

    def check_room_to_improvise(self) -> None:
        """Or the whole budget would go on prompts that are cut short, and have no answers."""
        if (opening := len(self._encode(self.opening()))) >= self._longest_prompt:
            raise EaglejaxError(
                f"the chat template opens with {opening} tokens, so the target cannot write "
                f"its own prompts with a --max-length below {ceil((opening + 1) / PROMPT_SHARE)}"
            )

    def improvise(self, random: Random) -> Script:
        """The target writes a user's turn from an outline and answers it; at times, twice."""
        outline, follow_up = draw_outlines(random)
        messages = yield from self._ask(outline, [])
        first = self._answer(self._encode(self._render(messages)), random)
        answer = yield first
        # Everything after the first prompt is trained on, and must fit in two answers' room.
        end = len(first.prompt) + 2 * first.max_tokens
        if random.random() < FOLLOW_UP_SHARE and end <= self.max_length:
            messages.append({"role": "assistant", "content": answer})
            prompt = self._encode(self._render((yield from self._ask(follow_up, messages))))
            room = max(end - len(prompt), SHORTEST_ROOM)
            yield TurnRequest(prompt, room, first.temperature, first_answer=len(first.prompt))

    def follow(self, example: Example, random: Random) -> Script:
        prompt, answer, shortfall = self.read(example)
        if shortfall not in (None, Shortfall.CUT):
            return
        if answer:
            yield TurnRequest(prompt, max_tokens=1, temperature=0.0, answer=answer)
        else:
            yield self._answer(prompt, random)

    def read(self, example: Example) -> Reading:
        """As in `eaglejax generate`, bare text is the user's turn if there is a chat template."""
        if not (asked := example.prompt):
            return Reading([], shortfall=Shortfall.NO_ANSWER)
        with about(example.source):
            if isinstance(asked, str) and not self.tokenizer.has_chat_template:
                text = asked
            else:
                text = self._render(_as_messages(asked), **example.template_kwargs)
            try:
                self.tokenizer.check_length(unescaped(text), self.max_length)
            except TooLongError:
                return Reading([], shortfall=Shortfall.NO_ROOM)
            prompt = self._encode(text)
            if not 0 < len(prompt) < self.max_length - SHORTEST_ROOM:
                return Reading(prompt, shortfall=Shortfall.NO_ROOM)
            if example.answer is None:
                return Reading(prompt)
            answer = self._answer_ids(example, example.answer, text, prompt)
        words = [token for token in answer if token not in self._eos_ids]
        if not self.tokenizer.decode(words, skip_special_tokens=False).strip():
            return Reading(prompt, shortfall=Shortfall.UNWRITTEN)
        fits = len(prompt) + len(answer) < self.max_length
        whole = fits and not self._holds_an_eos(example.answer)
        return Reading(prompt, answer, None if whole else Shortfall.CUT)

    def _holds_an_eos(self, answer: Message) -> bool:
        """Before its end, where the target would have stopped."""
        content = normalised([answer])[0]["content"].rstrip()
        ids = self.tokenizer.encode(content, add_special_tokens=False)
        return any(token in self._eos_ids for token in ids[:-1])

    def _answer_ids(
        self, example: Example, answer: Message, text: str, prompt: list[int]
    ) -> list[int]:
        """What the template adds to the prompt's `text`, as far as the target would write it."""
        content, ending = normalised([answer])[0]["content"], list(self._eos_ids[:1])
        if not self.tokenizer.has_chat_template:
            whole = text + content if isinstance(example.prompt, str) else f"{text} {content}"
        else:
            closed = {**example.template_kwargs, "add_generation_prompt": False}
            whole = self._render([*_as_messages(example.prompt), answer], **closed)
            # A template may open a new answer with what it strips from old ones: `<think>`.
            if not whole.startswith(text):
                marked = [*_as_messages(example.prompt), {"role": "assistant", "content": _MARK}]
                header = self._render(marked, **closed).rpartition(_MARK)[0]
                ending = [t for t in self._encode(whole) if t in self._eos_ids][-1:] or ending
                if answer.get("tool_calls"):  # only the template can spell them
                    content = _beyond(header, whole)
                said = content.removeprefix(_beyond(header, text).strip())
                whole = text + (said if said == content else said.lstrip())
        # The answer is the target's own output, so the special tokens in it are tokens.
        whole = text + unescaped(whole[len(text) :])
        # Alone, the answer would gain a leading space in some tokenizers. Together, its first
        # token may merge with the prompt's last, which never happens when it is generated.
        ids = self._encode(whole)
        if ids[: len(prompt)] == prompt:
            ids = ids[len(prompt) :] + ending
        else:
            ids = self.tokenizer.encode(whole[len(text) :], add_special_tokens=False) + ending
        ends = (index + 1 for index, token in enumerate(ids) if token in self._eos_ids)
        return ids[: next(ends, None)]

    def opening(self, earlier: Sequence[Message] = ()) -> str:
        """All that comes before the user's next words."""
        return self._render([*earlier, *_as_user(_MARK)]).rpartition(_MARK)[0]

    def _answer(self, prompt: list[int], random: Random) -> TurnRequest:
        return TurnRequest(
            prompt, int(ANSWER_SHARE * self.max_length), random.choice(ANSWER_TEMPERATURES)
        )

    def _ask(
        self, outline: Outline, earlier: list[Message]
    ) -> Generator[TurnRequest, str, list[Message]]:
        """The conversation with one more turn of the user's."""
        opening, turn = self.opening(earlier), ""
        for part in outline:
            turn += (yield from self._fill(part, opening + turn)) if isinstance(part, Gap) else part
        return earlier + _as_user(turn)

    def _fill(self, gap: Gap, text: str) -> Generator[TurnRequest, str, str]:
        prompt = self._encode(text)
        if not 0 < len(prompt) < self._longest_prompt:
            return gap.until
        if not gap.until:
            return (
                yield TurnRequest(prompt, min(TURN_TOKENS, self.max_length // 4), USER_TEMPERATURE)
            )
        written = yield TurnRequest(
            prompt, min(PHRASE_TOKENS, self.max_length // 4), USER_TEMPERATURE, gap.until
        )
        return written.partition(gap.until)[0] + gap.until

    def _render(self, messages: list[Message], /, **template_kwargs: Any) -> str:
        if self.tokenizer.has_chat_template:
            return self.tokenizer.escape_chat(messages, template_kwargs)
        turns = (f"{m['role'].capitalize()}: {m['content']}\n\n" for m in normalised(messages))
        return "".join(turns) + "Assistant:"

    def _encode(self, text: str) -> list[int]:
        if self.tokenizer.has_chat_template:
            return self.tokenizer.encode_chat(text, {})
        return self.tokenizer.encode(text)


def _as_user(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def _as_messages(prompt: str | list[Message]) -> list[Message]:
    return _as_user(prompt) if isinstance(prompt, str) else prompt


def _beyond(other: str, text: str) -> str:
    """The rest of `text`, from where it first differs from `other`."""
    return text[shared_start(other, text) :]
