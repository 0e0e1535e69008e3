"""Building the corpus's conversations, from `--data` or from the target talking to itself.

A conversation is a coroutine that yields a `TurnRequest` for each piece that the target writes.
Without data, a user turn starts as a random outline from `outlines.yaml`, with gaps to fill.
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

from eaglejax.errors import EaglejaxError, error_context
from eaglejax.tokenizer.chat_template import Message, normalised
from eaglejax.tokenizer.control_tokens import unescaped
from eaglejax.tokenizer.files import fingerprint_text
from eaglejax.tokenizer.tokenizer import Tokenizer, TooLongError, common_prefix_length
from eaglejax.train.data.dataset import Example
from eaglejax.train.data.validate import Shortfall

TURN_TOKENS = 100  # for a gap that runs to the end of the user's turn
PHRASE_TOKENS = 64  # for a gap that ends at some text
PROMPT_SHARE = 5 / 8  # of `max_length`: a prompt this long has no more gaps filled
ANSWER_SHARE = 5 / 16  # of `max_length`: 160 tokens of 512
MIN_ANSWER_TOKENS = 4  # a prompt that leaves less room is skipped
FOLLOW_UP_SHARE = 0.15  # the fraction of conversations that get a second turn

# User turns are sampled hot, for variety. Answers are cool, like those that the head will draft.
USER_TEMPERATURE = 1.1
ANSWER_TEMPERATURES = (0.0, 0.3, 0.6)

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"  # finds where a template puts a message


class Gap(NamedTuple):
    """A part of an outline for the target to write: up to `until`, or else to the turn's end."""

    until: str


Outline = list[str | Gap]


@dataclass(frozen=True)
class TurnRequest:
    """A request for the target to continue a prompt, to the end of its turn or to `until`."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    until: str = ""
    answer: Sequence[int] = ()  # a given answer, which the target only prefills
    first_answer: int | None = None  # where in the prompt an earlier answer starts


class TokenizedExample(NamedTuple):
    """An example's token ids, as the target would see them when serving it."""

    prompt: list[int]
    answer: Sequence[int] = ()  # through its EOS; empty if the target is to write it
    shortfall: Shortfall | None = None


# One conversation: yields requests and is sent the text generated for each. An answer comes last.
TurnRequests = Generator[TurnRequest, str, None]


