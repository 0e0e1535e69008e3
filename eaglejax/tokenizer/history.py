"""Reshapes a conversation's tool calls, for the chat templates that take only one shape."""

import hashlib
from itertools import count, groupby
from typing import Any

Turn = dict[str, Any]  # a copy of a message, as the template gets it

SHORT_ID_LENGTH = 9  # of a call's id: Mistral's templates take no other


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Replace each id of another length by its hash, in the call and in its result alike."""

    def shortened(holder: Turn, key: str) -> Turn:
        if not isinstance(given := holder.get(key), str) or len(given) == SHORT_ID_LENGTH:
            return holder
        digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()
        return holder | {key: digest[:SHORT_ID_LENGTH]}

    return [
        turn | {"tool_calls": [shortened(call, "id") for call in turn["tool_calls"]]}
        if "tool_calls" in turn
        else shortened(turn, "tool_call_id")
        for turn in turns
    ]


def with_names_in_ids(turns: list[Turn]) -> list[Turn]:
    """Give calls and their results Kimi K2's ids: `functions.NAME:N`, counted over all turns."""
    numbers, renamed = count(), []
    new_ids: dict[str, str] = {}

    def named(call: Turn) -> Turn:
        new = f"functions.{call.get('function', call).get('name')}:{next(numbers)}"
        new_ids[str(call.get("id"))] = new
        return call | {"id": new}

    for turn in turns:
        if "tool_calls" in turn:
            turn = turn | {"tool_calls": list(map(named, turn["tool_calls"]))}
        elif new_id := new_ids.get(str(turn.get("tool_call_id", ""))):
            turn = turn | {"tool_call_id": new_id}
        renamed.append(turn)
    return renamed


def with_one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Give each call a turn of its own, and put its result right after it."""
    split: list[Turn] = []
    later: list[Turn] = []  # the turns for the last message's calls, but for its first
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            split += _interleaved(later, list(group))
            later = []
            continue
        for turn in group:
            first, *others = turn.get("tool_calls") or [None]
            split += [*later, turn | {"tool_calls": [first]} if others else turn]
            later = [{"role": turn["role"], "content": "", "tool_calls": [c]} for c in others]
    return split + later


def with_null_beside_calls(turns: list[Turn]) -> list[Turn]:
    """Make the content of a turn with calls None. Any text that it had gets a turn before it."""
    split = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            split.append({key: value for key, value in turn.items() if key != "tool_calls"})
        split.append(turn | {"content": None} if "tool_calls" in turn else turn)
    return split


def _interleaved(calls: list[Turn], results: list[Turn]) -> list[Turn]:
    """Sort results among the turns of the second and later calls: by id, or else by position."""
    places = {str(turn["tool_calls"][0].get("id")): place for place, turn in enumerate(calls, 1)}
    has_ids = len(places) == len(calls) and all("tool_call_id" in turn for turn in results)
    placed = list(enumerate(calls, 1)) + [
        (places.get(str(turn["tool_call_id"]), 0) if has_ids else place, turn)
        for place, turn in enumerate(results)
    ]
    return [turn for _, turn in sorted(placed, key=lambda each: each[0])]
