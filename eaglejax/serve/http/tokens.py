"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's forms."""

from typing import Annotated, Any

from pydantic import Field

from eaglejax.engine.prompts import read_prompt
from eaglejax.errors import check_token_ids
from eaglejax.serve.calls import Calls
from eaglejax.serve.http.conversation import ConversationFields, Message
from eaglejax.serve.http.errors import HttpError, refusal
from eaglejax.serve.http.fields import Body, List
from eaglejax.serve.options import MAX_CHAT_MESSAGES


class TokenizeRequest(Body, ConversationFields):
    prompt: str | None = None
    messages: Annotated[List[Message], Field(max_length=MAX_CHAT_MESSAGES)] = Field(
        default_factory=list
    )
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: List[int]


def tokenize(calls: Calls, request: TokenizeRequest) -> dict[str, Any]:
    """Return the ids that the model would be given for a prompt or a conversation."""
    loaded, most = calls.llm.loaded, calls.llm.max_text_tokens
    if request.prompt is None:
        if not request.messages:
            raise HttpError(400, "give prompt or messages", "prompt")
        if request.add_special_tokens:
            raise refusal("add_special_tokens", "the chat template writes a conversation's")
        prompt = request.prompt_of(loaded, most)
    else:
        for name in sorted(request.model_fields_set & ConversationFields.model_fields.keys()):
            raise refusal(name, "it is for a conversation, not for a prompt")
        adds = request.add_special_tokens is not False
        prompt = read_prompt(loaded, request.prompt, most, add_special_tokens=adds)
    token_ids, names = list(prompt.token_ids), None
    if request.return_token_strs:
        names = list(map(loaded.text_tokenizer().pipeline.id_to_token, token_ids))
    return {
        "count": len(token_ids),
        "max_model_len": calls.llm.capacity.longest,
        "tokens": token_ids,
        "token_strs": names,
    }


def detokenize(calls: Calls, request: DetokenizeRequest) -> dict[str, Any]:
    loaded = calls.llm.loaded
    if len(request.tokens) > (most := calls.llm.max_text_tokens):
        raise refusal("tokens", f"it may have at most {most:,} entries")
    check_token_ids(request.tokens, loaded.target.config.vocab_size, "tokens")
    return {"prompt": loaded.text_tokenizer().decode(request.tokens, skip_special_tokens=False)}


def tokenizer_info(calls: Calls) -> dict[str, Any]:
    backend = calls.llm.loaded.text_tokenizer().backend
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    return {"tokenizer_class": type(backend).__name__} | {n: getattr(backend, n) for n in names}