class ConversationGenerator:
    """Renders and tokenises conversations with the target's chat template."""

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
        """A hash of everything that determines a conversation's token ids."""
        backend = self.tokenizer.backend
        spelling = fingerprint_text(self.tokenizer.folder, backend), backend.chat_template
        trust = ["trusted"] if self.tokenizer.trust_special_tokens else []
        described = json.dumps([*spelling, self._eos_ids, *trust])
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def check_room_for_prompts(self) -> None:
        """Refuse a `max_length` at which every generated prompt would be cut short, unanswered."""
        if (opening := len(self._encode(self.opening()))) >= self._longest_prompt:
            raise EaglejaxError(
                f"the chat template opens with {opening} tokens, so the target cannot write "
                f"its own prompts with a --max-length below {ceil((opening + 1) / PROMPT_SHARE)}"
            )

    def self_chat(self, random: Random) -> TurnRequests:
        """Have the target write a user turn from an outline and answer it, sometimes twice."""
        outline, follow_up = draw_outlines(random)
        messages = yield from self._user_turn(outline, [])
        first = self._answer_request(self._encode(self._render(messages)), random)
        answer = yield first
        # Everything after the first prompt is trained on, and must fit in two answers' room.
        end = len(first.prompt) + 2 * first.max_tokens
        if random.random() < FOLLOW_UP_SHARE and end <= self.max_length:
            messages.append({"role": "assistant", "content": answer})
            prompt = self._encode(self._render((yield from self._user_turn(follow_up, messages))))
            room = max(end - len(prompt), MIN_ANSWER_TOKENS)
            yield TurnRequest(prompt, room, first.temperature, first_answer=len(first.prompt))

    def from_example(self, example: Example, random: Random) -> TurnRequests:
        """Request one example's answer: prefill it if it is given, or else generate it."""
        prompt, answer, shortfall = self.read(example)
        if shortfall not in (None, Shortfall.CUT):
            return
        if answer:
            yield TurnRequest(prompt, max_tokens=1, temperature=0.0, answer=answer)
        else:
            yield self._answer_request(prompt, random)

    def read(self, example: Example) -> TokenizedExample:
        """Tokenise an example. With a chat template, bare text becomes a user turn."""
        if not (given := example.prompt):
            return TokenizedExample([], shortfall=Shortfall.NO_ANSWER)
        with error_context(example.source):
            if isinstance(given, str) and not self.tokenizer.has_chat_template:
                text = given
            else:
                text = self._render(_as_messages(given), **example.template_kwargs)
            try:
                self.tokenizer.check_length(unescaped(text), self.max_length)
            except TooLongError:
                return TokenizedExample([], shortfall=Shortfall.NO_ROOM)
            prompt = self._encode(text)
            if not 0 < len(prompt) < self.max_length - MIN_ANSWER_TOKENS:
                return TokenizedExample(prompt, shortfall=Shortfall.NO_ROOM)
            if example.answer is None:
                return TokenizedExample(prompt)
            answer = self._answer_ids(example, example.answer, text, prompt)
        words = [token for token in answer if token not in self._eos_ids]
        if not self.tokenizer.decode(words, skip_special_tokens=False).strip():
            return TokenizedExample(prompt, shortfall=Shortfall.UNWRITTEN)
        fits = len(prompt) + len(answer) < self.max_length
        whole = fits and not self._holds_an_eos(example.answer)
        return TokenizedExample(prompt, answer, None if whole else Shortfall.CUT)

    def _holds_an_eos(self, answer: Message) -> bool:
        """Return whether an EOS comes before the answer's end, so the target would stop early."""
        content = normalised([answer])[0]["content"].rstrip()
        ids = self.tokenizer.encode(content, add_special_tokens=False)
        return any(token in self._eos_ids for token in ids[:-1])

    def _answer_ids(
        self, example: Example, answer: Message, text: str, prompt: list[int]
    ) -> list[int]:
        """Tokenise what the template adds to the prompt's `text`, through the first EOS."""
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
                if answer.get("tool_calls"):  # only the template can render them
                    content = _beyond(header, whole)
                rest = content.removeprefix(_beyond(header, text).strip())
                whole = text + (rest if rest == content else rest.lstrip())
        # The answer is the target's own output, so special tokens in it are not escaped.
        whole = text + unescaped(whole[len(text) :])
        # Encoded alone, the answer gains a leading space in some tokenizers. Encoded with the
        # prompt, its first token may merge with the prompt's last, which generation never does.
        ids = self._encode(whole)
        if ids[: len(prompt)] == prompt:
            ids = ids[len(prompt) :] + ending
        else:
            ids = self.tokenizer.encode(whole[len(text) :], add_special_tokens=False) + ending
        ends = (index + 1 for index, token in enumerate(ids) if token in self._eos_ids)
        return ids[: next(ends, None)]

    def opening(self, earlier: Sequence[Message] = ()) -> str:
        """Render everything that precedes the text of the next user turn."""
        return self._render([*earlier, *_as_user(_MARK)]).rpartition(_MARK)[0]

    def _answer_request(self, prompt: list[int], random: Random) -> TurnRequest:
        max_tokens = int(ANSWER_SHARE * self.max_length)
        return TurnRequest(prompt, max_tokens, random.choice(ANSWER_TEMPERATURES))

    def _user_turn(
        self, outline: Outline, earlier: list[Message]
    ) -> Generator[TurnRequest, str, list[Message]]:
        """Fill in an outline, and return the messages with that user turn appended."""
        opening, turn = self.opening(earlier), ""
        for part in outline:
            turn += (
                (yield from self._fill_gap(part, opening + turn)) if isinstance(part, Gap) else part
            )
        return earlier + _as_user(turn)

    def _fill_gap(self, gap: Gap, text: str) -> Generator[TurnRequest, str, str]:
        prompt = self._encode(text)
        if not 0 < len(prompt) < self._longest_prompt:
            return gap.until
        limit = min(PHRASE_TOKENS if gap.until else TURN_TOKENS, self.max_length // 4)
        written = yield TurnRequest(prompt, limit, USER_TEMPERATURE, gap.until)
        return written.partition(gap.until)[0] + gap.until if gap.until else written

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
    """Return the rest of `text`, from where it first differs from `other`."""
    return text[common_prefix_length(other, text) :]


def draw_outlines(random: Random) -> tuple[Outline, Outline]:
    """Draw random outlines for a first user turn and for a follow-up."""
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
