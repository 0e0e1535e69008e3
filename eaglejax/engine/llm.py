"""`LLM`: the blocking interface to the engine, as in vLLM."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, Self

from eaglejax.checkpoint.hub import ModelName
from eaglejax.draft.registry import AnyHead
from eaglejax.engine.args import EngineArgs, takes_arguments_of
from eaglejax.engine.batch import Batch, Params, params_for_each
from eaglejax.engine.counters import Counters
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.outputs import CompletionOutput, RequestOutput
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import (
    Conversation,
    Prompt,
    context_for,
    is_conversation,
    read_any,
    read_chat,
    read_prompt,
    template_options,
)
from eaglejax.errors import AnswerError, EaglejaxError, check_flag, error_context
from eaglejax.metrics import Metric
from eaglejax.models.target import Target
from eaglejax.progress import muted_once_started
from eaglejax.tokenizer.chat_template import Tool
from eaglejax.utils.unsupported import refuses_other_arguments


class LLM:
    """A target, its drafter, and an engine that serves many requests at once.

    The arguments are vLLM's; `docs/settings.md` describes each. Calls may come from several
    threads, and share the batch.
    """

    @takes_arguments_of(EngineArgs)
    def __init__(self, model: ModelName, *args: Any, **kwargs: Any) -> None:
        self._engine = Engine.from_args(EngineArgs(model, *args, **kwargs))
        self._counters, self._request_ids = Counters(), count()

    def __enter__(self) -> Self:
        self._engine.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @refuses_other_arguments
    def generate(
        self,
        prompts: str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt: text, or `{"prompt_token_ids": [...]}`."""
        listed = prompts if isinstance(prompts, list | tuple) else [prompts]
        return self._answer(partial(read_prompt, self._loaded), listed, sampling_params, use_tqdm)

    @refuses_other_arguments
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them.

        `chat_template`, a Jinja file or its text, replaces the model's. By default the prompt opens
        a new assistant turn; with `continue_final_message`, the answer carries on the last message.
        """
        options = template_options(
            chat_template_kwargs,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        listed: Any = [messages] if is_conversation(messages) else messages
        read = partial(read_chat, self._loaded, template_kwargs=options, tools=tools)
        return self._answer(read, listed, sampling_params, use_tqdm)

    @refuses_other_arguments
    def stream(
        self,
        prompt: str | Mapping[str, Any] | Conversation,
        sampling_params: SamplingParams | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Tool] | None = None,
    ) -> Iterator[CompletionOutput]:
        """Yield what each round adds, for a prompt or a conversation. Leaving early cancels it."""
        if getattr(sampling_params, "prompt_logprobs", None) is not None:
            raise EaglejaxError("stream does not report prompt_logprobs: use generate")
        context = context_for(sampling_params, self._engine.capacity.longest)
        read = read_any(self._loaded, prompt, chat_template_kwargs, context, tools)
        batch = Batch(self._engine, [read], sampling_params, self._counters)
        return muted_once_started(batch.rounds())

    def get_tokenizer(self) -> Any:
        """Return the model's Transformers tokenizer: the one that this `LLM` uses."""
        return self._loaded.text_tokenizer().backend

    def get_metrics(self) -> list[Metric]:
        """Return the counts of tokens, drafts and latencies since loading, under vLLM's names."""
        described = self._counters.read(self._engine.model_name, self._engine.stats())
        return [metric for metric, _ in described]

    @refuses_other_arguments
    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Empty the prefix cache, and return whether that was done.

        It is not while a request is unfinished, unless `reset_running_requests` lets it preempt.
        """
        check_flag("reset_running_requests", reset_running_requests)
        return self._engine.reset_prefix_cache(reset_running_requests)

    def warm_up(self) -> None:
        """Compile every shape now, so that no request has to."""
        self._engine.warm_up()

    def update_weights(self, target: Target | None = None, head: AnyHead | None = None) -> None:
        """Copy in the weights of models of the same shapes, from any device, mesh or dtype.

        Quantised weights must be of the format in use; others are rounded as at loading.
        All KV is dropped, and unfinished requests go on under the new weights.
        """
        if not isinstance(target, Target | None) or not isinstance(head, AnyHead | None):
            raise EaglejaxError("update_weights takes what load_target and load_head return")
        if head is not None and self._loaded.head is None:
            raise EaglejaxError("this LLM was made without a head, so there is none to update")
        self._engine.replace_weights(target, head)

    def close(self) -> None:
        """Free the weights and the pools. Any later call, or unfinished stream, raises an error."""
        self._engine.close()

    @property
    def _loaded(self) -> LoadedModels:
        self._engine.check_open()
        return self._engine.loaded

    def _answer(
        self, read: Callable[..., Prompt], inputs: Sequence[Any], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        """Tokenise each input with `read`, and run them all."""
        prompts, longest = [], self._engine.capacity.longest
        for index, its_params in enumerate(params_for_each(params, inputs)):
            with error_context(f"prompt {index}" if len(inputs) > 1 else None):
                prompts.append(read(inputs[index], context=context_for(its_params, longest)))
        results: list[RequestOutput] = []
        try:
            for result in Batch(self._engine, prompts, params, self._counters).results(use_tqdm):
                result.request_id = str(next(self._request_ids))
                results.append(result)
        except AnswerError as error:
            error.results = results  # the other answers are whole
            raise
        return results
