"""Splitting a chat model's reply into its reasoning, its content and its tool calls.

`ReplyFormat` is made once for a model. For each request it gives a `ReplyPlan`, which has the
grammar for the engine, and makes a `ReplyParser` for each sample.
"""

from eaglejax.replies.families import TOOL_CALL_PARSERS
from eaglejax.replies.format import ReplyFormat, ReplyPlan
from eaglejax.replies.parser import ReplyDelta, ReplyParser
from eaglejax.replies.thoughts import REASONING_PARSERS
from eaglejax.replies.tools import ToolCall, ToolUse

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "ReplyDelta",
    "ReplyFormat",
    "ReplyParser",
    "ReplyPlan",
    "ToolCall",
    "ToolUse",
]
