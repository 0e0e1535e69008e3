"""`LLM`: prompts in, results out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from eaglejax.checkpoint.hub import ModelName
from eaglejax.decode.state import RAW
from eaglejax.draft.registry import AnyHead
from eaglejax.engine.batch import Batch, Params
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels, Speculation, load_models
from eaglejax.engine.memory import EngineOptions
from eaglejax.engine.outputs import CompletionOutput, RequestOutput
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Conversation, Prompt, is_conversation, read_chat, read_prompt
from eaglejax.engine.weights import deleted_on_failure
from eaglejax.errors import AnswerError, EaglejaxError, about
from eaglejax.models.target import Target
from eaglejax.tokenizer.chat_template import Tool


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
        seed: int | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        logprobs_mode: str = RAW,
        quantization: str | None = None,
        override_generation_config: Mapping[str, Any] | None = None,
        trust_special_tokens: bool = False,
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
            seed,
            logprobs_mode,
        )
        pair = load_models(
            model,
            speculative_config,
            dtype,
            tensor_parallel_size,
            revision,
            trust_remote_code,
            quantization,
            override_generation_config,
            trust_special_tokens,
        )
        with deleted_on_failure((pair.target, pair.head)):
            self._engine = Engine(pair, options)

    def __enter__(self) -> Self:
        self._engine.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(
        self,
        prompts: str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt: text, or `{"prompt_token_ids": [...]}`."""
        listed = prompts if isinstance(prompts, list | tuple) else [prompts]
        read = _read_each(partial(read_prompt, self._pair, context=self._context), listed)
        return self._complete(read, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them."""
        listed: Any = [messages] if is_conversation(messages) else messages
        pair, context = self._pair, self._context
        read = partial(
            read_chat, pair, template_kwargs=chat_template_kwargs, context=context, tools=tools
        )
        return self._complete(_read_each(read, listed), sampling_params, use_tqdm)

    def stream(
        self,
        prompt: str | Mapping[str, Any] | Conversation,
        sampling_params: SamplingParams | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Tool] | None = None,
    ) -> Iterator[CompletionOutput]:
        """What each round adds, for a prompt or a conversation. Leaving the loop cancels it."""
        if getattr(sampling_params, "prompt_logprobs", None) is not None:
            raise EaglejaxError("stream does not report prompt_logprobs: use generate")
        if isinstance(prompt, list | tuple):
            read = read_chat(self._pair, prompt, chat_template_kwargs, self._context, tools)
        elif chat_template_kwargs or tools:
            name = "tools" if tools else "chat_template_kwargs"
            raise EaglejaxError(f"{name} needs a list of messages, not a plain prompt")
        else:
            read = read_prompt(self._pair, prompt, self._context)
        return Batch(self._engine, [read], sampling_params).rounds()

    def warm_up(self) -> None:
        """Compile every shape now, so that no request has to."""
        self._engine.warm_up()

    def update_weights(self, target: Target | None = None, head: AnyHead | None = None) -> None:
        """Copy in the weights of models of the same shapes, from any device, mesh or dtype.

        Packed weights must be of the format in use; ordinary ones are rounded where int8 is held.
        All KV is dropped, and unfinished requests go on under the new weights.
        """
        if not isinstance(target, Target | None) or not isinstance(head, AnyHead | None):
            raise EaglejaxError("update_weights takes what load_target and load_head return")
        if head is not None and self._pair.head is None:
            raise EaglejaxError("this LLM was made without a head, so there is none to update")
        self._engine.replace_weights(target, head)

    def close(self) -> None:
        """Free the weights and the pools. Any later call, or unfinished stream, raises an error."""
        self._engine.close()

    @property
    def _pair(self) -> LoadedModels:
        self._engine.check_open()
        return self._engine.pair

    @property
    def _context(self) -> int:
        return self._engine.scheduler.capacity.longest

    def _complete(
        self, prompts: list[Prompt], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        results: list[RequestOutput] = []
        try:
            results.extend(Batch(self._engine, prompts, params).results(use_tqdm))
        except AnswerError as error:
            error.results = results
            raise
        return results


def _read_each(read: Callable[[Any], Prompt], inputs: Sequence[Any]) -> list[Prompt]:
    prompts = []
    for index, each in enumerate(inputs):
        with about(f"prompt {index}" if len(inputs) > 1 else None):
            prompts.append(read(each))
    return prompts
