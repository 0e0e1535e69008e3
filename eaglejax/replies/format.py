"""Chooses a model's parsers, and plans each request's grammar and parsing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eaglejax.errors import EaglejaxError, check_names
from eaglejax.grammar.messages import Grammar, Thought
from eaglejax.grammar.params import ComposedOutputs, StructuredOutputsParams
from eaglejax.replies import detection
from eaglejax.replies.call_grammar import call_grammar, forced_call_grammars
from eaglejax.replies.calls import CallReader
from eaglejax.replies.families import PLAIN_LIST, TOOL_CALL_PARSERS
from eaglejax.replies.markers import Markers
from eaglejax.replies.parser import CallSplitter, ExpectedCalls, ReplyParser
from eaglejax.replies.thoughts import REASONING_PARSERS, Start, Tags, ThoughtSplitter, read_start
from eaglejax.replies.tools import Function, ToolUse
from eaglejax.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class ReplyPlan:
    """How one request's replies are constrained and parsed."""

    structured_outputs: StructuredOutputsParams | None  # for the engine, in place of the caller's
    markers: Markers
    prompt_ids: Sequence[int]
    tags: Tags | None  # as marked text, if there may be a thought
    start: Start
    is_gated: bool  # a grammar waits for the thought to end
    separate_reasoning: bool
    calls: ExpectedCalls | None

    def parser(self, *, skip_special_tokens: bool = True) -> ReplyParser:
        """Make a parser for one sample. `skip_special_tokens` must be the engine's setting."""
        keeps_tags = not self.separate_reasoning
        return ReplyParser(
            self.markers,
            self.prompt_ids,
            self.tags and ThoughtSplitter(self.tags, self.start, self.is_gated, keeps_tags),
            CallSplitter(self.calls, self.markers) if self.calls else None,
            skip_special_tokens=skip_special_tokens,
            separate_reasoning=self.separate_reasoning,
        )


class ReplyFormat:
    """How a model writes tool calls and thoughts. The parsers' names overrule its templates.

    It does not change once made, so any thread may use it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        if tool_call_parser is None:
            tool_call_parser, family = detection.detect_calls(tokenizer)
        else:
            check_names("--tool-call-parser", [tool_call_parser], list(TOOL_CALL_PARSERS))
            family = TOOL_CALL_PARSERS[tool_call_parser]
        if reasoning_parser is None:
            reasoning_parser, tags = detection.detect_thoughts(tokenizer)
        else:
            check_names("--reasoning-parser", [reasoning_parser], list(REASONING_PARSERS))
            tags = REASONING_PARSERS[reasoning_parser]
        self.tool_call_parser, self.reasoning_parser = tool_call_parser, reasoning_parser
        self._tokenizer, self._family, self._tags = tokenizer, family, tags
        self._markers = Markers(tokenizer, [*family.markers, *(tags[:2] if tags else ())])
        self._reader, self._list_reader = CallReader(family), CallReader(PLAIN_LIST)

    def plan(
        self,
        prompt_ids: Sequence[int],
        tool_use: ToolUse,
        structured_outputs: StructuredOutputsParams | None,
        template_options: Mapping[str, Any],
        *,
        separate_reasoning: bool = True,
    ) -> ReplyPlan:
        """Plan the replies to a prompt, which the chat template made with `template_options`."""
        functions = self._callable(tool_use, template_options)
        answer = structured_outputs.as_grammar() if structured_outputs else None
        grammars = self._grammars(tool_use, functions, answer)
        start = self._start(prompt_ids, template_options)
        thought = self._gate(start) if grammars else None
        if thought is None and (answer or tool_use.is_forced):
            start = Start.ANSWERING
        if thought is not None or grammars not in ([], [answer]):
            union = Grammar("any", "", None, tuple(grammars), thought)
            structured_outputs = ComposedOutputs(composed=union)
        may_think = self._tags is not None and start is not Start.ANSWERING
        reads_calls = tool_use.is_forced or bool(self._family.fields)
        return ReplyPlan(
            structured_outputs,
            self._markers,
            prompt_ids,
            self._tags.marked(self._markers) if self._tags and may_think else None,
            start,
            thought is not None,
            separate_reasoning,
            self._expected(tool_use, functions, answer) if functions and reads_calls else None,
        )

    def _callable(self, use: ToolUse, options: Mapping[str, Any]) -> dict[str, Function]:
        """Return the functions that a reply may call."""
        functions = use.functions()
        if use.is_forced or not functions:
            return functions
        if not detection.shows_tools(self._tokenizer, options):
            raise EaglejaxError(
                "this model's chat template cannot show tools, so tool_choice 'auto' would never "
                "call one: leave tools out, or make tool_choice 'required' or name a tool"
            )
        return functions

    def _grammars(
        self, use: ToolUse, functions: Mapping[str, Function], answer: Grammar | None
    ) -> list[Grammar]:
        """Return the grammars of which the text after the thought must follow one, if any."""
        family, markers = self._family, self._markers
        if use.is_forced:
            return forced_call_grammars(family, markers, use, functions)
        if not functions:
            return [answer] if answer else []
        is_strict = any(function.strict for function in functions.values())
        if not family.forms:  # the parser alone keeps to the allowed tools, and to one call
            if answer or is_strict:
                setting = "tools beside a response_format" if answer else "a strict tool"
                raise EaglejaxError(
                    f"tool_choice 'auto' cannot have {setting} with this model, since there is no "
                    f"grammar for its calls: its tool-call parser is {self.tool_call_parser}"
                )
            return []
        if answer:
            return [call_grammar(family, markers, use, functions, among_text=False), answer]
        if is_strict or not use.parallel or len(functions) < len(use.tools):
            return [call_grammar(family, markers, use, functions, among_text=True)]
        return []

    def _start(self, prompt_ids: Sequence[int], options: Mapping[str, Any]) -> Start:
        if self._tags is None:
            return Start.ANSWERING
        header = None
        if options.get("continue_final_message"):
            template = options.get("chat_template")
            header = detection.turn_header(self._tokenizer, self._tags, template)
        return read_start(prompt_ids, self._tags, self._markers, header)

    def _gate(self, start: Start) -> Thought | None:
        """Describe the thought that a grammar waits for, if there can be one."""
        if self._tags is None or start is Start.ANSWERING:
            return None
        ids = self._markers.ids
        closing = ids.get(self._tags.close, self._tags.close)
        if start is not Start.MAY_THINK:
            return Thought(None, closing)
        # A tag of several tokens could not be told from the beginning of the answer.
        return Thought(ids[self._tags.open], closing) if self._tags.open in ids else None

    def _expected(
        self, use: ToolUse, functions: Mapping[str, Function], answer: Grammar | None
    ) -> ExpectedCalls:
        readers, triggers = [self._reader], list(map(self._markers.mark, self._family.triggers))
        at_start = ["{"] if self._family.is_bare else []
        if use.is_forced:
            readers, triggers, at_start = [*readers, self._list_reader], [], [""]
        elif answer:  # what looks like a call inside a constrained answer is part of that answer
            triggers, at_start = [], at_start + triggers
        named = next(iter(functions)) if use.choice == "named" else None
        return ExpectedCalls(readers, functions, triggers, at_start, use.allows_several, named)
