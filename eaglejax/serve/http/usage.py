"""The token counts that a reply reports, and the fields that every reply begins with."""

import secrets
import time
from dataclasses import dataclass, replace
from typing import Any

from eaglejax.engine.call import Call
from eaglejax.engine.outputs import CompletionOutput


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    def add_prompt(self, call: Call) -> None:
        """Count a call's prompt once, however many samples it has. It must have had a round."""
        self.prompt_tokens += call.samples[0].request.prompt_length
        # One sample computes the prompt, and the others find it in the cache.
        found = [sample.request.cached_tokens for sample in call.samples]
        self.cached_tokens += min((count for count in found if count is not None), default=0)

    def before(self, output: CompletionOutput) -> "Usage":
        """Return the counts without `output`, which has just been counted."""
        tokens = self.completion_tokens - len(output.token_ids)
        thought = min(self.reasoning_tokens, tokens)
        return replace(self, completion_tokens=tokens, reasoning_tokens=thought)

    def as_dict(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


def reply_header(id_prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {
        "id": f"{id_prefix}-{secrets.token_hex(16)}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }
