"""`LLM`: prompts in, results out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from eaglejax.draft.kinds import AnyHead
from eaglejax.engine.batch import Batch, Params
from eaglejax.engine.capacity import EngineOptions
from eaglejax.engine.core import Engine
from eaglejax.engine.outputs import CompletionOutput, RequestOutput
from eaglejax.engine.pair import Speculation, load_pair
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Conversation, Prompt, is_conversation, read_chat, read_prompt
from eaglejax.errors import EaglejaxError
from eaglejax.models.hub import ModelName
from eaglejax.models.target import Target


class LLM:
    """A target, its drafter, and an engine that serves many requests at once.

    The arguments are vLLM's; `docs/settings.md` describes each. Calls may come from several
    threads, and share the batch.
    """

    def __init__(
        self,
        model: ModelName,
        speculative_config: Speculation = "auto",
        dtype: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        block_size: int | None = None,
        num_blocks: int | None = None,
        gpu_memory_utilization: float = 0.9,
        enable_prefix_caching: bool = True,
        tensor_parallel_size: int = 1,
        enforce_eager: bool = False,
        attention_backend: str = "auto",
    ) -> None:
        options = EngineOptions(
            max_model_len,
            max_num_seqs,
            max_num_batched_tokens,
            block_size,
            num_blocks,
            gpu_memory_utilization,
            enable_prefix_caching,
            enforce_eager,
            attention_backend,
        )
        pair = load_pair(model, speculative_config, dtype, tensor_parallel_size)
        self._engine = Engine(pair, options)

    def generate(
        self,
        prompts: str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt: text, or `{"prompt_token_ids": [...]}`."""
        listed = prompts if isinstance(prompts, list | tuple) else [prompts]
        read = [read_prompt(self._engine.pair, prompt) for prompt in listed]
        return self._complete(read, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them."""
        listed: Any = [messages] if is_conversation(messages) else messages
        read = [read_chat(self._engine.pair, each, chat_template_kwargs) for each in listed]
        return self._complete(read, sampling_params, use_tqdm)

    def stream(
        self,
        prompt: str | Mapping[str, Any] | Conversation,
        sampling_params: SamplingParams | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[CompletionOutput]:
        """What each round adds, for a prompt or a conversation. Leaving the loop cancels it."""
        if getattr(sampling_params, "prompt_logprobs", None) is not None:
            raise EaglejaxError("stream does not report prompt_logprobs: use generate")
        if isinstance(prompt, list | tuple):
            read = read_chat(self._engine.pair, prompt, chat_template_kwargs)
        elif chat_template_kwargs:
            raise EaglejaxError("chat_template_kwargs needs a list of messages, not a plain prompt")
        else:
            read = read_prompt(self._engine.pair, prompt)
        return Batch(self._engine, [read], sampling_params).rounds()

    def warm_up(self) -> None:
        """Compile every shape now, so that no request has to."""
        self._engine.warm_up()

    def update_weights(self, target: Target | None = None, head: AnyHead | None = None) -> None:
        """Swap in models of the same shapes, from any device or mesh.

        Nothing recompiles; cached prefixes are dropped.
        """
        pair = self._engine.pair
        if not isinstance(target, Target | None) or not isinstance(head, AnyHead | None):
            raise EaglejaxError("update_weights takes what load_target and load_head return")
        if head is not None and pair.head is None:
            raise EaglejaxError("this LLM was made without a head, so there is none to update")
        self._engine.replace_weights(
            replace(pair, target=target or pair.target, head=head or pair.head)
        )

    def _complete(
        self, prompts: list[Prompt], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        return list(Batch(self._engine, prompts, params).results(use_tqdm))
